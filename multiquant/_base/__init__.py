"""Helpers that know nothing of tensors or quantization: errors, argument checks, trees, files and random numbers."""
