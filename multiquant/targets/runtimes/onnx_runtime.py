"""ONNX Runtime's CPU kernels, with the default options."""

from collections.abc import Sequence
from typing import Any

import onnxruntime

from .onnx_files import ports_of, saturates_on


class Session:
    """A file that `is_foreign` comes from a user. It need not pass ONNX's checker, and runs as it is written."""

    def __init__(self, content: bytes, is_foreign: bool = False) -> None:
        self.inputs, self.outputs = ([], []) if is_foreign else ports_of(content)
        options = onnxruntime.SessionOptions()
        if is_foreign:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        return self._session.run(None, {x.name: y for x, y in zip(self._session.get_inputs(), inputs, strict=True)})


def saturates() -> bool:
    return saturates_on(Session)
