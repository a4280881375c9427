"""One run of an ONNX graph on symbols. Arithmetic on shapes is computed, and all else is recorded as nodes."""

import dataclasses
import itertools
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from ..._base import Error, InvalidValue, quote_names, trees
from ...backend_api import Shape
from ...passes.generalize import CannotTake
from ..native import shapes
from ..native.arguments import Attrs
from ..native.recorder import Missing, Recorder
from ..symbol import ModuleCall, Symbol
from . import elementwise_rules, layer_rules, recurrent_rules, shape_rules
from .call import Call
from .fixed_batch import FixedBatch
from .program import Body, Step
from .reading import MOST_NODES
from .size_decisions import note_decisions
from .variables import LAYERS, Variables

RULES = elementwise_rules.RULES | layer_rules.RULES | recurrent_rules.RULES | shape_rules.RULES
_OF_SIZES = ("Shape", "Size")
_FIX = (
    "docs/onnx-files.md lists what is read. Export the model without that part, or cut the file before it with "
    "onnx.utils.extract_model."
)


class Unreadable(InvalidValue):
    """A node has an attribute or a type that a graph lacks."""


def check_ops(body: Body, label: str) -> None:
    """Refuse, in one error, all the operators that have no rule and cannot be computed from sizes alone."""
    places = defaultdict[str, list[str]](list)
    for step in _lacking(body, set(body.inputs)):
        places[step.op].append(step.name or step.outputs[0])
    if places:
        lines = "".join(f"\n  {op!r:.80}, at {quote_names(names, 3)}" for op, names in places.items())
        raise InvalidValue(f"Cannot read {label}: a graph has no operation for{lines}\n{_FIX}")


def _lacking(body: Body, live: set[str]) -> Iterator[Step]:
    for step in body.steps:
        is_live = step.op not in _OF_SIZES and not live.isdisjoint(step.reads)
        if step.op in ("If", "Loop"):
            for inner in step.bodies:
                yield from _lacking(inner, live | set(inner.inputs[2:]))
        elif step.op not in RULES and (is_live or not step.can_fold):
            yield step
        live.update(step.outputs if is_live else ())


