"""`mq.search`: mixed precision, for a budget of bytes or of accuracy."""

import bisect
import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._base import AccuracyWarning, InvalidValue, checks, quote_names
from .._base.progress import Show, share_bar
from ..config.config import Config, given_to
from ..frontends.trace import trace
from ..inference.batches import Batch, Batches, select, size_of
from ..inference.predict import evaluating
from ..ir.weights import GraphWeights
from ..refining.refine import check_float_weights, refine_on
from ..refining.samples import KeptSamples
from ..simulate.graph_model import GraphModel
from ..workflow.quantize import quantize
from .frontier import Frontier
from .limits import Limits, halves
from .options import Options, specs_for, stored_bytes
from .result import Row, Search
from .sensitivity import Sensitivity

# So many choices along the curve are shown, and bisected for a limit on accuracy.
_POINTS = 31
# One width for all layers is refined too if its estimated error is within this factor of the best one's.
_NEAR = 1.5


def search(
    model: Any,
    inputs: Any,
    config: Config | None = None,
    *,
    labels: Any = None,
    max_bytes: int | None = None,
    max_drop: float | None = None,
    max_changed: float | None = None,
    state: Mapping[str, str] | None = None,
    batch_size: int = 32,
    progress: bool = True,
) -> Search:
    """Choose the bits of each layer's weights, from 2 to 8, and return a refined model with them.

    With `max_bytes` alone, it looks for the least error in that size. With `max_drop` or `max_changed`, it looks for
    the smallest model that meets them, on at least half of the samples, which `refine` then does not see.

    Args:
        model: A float model, as for `quantize`. It is not changed.
        inputs: Samples, in any form that `calibrate` takes. The first is the example for tracing.
        config: Gives the activations, and all of the weights' spec but its bits. Weights that an override sets stay so.
        labels: The class number of each sample, for `max_drop`.
        max_bytes: The most bytes for the packed weights, their scales and the biases.
        max_drop: The most accuracy to lose on `labels`. 0.01 is one point.
        max_changed: The greatest share of predictions that may differ from the float model's.
        state: As for `quantize`.
    """
    config = given_to("search", config)
    specs_for(config)
    max_bytes = None if max_bytes is None else int(checks.real(max_bytes, "max_bytes", 1))
    max_drop, max_changed = _shares(max_drop=max_drop, max_changed=max_changed)
    _check_aims(labels, max_bytes, max_drop, max_changed)
    check_float_weights(model)
    model, batches = _by_position(model, iter(_batches(model, inputs, labels, batch_size)))
    unseen, kept = list[Batch](), KeptSamples()
    if max_drop is not None or max_changed is not None:
        batches, unseen = halves(list(batches))
        _warn_if_few(sum(map(size_of, unseen)), max_drop=max_drop, max_changed=max_changed)
    for given, _ in batches:
        kept.add((given, None))
    with share_bar(progress) as show, np.errstate(all="ignore"):
        searcher = _Searcher(model, kept, config, state, show)
        limits = Limits(searcher.model, unseen, max_drop, max_changed) if unseen else None
        found, problem = searcher.run(max_bytes, limits)
        show("Searched", 1.0)
    weights = GraphWeights(found.model._graph)
    if in_float := weights.uses.keys() - {path for paths in weights.packable().values() for path in paths}:
        warnings.warn(
            f"The size counts the codes of {quote_names(sorted(weights.uses[x][0].node.name for x in in_float))}, but "
            "a packed file keeps those weights in float, since the model also uses them in another form.",
            stacklevel=2,
        )
    if problem:
        warnings.warn(problem, AccuracyWarning, stacklevel=2)
    return found


def _shares(**given: Any) -> list[float | None]:
    for name, value in given.items():
        if value is not None and checks.real(value, name) >= 1:
            raise InvalidValue(f"{name} is a share, but got {value!r}. For {value:g} in 100, pass {value / 100:g}.")
    return [None if value is None else float(value) for value in given.values()]


