"""ONNX Runtime's CPU kernels, with the default options."""

from collections.abc import Sequence
from typing import Any

import onnxruntime

from .onnx_files import ports_of, saturates_on


class Session:
    def __init__(self, content: bytes) -> None:
        self.inputs, self.outputs = ports_of(content)
        self._session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        return self._session.run(None, {port.name: x for port, x in zip(self.inputs, inputs, strict=True)})


def saturates() -> bool:
    return saturates_on(Session)