@dataclasses.dataclass
class Interpreter:
    """
    Attributes:
        example: The small arrays of the example's run, by name, which show what follows the inputs' sizes.
        shapes, arrays: What this run has found, by name.
        branches: For each If that was run, whether its condition held.
    """

    recorder: Recorder
    variables: Variables
    label: str
    example: Mapping[str, Any]
    fixed_batch: FixedBatch | None = None
    shapes: dict[str, Shape] = dataclasses.field(default_factory=dict)
    arrays: dict[str, Any] = dataclasses.field(default_factory=dict)
    branches: list[bool] = dataclasses.field(default_factory=list)
    _stored: set[int] = dataclasses.field(default_factory=set)
    _steps: int = 0

    def run(self, body: Body, inputs: Sequence[Any], outer: Mapping[str, Any] = {}) -> list[Any]:
        own = {"": None, **body.constants, **dict(zip(body.inputs, inputs, strict=True))}
        values: MutableMapping[str, Any] = ChainMap(own, outer) if outer else own  # type: ignore[arg-type]
        self._stored.update(id(x) for x in body.constants.values() if isinstance(x, np.ndarray))
        self._note(body.inputs, inputs)
        for step in body.steps:
            results = self._located(step, values)
            values.update((name, x) for name, x in zip(step.outputs, results, strict=False) if name)
            values.update((name, _Lacking(step)) for name in step.outputs[len(results) :] if name)
            self._note(step.outputs, results)
        return self._read(body.outputs, values)

    def _note(self, names: Sequence[str], found: Sequence[Any]) -> None:
        for name, x in zip(names, found, strict=False):
            if isinstance(x, Symbol):
                self.shapes[name] = x.value.shape
            elif isinstance(x, np.ndarray) and x.size <= 8:
                self.arrays[name] = x

    def _read(self, names: Sequence[str], values: Mapping[str, Any]) -> list[Any]:
        for name in names:
            if name not in values:
                raise InvalidValue(f"{self.label} is damaged: nothing computes {name!r:.80} before it is read.")
            if isinstance(found := values[name], _Lacking):
                raise self._refusal(found.step, "with more results than its first")
        return [values[name] for name in names]

    def _refusal(self, step: Step, problem: str) -> Unreadable:
        place = repr(step.name or step.outputs[0])[:120]
        return Unreadable(
            f"Cannot read {self.label}: a graph has no operation for {step.op} {problem}, at {place}. {_FIX}"
        )

    def _located(self, step: Step, values: Mapping[str, Any]) -> Sequence[Any]:
        operands = self._read(step.inputs, values)
        try:
            self._steps += 1
            if self._steps > MOST_NODES:
                raise Missing(f"in a loop that unrolls to over {MOST_NODES:,} nodes")
            return self._control(step, operands, values) if step.bodies else self._apply(step, operands)
        except Missing as missing:
            raise self._refusal(step, str(missing)) from None
        except Exception as error:
            if isinstance(error, Error) and self.label in str(error):  # from a graph inside this step
                raise
            place = repr(step.name or step.outputs[0])[:120]
            raise CannotTake(f"Cannot read {self.label}: its {step.op} at {place} fails: {error!s:.300}") from error

    def _apply(self, step: Step, operands: list[Any]) -> Sequence[Any]:
        r, has_symbols = self.recorder, any(isinstance(x, Symbol) for x in trees.leaves(operands))
        if step.op in _OF_SIZES and has_symbols:
            if r.watch is not None and operands[0].shape != self.example.get(f"shape of {step.inputs[0]}"):
                r.watch.was_read = True
            self.arrays[f"shape of {step.inputs[0]}"] = operands[0].shape
            return step.computed([operands[0].value])
        first = operands[0] if operands else None
        is_lookup = (
            step.op == "Gather" and id(first) in self._stored and shape_rules.is_table(first, step.attrs.get("axis", 0))
        )
        if not has_symbols and step.can_fold and not (is_lookup and operands[1].ndim):
            if r.watch is not None:
                note_decisions(r.watch, step, operands, self.example)
            return step.computed(operands)
        if not has_symbols and step.op == "Identity":
            return operands
        operands = self.fixed_batch.operands(step, operands) if self.fixed_batch else operands
        call = Call(step, Attrs(step.attrs), r, self.variables, self._stored)
        with r.inside(self._module_call(call, operands)):
            results = RULES[step.op](call, *operands)
        for name in step.attrs.keys() - call.attrs.read:
            raise Missing(f"with {name}={step.attrs[name]!r:.60}")
        return results if isinstance(results, list) else [results]

    def _module_call(self, call: Call, operands: Sequence[Any]) -> ModuleCall:
        step = call.step
        weight = next((name for name, x in zip(step.inputs, operands, strict=True) if call.is_stored(x)), None)
        if weight is not None and step.op.endswith(LAYERS):
            return ModuleCall(self.variables.layer_of(step, weight), step.op, True)
        return ModuleCall(self.variables.scope_of(step), step.op, False)

    def _control(self, step: Step, operands: list[Any], values: Mapping[str, Any]) -> Sequence[Any]:
        if step.op == "If":
            self.branches.append(_holds(operands[0]))
            return self.run(step.attrs["then_branch" if self.branches[-1] else "else_branch"], [], values)
        (count, goes_on, *state), rows = operands, []
        for index in itertools.count() if count is None else range(shapes.whole_numbers(count)[0]):
            if goes_on is not None and not _holds(goes_on):
                break
            self._steps += 1
            if self._steps > MOST_NODES:
                raise Missing(f"that unrolls to over {MOST_NODES:,} nodes")
            again, *results = self.run(step.attrs["body"], [np.array(index), np.array(True), *state], values)
            goes_on, state = None if goes_on is None else again, results[: len(state)]
            rows.append(results[len(state) :])
        return [*state, *(shapes.stack(column) for column in zip(*rows, strict=True))]


@dataclasses.dataclass(frozen=True)
class _Lacking:
    """Stands for a result that its step's rule does not give."""

    step: Step


def _holds(condition: Any) -> bool:
    if isinstance(condition, Symbol):
        raise Missing("with a condition that depends on the inputs' values")
    return bool(condition)
