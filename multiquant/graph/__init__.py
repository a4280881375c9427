"""Tracing a model, placing quantizers in its graph, and running that graph."""
