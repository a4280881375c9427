"""`IntegerModel`, the result of `mq.convert`."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._base import InvalidType, InvalidValue
from ..backend_api import Array, Function, numeric_array
from ..ir import signature
from ..ir.graph import Graph, numbered
from ..ir.mask_inputs import check_masks
from ..ir.operations import OPERATIONS
from ..quant.clipping import InputFit, warn_of_misfit
from ..quant.recording import is_recording
from .arithmetic import host_device
from .context import Record
from .interpreter import Interpreter, as_codes
from .program import Program, Step, Value

# Inputs are split into batches whose largest tensor has about this many values, to fit the CPU cache.
_VALUES_AT_ONCE = 2**18


class IntegerModel:
    """An integer-only program that runs with NumPy alone. docs/integers.md defines its steps.

    Attributes:
        inputs, outputs: Each has a `name`, `shape`, `dtype`, `scale`, `zero_point`, `qmin` and `qmax`.
        steps: The program. Each has a `name`, `op`, `inputs`, `outputs`, `attrs` and `arrays`, and the
            name of the `node` that it was lowered from.
        values: The tensors that the steps read and write, by name, with the same fields as `inputs`.
        arithmetic: The runtime whose rounding the steps have, or None for the library's own.
        records: By step name, the codes and accumulators of the last call made under `recording(True)`.
    """

    def __init__(self, graph: Graph, program: Program, *, checks_inputs: bool = True) -> None:
        self.steps, self.values = list(program.steps), dict(program.values)
        self.inputs = [program.values[name] for name in program.inputs]
        self.outputs = [
            dataclasses.replace(program.values[name], name=numbered("output", index))
            for index, name in enumerate(program.outputs)
        ]
        self.arithmetic = program.arithmetic
        self.records: dict[str, Record] = {}
        self._graph, self._program = graph, program
        self._checked = [x for x in self.inputs if checks_inputs and not x.binary]
        self._interpreter = Interpreter(program, host_device())
        sizes = [math.prod(size or 1 for size in value.shape) for value in program.values.values()]
        self._batch_size = max(1, _VALUES_AT_ONCE // max(1, *sizes)) if _keeps_samples_apart(program) else None

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(value.name for value in values) for values in (self.inputs, self.outputs))
        return f"<IntegerModel of {len(self.steps)} steps: {inputs} -> {outputs}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return IntegerModel, (self._graph, self._program)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        """Quantize float inputs, run the program, and return dequantized outputs in the structure of `forward`.

        If much of an input is clipped, it gives an `mq.AccuracyWarning`.
        """
        fits = {x.name: InputFit(repr(x.name), x.scale, x.zero_point, x.qmin, x.qmax) for x in self._checked if x.scale}

        def quantize(arrays: Sequence[Array]) -> list[Array]:
            check_masks(self._graph, arrays)
            for value, x in zip(self.inputs, arrays, strict=True):
                if value.name in fits:
                    fits[value.name].add(x)
                if x.dtype.kind == "f" and np.isnan(x).any():
                    raise InvalidValue(f"{value.name!r} holds NaN, which no integer stands for. Clean the data.")
            pairs = zip(self.inputs, arrays, strict=True)
            return self._interpreter.quantize(
                [x != 0 if value.dtype == "bool" and x.dtype.kind in "iu" else x for value, x in pairs]
            )

        outputs = self._in_batches(inputs, named, quantize, self._interpreter.dequantize)
        warn_of_misfit(fits.values())
        return outputs

    def run(self, *codes: Any, **named: Any) -> Any:
        """Run on integer codes and return integer codes. `inputs` and `outputs` give their scales and zero points."""
        return self._in_batches(
            codes,
            named,
            lambda arrays: [_centred(value, x) for value, x in zip(self.inputs, arrays, strict=True)],
            lambda results: [as_codes(value, y) for value, y in zip(self.outputs, results, strict=True)],
        )

    def _in_batches(self, given: Sequence[Any], named: Mapping[str, Any], before: Function, after: Function) -> Any:
        given = [dict(x) if isinstance(x, Mapping) else x for x in given]
        given = signature.ordered(signature.keywords_of(self._graph), tuple(given), named)
        given = given[0] if len(given) == 1 and isinstance(given[0], tuple) else given
        arrays = [x if _is_numeric(x) else numeric_array(x, "An IntegerModel's input") for x in given]
        signature.check_shapes([x.shape for x in arrays], *signature.accepted(self._graph))
        records: dict[str, Record] | None = {} if is_recording() else None
        total, size = len(arrays[0]), self._batch_size
        with np.errstate(all="ignore"):
            if size is None or records is not None or total <= size or any(len(x) != total for x in arrays):
                outputs = list(map(np.asarray, after(self._interpreter.run(before(arrays), records))))
            else:
                outputs = []
                for start in range(0, total, size):
                    parts = after(self._interpreter.run(before([x[start : start + size] for x in arrays])))
                    outputs = outputs or [np.empty((len(y) // size * total, *y.shape[1:]), y.dtype) for y in parts]
                    for whole, part in zip(outputs, parts, strict=True):
                        whole[len(whole) // total * start :][: len(part)] = part
        if records is not None:
            self.records = records
        return signature.packed(self._graph.packing, outputs)


def _is_numeric(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind in "biuf"


def _centred(value: Value, codes: Array) -> Array:
    if codes.dtype.kind not in "iu" and not codes.dtype == value.dtype == "bool":
        raise InvalidType(
            f"{value.name!r} is {codes.dtype}, not integer codes. For floats, call the model, or leave out --codes."
        )
    wrong = codes[(codes < value.qmin) | (codes > value.qmax) | (value.binary & (codes == 0))]
    if wrong.size:
        span = "-1 and 1" if value.binary else f"{value.qmin} to {value.qmax}"
        is_from_file = codes.dtype == np.int8 and value.dtype == "uint8"
        fix = "Add 128 to the codes of an exported file" if is_from_file else "Quantize it by its scale"
        raise InvalidValue(f"{value.name!r} takes the codes {span}, but got {wrong[0]}. {fix}.")
    return codes.astype(value.dtype) if value.scale is None else codes.astype(np.float32) - value.zero_point


def _keeps_samples_apart(program: Program) -> bool:
    def is_per_sample(step: Step) -> bool:
        # Steps that are no graph op work value by value. For a change of layout, the shapes tell.
        if step.op not in OPERATIONS or step.op in ("reshape", "flatten", "transpose"):
            return True
        return OPERATIONS[step.op].axes.keeps_samples_apart(step.attrs, len(program.values[step.inputs[0]].shape))

    constants = {step.outputs[0] for step in program.steps if not step.inputs}
    shapes = [value.shape for value in program.values.values() if value.name not in constants]
    return all(x[:1] == (None,) and None not in x[1:] for x in shapes) and all(map(is_per_sample, program.steps))
