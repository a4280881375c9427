"""Reports on a quantized model: `summary`, `compare` and `profile`."""