def _check_aims(labels: Any, max_bytes: int | None, max_drop: float | None, max_changed: float | None) -> None:
    if max_bytes is max_drop is max_changed is None:
        raise InvalidValue("search needs something to aim at. Pass max_bytes, max_drop or max_changed.")
    if max_drop is not None and labels is None:
        raise InvalidValue("max_drop needs whole arrays as inputs and labels=. Without labels, use max_changed.")
    if labels is not None and max_drop is max_changed is None:
        raise InvalidValue("labels has no effect with max_bytes alone. Remove it, or pass max_drop too.")


def _warn_if_few(samples: int, **limits: float | None) -> None:
    for name, most in limits.items():
        if most and most * samples < 1:
            warnings.warn(
                f"{name}={most:g} is checked on only {samples} samples, of which each counts for more than that. "
                f"Pass at least {math.ceil(2 / most):,} samples, or check the result on others.",
                stacklevel=3,
            )


def _batches(model: Any, inputs: Any, labels: Any, batch_size: int) -> Any:
    batches = Batches(model, inputs, batch_size, labelled=False, what="inputs", keywords=True)
    if labels is None:
        return batches
    if batches.arrays is None:
        raise InvalidValue("With labels=, inputs must be whole arrays, and not batches. Join the batches first.")
    return Batches(
        model, (batches.arrays[0], labels), batch_size, labelled=True, what="inputs and labels", keywords=True
    )


def _by_position(model: Any, batches: Iterator[Batch]) -> tuple[Any, Any]:
    """A model that takes dicts is traced here, since only its graph knows the order of their arrays."""
    first = list(itertools.islice(batches, 1))
    if not first or not isinstance(first[0][0], dict):
        return model, itertools.chain(first, batches)
    traced = trace(model, select(first[0], slice(1))[0])
    return traced, ((traced._ordered((), given), labels) for given, labels in itertools.chain(first, batches))


class _Trial(NamedTuple):
    choice: list[int]
    model: GraphModel
    config: Config
    figures: dict[str, Any]
    problem: str | None


