"""Runs a program on one backend's tensors."""

from collections.abc import Callable, Sequence

import numpy as np

from .. import ops
from ..backend_api import Array, Function, Tensor, backend_of, is_float
from ..ops.layers import check_input
from ..ops.recurrent import check_sequence, check_state
from .arithmetic import Device, TooWide, clipped, signs, wide, within_32_bits
from .arithmetics.kernels import KERNELS as RUNTIME_KERNELS
from .context import Context, Kernel, Record
from .ops import KERNELS
from .program import InputRounding, Program, Step, Value
from .roundings import ties_away


class Interpreter:
    def __init__(self, program: Program, device: Device) -> None:
        self._program = program
        self._inputs = [program.values[name] for name in program.inputs]
        self._outputs = [program.values[name] for name in program.outputs]
        self._kernels = [kernel_for(step)(Context(device, step, program.values)) for step in program.steps]
        self._last_reads = {x: step for step in program.steps for x in step.inputs if x not in program.outputs}

    def quantize(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Quantize floats, which must have no NaN, to centred codes (code - zero point)."""
        return [
            quantized(value, x, self._program.input_rounding) for value, x in zip(self._inputs, inputs, strict=True)
        ]

    def dequantize(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        # Adding 0.0 turns -0.0 into 0.0, so that all backends agree.
        pairs = zip(self._outputs, outputs, strict=True)
        return [y if value.scale is None else y * value.scale + 0.0 for value, y in pairs]

    def run(
        self,
        inputs: Sequence[Tensor],
        records: dict[str, Record] | None = None,
        see: Callable[[Value, Tensor], None] | None = None,
    ) -> list[Tensor]:
        """Run on centred codes (code - zero point).

        If given, `records` receives each step's NumPy intermediates, and `see` each step's first result.
        """
        program = self._program
        live = dict(zip(program.inputs, inputs, strict=True))
        for step, kernel in zip(program.steps, self._kernels, strict=True):
            record: Record | None = None if records is None else {}
            results = kernel(record, *(live[name] for name in step.inputs))
            live |= zip(step.outputs, results if isinstance(results, tuple) else (results,), strict=True)
            if see is not None and step.inputs:
                see(program.values[step.outputs[0]], live[step.outputs[0]])
            if records is not None and record is not None:
                records[step.name] = self._codes("input", step.inputs, live) | record
                records[step.name] |= self._codes("output", step.outputs, live)
            for name in set(step.inputs):
                if self._last_reads.get(name) is step:
                    del live[name]
        return [live[name] for name in program.outputs]

    def _codes(self, label: str, names: Sequence[str], live: dict[str, Array]) -> Record:
        return {f"{label}_{i}": as_codes(self._program.values[name], live[name]) for i, name in enumerate(names)}


def _loop_kernel(context: Context) -> Function:
    attrs, values = context.attrs, context.values
    ends = (attrs["frame"], *attrs["state"]), (attrs["result"], *attrs["next_state"])
    body = Interpreter(Program(context.step.body, dict(values), *ends), context.device)
    features, size = (values[name].shape[-1] for name in ends[0][:2])

    def run(record: Record | None, x: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        check_sequence(tuple(x.shape), context.layer)
        check_input(tuple(x.shape), None, features, context.layer)
        now = list(state) or [context.device.constant(np.zeros((x.shape[0], size or 1)))] * len(attrs["state"])
        check_state(tuple(tuple(item.shape) for item in now), (x.shape[0], size), context.layer)
        outputs = []
        for time in range(x.shape[1]):
            result, *now = body.run([x[:, time], *now])
            outputs.append(result)
        return ops.stack(outputs, 1), *now[1:]

    return run


def kernel_for(step: Step) -> Kernel:
    if step.body:
        return _loop_kernel
    return RUNTIME_KERNELS.get((step.op, step.attrs.get("rounding"))) or KERNELS[step.op]


def as_codes(value: Value, centred: Array) -> Array:
    return np.asarray(centred + value.zero_point).astype(value.dtype)


def _of_its_kind(value: Value, x: Tensor) -> Tensor:
    """`x`, if it holds only whole numbers, or for a mask only 0 and 1."""
    b, is_mask = backend_of(x), value.dtype == "bool"
    if b.dtype(x) == "bool" or 0 in x.shape or not (is_mask or is_float(b.dtype(x))):
        return x
    numbers = b.cast(x, "float32")
    nearest = clipped(b.unary("round", numbers), 0, 1) if is_mask else b.unary("round", numbers)
    if float(ops.max(ops.abs(numbers - nearest))) > 0:
        raise TooWide(
            f"{value.name!r} was traced as {'booleans' if is_mask else 'whole numbers'}, but holds other values. "
            "Quantize again with floats in the example."
        )
    return numbers > 0 if is_mask else x


def quantized(value: Value, x: Tensor, rounding: InputRounding) -> Tensor:
    b = backend_of(x)
    if value.scale is None:
        return within_32_bits(_of_its_kind(value, x), value.name)
    x = b.cast(x, "float32")
    if value.binary:
        return signs(x)
    if rounding == "multiply":
        steps = x * float(np.float32(1) / np.float32(value.scale))  # as fake_quant does; x / scale differs near ties
    else:
        steps = b.divide(x, b.asarray(value.scale, x))
    steps = clipped(steps, value.qmin - value.zero_point, value.qmax - value.zero_point)
    return b.cast(ties_away(wide(steps)), "float32") if rounding == "divide, ties away" else b.unary("round", steps)
