"""Small image data sets, as `(x, y), (x_test, y_test)`. Images are float32 in 0..1, channels last."""

from .images import digits, fashion_mnist

__all__ = ["digits", "fashion_mnist"]
