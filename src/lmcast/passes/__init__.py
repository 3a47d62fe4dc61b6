"""Transformations of a graph, one to a file. `lmcast.compiler.pipeline` lists their order."""
