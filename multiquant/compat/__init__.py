"""The names of TensorLayer and tf.contrib.quantize, on every backend."""