class _Searcher:
    def __init__(
        self, model: Any, kept: KeptSamples, config: Config, state: Mapping[str, str] | None, show: Show
    ) -> None:
        self._batches, self._state, self._show = kept.in_order(), state, show
        self._example = select((self._batches[0], None), slice(1))[0]
        self.model = quantize(model, config, example=self._example, state=state)
        self._sensitivity = Sensitivity(self.model, kept.split())
        self._options = Options(self.model._as_data(), config, self._sensitivity.sweep.uses)
        self._measured: dict[tuple[int, ...], dict[str, Any]] = {}
        self._trials = 2

    def run(self, max_bytes: int | None, limits: Limits | None) -> tuple[Search, str | None]:
        options = self._options
        if max_bytes is not None and max_bytes < (least := options.bytes([0] * len(options.layers))):
            target = self.model._graph.target
            stored = f", stored as the target {target!r} does it" if target else ""
            others = (
                f" Of those, {options.other_bytes:,} are biases, multipliers and tables, which 16-bit inputs enlarge."
            )
            raise InvalidValue(
                f"max_bytes={max_bytes:,} cannot be met: the smallest possible size is {least:,} bytes, with "
                f"{options.specs[0].bits} bits in every layer that search may choose{stored}."
                f"{others * bool(options.other_bytes)} Allow more, or use a smaller model."
            )
        self._errors = self._layer_errors()
        frontier = Frontier(options.sizes, self._errors)
        widest = len(frontier.sizes) - 1
        last = widest if max_bytes is None else frontier.best_within(max_bytes - options.fixed_bytes)
        if limits is None:
            best = self._least_error(frontier.options(last), max_bytes or 0)
        else:
            best = self._smallest([frontier.options(at) for at in frontier.spread(_POINTS, last)], limits, max_bytes)
        shown = {tuple(frontier.options(at)) for at in frontier.spread(_POINTS, widest)} | self._measured.keys()
        rows = sorted(
            (self._row(choice, list(choice) == best.choice) for choice in shown), key=lambda row: row["bytes"]
        )
        sizes = {x.nodes[0]: own[at] for x, own, at in zip(options.layers, options.sizes, best.choice, strict=True)}
        return Search(best.model, best.config, rows, sizes, max_bytes), best.problem

    def _layer_errors(self) -> list[Any]:
        names = list[str]()

        def on_weight(name: str) -> None:
            names.append(name)
            self._show(f"Measuring {name!r}", len(names) / len(self._sensitivity.sweep) / (self._trials + 1))

        with evaluating(self.model):
            return self._sensitivity.of_layers(self._options, on_weight)

    def _estimate(self, choice: Sequence[int]) -> float:
        return float(sum(errors[option] for errors, option in zip(self._errors, choice, strict=True)))

    def _row(self, choice: Sequence[int], is_chosen: bool) -> Row:
        figures = self._measured.get(tuple(choice), dict.fromkeys(("sqnr_db", "drop", "changed")))
        sizes = {"bytes": self._options.bytes(choice), "bits": self._options.bits(choice)}
        return sizes | {"estimated_sqnr_db": _decibels(self._estimate(choice)), **figures, "chosen": is_chosen}

    def _least_error(self, choice: list[int], budget: int) -> _Trial:
        """Errors do not add up exactly, so a close rival is measured too."""
        choices, uniform = [choice], self._options.uniform(budget)
        if uniform is not None and uniform != choice and self._estimate(uniform) < _NEAR * self._estimate(choice):
            choices.append(uniform)
        self._trials = len(choices)
        return max((self._tried(choice, None) for choice in choices), key=lambda trial: trial.figures["sqnr_db"])

    def _smallest(self, choices: list[list[int]], limits: Limits, max_bytes: int | None) -> _Trial:
        self._trials, passed, failed = len(choices).bit_length(), list[_Trial](), list[dict[str, Any]]()

        def holds(choice: list[int]) -> bool:
            trial = self._tried(choice, limits)
            if is_met := limits.hold_for(trial.figures):
                passed[:] = [trial]
            else:
                failed[:] = [trial.figures]
            return is_met

        bisect.bisect_left(choices, True, key=holds)
        if not passed:
            fix = (
                "a larger max_bytes"
                if max_bytes is not None
                else "more bits for activations, which mq.compare can place"
            )
            raise InvalidValue(
                f"No choice of bits meets the limit. With {self._options.bytes(choices[-1]):,} bytes, the most that "
                f"search may use, {limits.describe(failed[0])}, on {limits.samples:,} samples. "
                f"Allow more, or try {fix}."
            )
        return passed[0]

    def _tried(self, choice: list[int], limits: Limits | None) -> _Trial:
        config, done, size = self._options.config(choice), len(self._measured) + 1, self._options.bytes(choice)
        model = quantize(self.model, config, example=self._example, state=self._state)
        if stored_bytes(model._as_data()) + self._options.other_bytes != size:
            raise InvalidValue(
                "search cannot give each layer its own bits, because the name of one layer also selects another, as "
                "'output' selects the last. Rename that layer."
            )

        def show(title: str, share: float) -> None:
            self._show(f"Trying {size:,} bytes: {title}", min((done + share) / (self._trials + 1), 1))

        problem = refine_on(model, Batches(model, self._batches, 1, labelled=False, what="inputs"), show)
        with evaluating(self.model), evaluating(model):
            figures: dict[str, Any] = {"sqnr_db": _decibels(self._sensitivity.of_model(model))}
        figures |= limits.measure(model) if limits else {"drop": None, "changed": None}
        self._measured[tuple(choice)] = figures
        return _Trial(choice, model, config, figures, problem)


def _decibels(power: float) -> float:
    return -10 * math.log10(power) if power else math.inf
