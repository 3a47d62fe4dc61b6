"""Transformations of a graph, one to a file. `lmcast.compiler.lowering` lists their order."""
