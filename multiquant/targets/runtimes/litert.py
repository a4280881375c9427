"""LiteRT with its default kernels, which are XNNPACK's where it has one."""

from collections.abc import Sequence
from typing import Any

from ai_edge_litert.interpreter import Interpreter, OpResolverType

from .tflite_files import ports_of


class Session:
    KERNELS = OpResolverType.AUTO

    def __init__(self, content: bytes) -> None:
        self.inputs, self.outputs = ports_of(content)
        self._interpreter = interpreter = Interpreter(model_content=content, experimental_op_resolver_type=self.KERNELS)
        interpreter.allocate_tensors()
        self._shapes = {entry["index"]: tuple(entry["shape"]) for entry in interpreter.get_input_details()}
        self._results = [entry["index"] for entry in interpreter.get_output_details()]

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        interpreter, shapes = self._interpreter, {index: x.shape for index, x in zip(self._shapes, inputs, strict=True)}
        if shapes != self._shapes:
            for index, shape in shapes.items():
                interpreter.resize_tensor_input(index, shape, strict=True)
            interpreter.allocate_tensors()
            self._shapes = shapes
        for index, x in zip(shapes, inputs, strict=True):
            interpreter.set_tensor(index, x)
        interpreter.invoke()
        return list(map(interpreter.get_tensor, self._results))
