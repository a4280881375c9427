"""Quantizing the layers of any model in place, without a graph."""
