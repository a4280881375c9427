"""The calls that take a model from float to a file: `quantize`, `save`, `load`, `convert` and `export`."""
