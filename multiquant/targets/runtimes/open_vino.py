"""OpenVINO's CPU plugin."""

import importlib
import sys
from collections.abc import Sequence
from typing import Any

from .onnx_files import ports_of, saturates_on

# openvino imports its converter if it can, and that import sends a usage report over the network.
sys.modules["openvino.tools"] = None  # type: ignore[assignment]
CORE = importlib.import_module("openvino").Core()


class Session:
    def __init__(self, content: bytes) -> None:
        self.inputs, self.outputs = ports_of(content)
        # On some CPUs the default is bfloat16, in which the operators between quantizers are several steps off.
        model = CORE.compile_model(CORE.read_model(content), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        self._request = model.create_infer_request()

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        results = self._request.infer(list(inputs))
        return [results[index] for index in range(len(self.outputs))]


def saturates() -> bool:
    return saturates_on(Session)
