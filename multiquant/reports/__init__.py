"""Showing what quantization did."""
