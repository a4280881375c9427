"""TFLite Micro's reference kernels, built for this machine."""

import math
from collections.abc import Sequence
from typing import Any

from ai_edge_litert import schema_py_generated as schema
from tflite_micro import runtime

from .tflite_files import port_of, ports_of


class Session:
    def __init__(self, content: bytes) -> None:
        self.inputs, self.outputs = ports_of(content)
        graph = schema.Model.GetRootAs(content).Subgraphs(0)
        shapes = [port_of(graph.Tensors(index)).shape for index in range(graph.TensorsLength())]
        # More than any plan needs: the file's size is for what the kernels keep, and each value may be a float.
        ample = 2**16 + 4 * len(content) + 4 * sum(math.prod(size or 1 for size in shape) for shape in shapes)
        self._interpreter = runtime.Interpreter.from_bytes(content, arena_size=min(ample, 2**31 - 1))

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        for index, x in enumerate(inputs):
            self._interpreter.set_input(x, index)
        self._interpreter.invoke()
        return [self._interpreter.get_output(index).copy() for index in range(len(self.outputs))]

    def print_allocations(self) -> None:
        self._interpreter.print_allocations()
