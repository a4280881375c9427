"""Imports TensorFlow and Keras without their start-up banners."""

import os

from multiquant._base import InvalidValue
from multiquant._base.silence import silenced

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("KERAS_BACKEND", "tensorflow")

with silenced():
    import keras
    import tensorflow as tf
    from tensorflow.python.eager import context as eager_context

__all__ = ["check_keras", "eager_context", "keras", "tf"]


def check_keras() -> None:
    if keras.backend.backend() != "tensorflow":
        raise InvalidValue(
            f"Keras is running on {keras.backend.backend()!r}, but the tensorflow backend needs it on "
            "TensorFlow. Set KERAS_BACKEND=tensorflow before Keras is imported."
        )
