"""Recording a few steps of a model on the reference backend, and repeating them on another."""

import contextlib
import dataclasses
import itertools
import pickle
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ... import nn, optim
from ..._base import Error
from ...backend_api import Array, Function, tensor, to_numpy
from ...inference.predict import predict
from ...nn import state
from ...simulate.graph_model import GraphModel
from ...workflow.convert import convert
from ..harness import EAGER, Run
from .batches import batches
from .differences import Arrays, Difference, Expected, Key, differences, expectations, nudge_factors
from .passes import Passes, State, variable_key
from .probes import Place

TRAINING_STEPS = 3
_NUDGES, _LEARNING_RATE = 4, 1e-3
_CONSTANT = re.compile(r"(.*\.)?constant(_\d+)?")


@dataclasses.dataclass(frozen=True)
class Round:
    """One batch on the reference: what went in, and what came out."""

    when: str  # as a message says it
    training: bool
    outline: list[Place]  # of the model's nodes and variables
    start: State
    inputs: Sequence[Array]
    pins: Sequence[Array]
    by_node: dict[Key, Expected]
    whole: dict[Key, Expected]
    is_integer: bool  # whether an eager call runs the integer program
    stepped: dict[Key, Expected]  # the state after the optimizer's step


@dataclasses.dataclass(frozen=True)
class Finding:
    when: str
    difference: Difference
    rank: tuple[int, int]  # findings at earlier nodes sort first


def record(model: Any, example: Sequence[Array] | None, folder: Path) -> None:
    """Write a file for each round: eval mode if the model is calibrated, some training steps, and eval mode again."""
    source = batches(model, example)
    passes = Passes(model, len(first := next(source)), Run(EAGER))
    rounds = [("in eval mode", False)] * _succeeds(predict, model, first)
    rounds += [(f"in training step {step + 1}", True) for step in range(TRAINING_STEPS)]
    optimizer = _Optimizer(passes)
    for index, (when, training) in enumerate([*rounds, ("in eval mode after training", False)]):
        found = _recorded(passes, optimizer, when, training, next(source))
        (folder / f"round{index}.pickle").write_bytes(pickle.dumps(found))


def read_rounds(folder: Path) -> Iterator[Round]:
    """The folder is one that this command has just made, so its pickles can be trusted."""
    return (pickle.loads(path.read_bytes()) for path in sorted(folder.glob("round*.pickle")))


def _recorded(passes: Passes, optimizer: "_Optimizer", when: str, training: bool, inputs: Sequence[Array]) -> Round:
    model = passes.model
    start, searches = state.state_dict(model), _has_scales_that_jump(model)
    is_integer = not training and _succeeds(convert, model)
    pins = passes.at_pins(start, training, inputs)

    def nudged(run: Function) -> Iterator[Arrays]:
        for trial in range(_NUDGES):
            weights = {name: start[name] * nudge_factors(start[name], trial) for name in state.parameters(model)}
            with contextlib.suppress(Error):  # as for indices that are given as floats
                yield run(start | weights if searches else start, [nudge_factors(x, trial) for x in pins])

    def by_node(start: State, factors: Sequence[Array]) -> Arrays:
        return passes.by_node(start, training, inputs, [np.asarray(x * f) for x, f in zip(pins, factors, strict=True)])

    nodes = expectations(passes.by_node(start, training, inputs, pins), nudged(by_node))
    arrays = passes.whole(start, training, inputs)
    whole = expectations(arrays, nudged(lambda start, factors: passes.whole(start, training, inputs, factors)))
    stepped = expectations(optimizer.step(whole), ())
    return Round(when, training, _outline(passes), start, inputs, pins, nodes, whole, is_integer, stepped)


def _succeeds(function: Function, *arguments: Any) -> bool:
    with contextlib.suppress(Error), warnings.catch_warnings(action="ignore"):
        function(*arguments)
        return True
    return False


