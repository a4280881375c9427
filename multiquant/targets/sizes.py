"""The shape of every value in a file, found by running the graph at a few input sizes."""

import contextlib
import numbers
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._base import Error, InvalidType, InvalidValue, quote_names
from ..backend_api import Shape
from ..ir import signature, size_limits
from ..ir.graph import Graph
from ..ir.resolved import ResolvedGraph
from ..ir.shapes import placeholder, result_like
from ..ops.lengths import TooLong
from ..passes.generalize import first_failing
from ..quant.codes import Weights
from .catalog import Target


class Sizes:
    """The shape of each value, by name.

    Attributes:
        trials: The shapes at each size that was tried. The first has a batch of 1, unless that is fixed.
        accepted_trials: Those that lie within the graph's size limits.
    """

    def __init__(
        self, resolved: ResolvedGraph, shapes: Mapping[str, Sequence[int | None]] | None, target: Target | None = None
    ) -> None:
        examples = {node.name: node.shape for node in resolved.graph.inputs}
        keys = {node.keyword or node.name: node.name for node in resolved.graph.inputs}
        asked = _checked(shapes, {key: examples[name] for key, name in keys.items()})
        self.inputs, given = dict(examples), {keys[key]: shape for key, shape in asked.items()}
        if target is not None and target.has_fixed_sizes:
            self.inputs = {name: tuple(size or 1 for size in shape) for name, shape in examples.items()}
            if free := [name for name, shape in asked.items() if None in shape]:
                raise InvalidValue(
                    f"shapes has {asked[free[0]]} for {free[0]!r}, but the target {target.name!r} takes only fixed "
                    "sizes. Give a number for each axis."
                )
        elif _has_sequences(resolved.graph):
            free_shapes = zip(examples, signature.accepted(resolved.graph)[1], strict=True)
            self.inputs |= {name: shape for name, shape in free_shapes if len(shape) < 4}
        self.inputs |= given
        self.by_keyword = {key: self.inputs[name] for key, name in keys.items()}

        def trial(batch: int, growth: float, odd: int) -> dict[str, Shape]:
            sizes = {
                name: tuple(
                    size or (batch if example is None else max(int(example * growth), 1) + odd)
                    for size, example in zip(shape, examples[name], strict=True)
                )
                for name, shape in self.inputs.items()
            }
            return _run(resolved, sizes)

        self.trials = [trial(1, 1, 0)]
        if any(shape[0] is None for shape in self.inputs.values()):
            self.trials.append(trial(2, 1, 0))
        if any(None in shape[1:] for shape in self.inputs.values()):
            growth = 2.0
            try:
                self.trials.append(trial(1, growth, 0))
            except TooLong:
                self.trials.append(trial(1, growth := 0.5, 0))
            with contextlib.suppress(Error):  # a model may well need even sizes
                self.trials.append(trial(1, growth, 1))
        *_, traced_on, limits, _ = signature.accepted(resolved.graph)
        size_limits.check(limits, [self.trials[0][name] for name in self.inputs], traced_on)
        self.accepted_trials = [x for x in self.trials if size_limits.allows(limits, [x[name] for name in self.inputs])]
        if not size_limits.allows_all(limits, list(self.inputs.values())):
            warnings.warn(
                "The model is right only at some sizes of its inputs, and a file with dynamic sizes cannot refuse the "
                "others. Give the file only sizes that mq.predict takes, or export one file for each size.",
                stacklevel=3,
            )

    def __getitem__(self, name: str) -> Shape:
        """The value's shape, with None for each size that depends on a dynamic input size."""
        columns = zip(*(trial[name] for trial in self.trials), strict=True)
        return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in columns)


def _has_sequences(graph: Graph) -> bool:
    """Whether it takes a dict of sequences, as from a tokenizer, whose length then stays free in a file."""
    reads_sequences = any(node.operation.attends or node.operation.takes_indices for node in graph.nodes)
    if not graph.inputs[0].keyword or not reads_sequences or graph.fixed_size:
        return False
    shapes = zip(graph.inputs, signature.accepted(graph)[1], strict=True)
    shorter = [
        tuple(size or max((old or 1) - 1, 1) for old, size in zip(x.shape, free, strict=True))[1:] for x, free in shapes
    ]
    return first_failing(graph, shorter) is None


def _checked(shapes: Any, examples: dict[str, Shape]) -> dict[str, Shape]:
    if shapes is None:
        return {}
    if not isinstance(shapes, Mapping):
        raise InvalidType(f"shapes must be a dict such as {{'input': (1, None, None, 3)}}, but got {shapes!r:.80}.")
    for name, shape in shapes.items():
        if name not in examples:
            raise InvalidValue(
                f"shapes names {name!r}, but the model's inputs are {quote_names(examples)}. Use one of those."
            )
        fits = isinstance(shape, (tuple, list)) and len(shape) == len(examples[name])
        if not fits or not all(
            size is None or (isinstance(size, numbers.Integral) and int(size) > 0) for size in shape
        ):
            raise InvalidValue(
                f"shapes has {shape!r:.80} for {name!r}. Give a size above 0, or None for a free one, "
                f"for each axis of {examples[name]}."
            )
    return {name: tuple(size and int(size) for size in shape) for name, shape in shapes.items()}


def _run(resolved: ResolvedGraph, inputs: dict[str, Shape]) -> dict[str, Shape]:
    shapes, dtypes, place = dict(inputs), dict[str, str](), ""

    def stand_in(operand: Any) -> Any:
        if isinstance(operand, Weights):
            return placeholder(operand.codes.shape, np.float32)
        return placeholder(shapes[operand], dtypes[operand]) if isinstance(operand, str) else operand

    try:
        names, wanted, examples, *_ = signature.accepted(resolved.graph)  # trials may lie outside the size limits
        signature.check_shapes(list(inputs.values()), names, wanted, examples)
        for node in resolved.nodes:
            place = f" at {node.name!r}"
            dtypes |= dict.fromkeys(node.results, node.dtype)
            if not node.is_input:
                with np.errstate(all="ignore"):
                    operands = list(map(stand_in, node.operands))
                    made = operands[0] if node.operation.is_identity else result_like(node.op, operands, node.attrs)
                if node.operation.inner_shapes is not None:
                    inner = node.operation.inner_shapes(list(map(np.shape, operands)), node.attrs)
                    shapes |= {f"{node.name}:{label}": shape for label, shape in inner.items()}
                shapes |= zip(node.results, map(np.shape, made if isinstance(made, tuple) else [made]), strict=True)
    except TooLong:
        raise
    except (Error, IndexError) as error:
        problem = str(error).partition(". ")[0].rstrip(".")
        if resolved.graph.fixed_size and not place:
            problem = f"it takes only the example's sizes. {signature.why_fixed(resolved.graph)}".rstrip(". ")
        raise InvalidValue(
            f"The model cannot take the shapes asked for. Trying {inputs} failed{place}: {problem}. "
            "Give shapes= the example's sizes on those axes."
        ) from None
    return shapes
