"""Lowering a graph to an integer program, and running that program. Nothing here needs a framework."""
