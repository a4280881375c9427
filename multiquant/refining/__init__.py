"""`refine`: choosing weight codes, scales and biases from samples, in NumPy and without gradients."""
