"""TFLite with int8 throughout, written straight from the integer program."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from ..._base.silence import silenced
from ...backend_api import Array
from ...integer.lowering import lower_all
from ...ir.graph import numbered
from ...ir.resolved import ResolvedGraph, collecting
from ..file_formats import Port, cannot_express
from ..sizes import Sizes
from .operations import add_input, add_output, add_step
from .writer import Writer

RUNTIME = "LiteRT with XNNPACK"


def write(resolved: ResolvedGraph, sizes: Sizes, io: str, outputs: Sequence[str]) -> bytes:
    program, problems = lower_all(resolved)
    if problems:
        raise cannot_express("An int8 TFLite file", problems)
    names = [numbered("output", index) for index in range(len(outputs))]
    writer, inputs = Writer(resolved, sizes, program.values, {*sizes.inputs, *names}), {}
    for name in sizes.inputs:
        with collecting(problems, name):
            inputs[name] = add_input(writer, name, io)
    for step in program.steps:
        with collecting(problems, step.node):
            add_step(writer, step)
    if problems:
        raise cannot_express("An int8 TFLite file", problems)
    results = {name: add_output(writer, name, result, io) for name, result in zip(names, outputs, strict=True)}
    return writer.finish(inputs, results)


class _Session:
    def __init__(self, content: bytes) -> None:
        with silenced():  # LiteRT prints a message about its delegate
            self._interpreter = Interpreter(model_content=content)
            self._interpreter.allocate_tensors()
        self.inputs = list(map(_port, self._interpreter.get_input_details()))
        self.outputs = list(map(_port, self._interpreter.get_output_details()))

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        interpreter = self._interpreter
        pairs = list(zip(interpreter.get_input_details(), inputs, strict=True))
        if any(tuple(entry["shape"]) != x.shape for entry, x in pairs):
            for entry, x in pairs:
                interpreter.resize_tensor_input(entry["index"], x.shape, strict=True)
            interpreter.allocate_tensors()
        for entry, x in pairs:
            interpreter.set_tensor(entry["index"], x)
        interpreter.invoke()
        return [interpreter.get_tensor(entry["index"]) for entry in interpreter.get_output_details()]


def _port(entry: dict[str, Any]) -> Port:
    scale, zero_point = entry["quantization"]
    shape = tuple(None if size < 0 else int(size) for size in entry["shape_signature"])
    return Port(entry["name"], shape, np.dtype(entry["dtype"]).name, scale or None, zero_point)


open_session = _Session