def _has_scales_that_jump(model: Any) -> bool:
    """Whether float sums decide a search or a threshold for some weights, so that the weights need nudging too."""
    return any(
        scheme.rule == "mse" or scheme.format == "ternary" or (scheme.rule == "learned" and to_numpy(module.seen) < 1)
        for module in state.modules(model).values()
        if isinstance(module, nn.Quantizer) and (scheme := module._scheme).for_weights
    )


def _outline(passes: Passes) -> list[Place]:
    variables = sorted(state.variables(passes.model).items())
    return passes.probe.outline + [
        Place(passes.probe.node_of(name) or name, f"{name} {tuple(variable.shape)}") for name, variable in variables
    ]


class _Optimizer:
    """Adam, on the reference's gradients. On a backend's own, it would blow rounding errors up to whole steps."""

    def __init__(self, passes: Passes) -> None:
        self._passes, self._names = passes, list(state.parameters(passes.model))
        trains = self._names and Run(EAGER).has_gradients
        self._adam = optim.Adam(passes.model, _LEARNING_RATE, relative_steps=True) if trains else None

    def step(self, whole: dict[Key, Expected]) -> Arrays:
        """Go on from the state that the reference's pass left. Returns the new state, if there was a step."""
        model = self._passes.model
        after = {name: whole[variable_key("state", None, name)].array for name in state.variables(model)}
        state.load_state_dict(model, after)
        grads = {name: whole.get(variable_key("gradients", None, name)) for name in self._names}
        finite = {name: tensor(x.array) for name, x in grads.items() if x and np.isfinite(x.array).all()}
        if self._adam is None or not finite:
            return {}
        self._adam.step(finite)
        return self._passes.by_variable("state", state.state_dict(model))


def replay(model: Any, mode: str, folder: Path) -> Iterator[Finding]:
    """Repeat each round, and yield how far each array is from the reference's."""
    passes = Passes(model, len(next(read_rounds(folder)).inputs), Run(mode))
    optimizer, constants = _Optimizer(passes), _constants(model)
    order = {node: index for index, node in enumerate(passes.probe.order)}
    for recorded in read_rounds(folder):
        if node := _first_unlike(_outline(passes), recorded.outline):
            problem = Difference(Key("outputs", node, "it", None), np.inf, 0.0, "is not built as on the reference")
            yield Finding("", problem, (0, 0))
            return
        start, found = {**recorded.start, **constants}, list[Difference]()
        if mode == EAGER or passes.probe.compiles:
            found += differences(
                passes.by_node(start, recorded.training, recorded.inputs, recorded.pins), recorded.by_node
            )
        for difference in differences(passes.whole(start, recorded.training, recorded.inputs), recorded.whole):
            is_exact = recorded.is_integer and mode == EAGER
            found.append(dataclasses.replace(difference, allowed=0.0) if is_exact else difference)
        found += differences(optimizer.step(recorded.whole), recorded.stepped)
        for difference in found:
            yield Finding(recorded.when, difference, _rank(difference.key, order))


def _constants(model: Any) -> State:
    """The arrays that tracing took from `forward`. They are part of its code, so each backend keeps its own."""
    values = state.state_dict(model) if isinstance(model, GraphModel) else {}
    return {name: x for name, x in values.items() if _CONSTANT.fullmatch(name)}


def _first_unlike(outline: Sequence[Place], wanted: Sequence[Place]) -> str | None:
    for ours, theirs in itertools.zip_longest(outline, wanted):
        if ours != theirs:
            is_ours_alone = ours is not None and ours.node not in {place.node for place in wanted}
            return ours.node if is_ours_alone or theirs is None else theirs.node
    return None


def _rank(key: Key, order: dict[str, int]) -> tuple[int, int]:
    if key.node is None:
        return 2, 0
    if key.node in order:
        return 0, order[key.node]
    return (1, 0) if key.place is None else (0, key.place + (key.kind == "gradients"))
