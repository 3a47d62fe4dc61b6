"""The intermediate representation: tensors, ops, graphs, their checker and their interpreter."""
