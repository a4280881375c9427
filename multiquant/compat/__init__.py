"""The quantization APIs of TensorLayer and tf.contrib.quantize, on every backend."""
