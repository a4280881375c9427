"""One forward and backward pass of a model, node by node or as a whole, and the arrays that come of it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ... import nn, ops
from ..._base import rng, trees
from ...backend_api import Array, Function, Tensor, backend_of, is_float, tensor, to_numpy
from ...ir.graph import numbered
from ...nn import state
from ...nn.module import RUNTIME
from ..harness import Run, random
from .differences import Arrays, Key
from .probes import Place, probe_for

State = Mapping[str, Array]


class Passes:
    """Each pass starts from the state that it is given."""

    def __init__(self, model: Any, inputs: int, run: Run) -> None:
        self.model, self.probe, self._has_gradients = model, probe_for(model), run.has_gradients
        probed = self.probe.function(inputs, True)

        def results(*tensors: Tensor) -> Any:
            return probed(*tensors)[0]

        def called(*tensors: Tensor) -> Any:
            return model(*tensors)

        self._results, self._called = run.compile(results), run.compile(called)

    def at_pins(self, start: State, training: bool, inputs: Sequence[Array]) -> list[Array]:
        """The tensors that the nodes read in an ordinary call."""
        self._reset(start, training)
        with RUNTIME.no_gradients():
            return list(map(to_numpy, self.probe.function(len(inputs), False)(*map(tensor, inputs))[1]))

    def by_node(self, start: State, training: bool, inputs: Sequence[Array], pins: Sequence[Array]) -> Arrays:
        found, slopes, grads = self._pass(self._results, start, training, [*inputs, *pins])
        arrays = {
            Key("outputs", *place, i): y for i, (place, y) in enumerate(zip(self.probe.results, found, strict=True))
        }
        arrays |= _gradients(self.probe.pins, slopes[len(inputs) :])
        return arrays | self.by_variable("gradients", grads) | self.by_variable("state", self._state(start))

    def whole(self, start: State, training: bool, inputs: Sequence[Array], factors: Sequence[Array] = ()) -> Arrays:
        """The model as its user calls it. `factors` multiply the tensors at the pins."""

        def with_factors(*tensors: Tensor) -> Any:
            return self.probe.function(len(inputs), False)(*tensors, *map(tensor, factors))[2]

        function = with_factors if factors else self._called
        outputs, slopes, grads = self._pass(function, start, training, inputs)
        arrays = {Key("outputs", None, repr(numbered("output", i)), i): y for i, y in enumerate(outputs)}
        arrays |= _gradients([(None, repr(numbered("input", i))) for i in range(len(inputs))], slopes)
        for kind, values in (("gradients", grads), ("state", self._state(start))):
            arrays |= {key._replace(node=None): x for key, x in self.by_variable(kind, values).items()}
        return arrays

    def by_variable(self, kind: str, values: State) -> Arrays:
        return {variable_key(kind, self.probe.node_of(name) or None, name): x for name, x in values.items()}

    def _reset(self, start: State, training: bool) -> None:
        rng.seed(0)  # for the random functions that keep no state in the model
        state.load_state_dict(self.model, start)
        self.model.train(training)

    def _state(self, start: State) -> State:
        """What has not changed is not stored again."""
        return {
            name: start[name] if np.array_equal(x, start[name]) else x
            for name, x in state.state_dict(self.model).items()
        }

    def _pass(
        self, function: Function, start: State, training: bool, arrays: Sequence[Array]
    ) -> tuple[list[Array], list[Array | None], State]:
        """Returns the results, and the gradients of a fixed random weighting of them by array and by parameter."""
        self._reset(start, training)
        if not (training and self._has_gradients):
            with RUNTIME.no_gradients():
                return list(map(to_numpy, trees.leaves(function(*map(tensor, arrays))))), [], {}
        # As variables, the arrays get their gradients in the same backward pass as the parameters.
        floats = {index: nn.Parameter(x) for index, x in enumerate(arrays) if x.dtype.kind == "f"}
        parameters = state.parameters(self.model)

        def loss() -> tuple[Tensor, tuple[Tensor, ...]]:
            given = [RUNTIME.read(floats[i]) * 1.0 if i in floats else tensor(x) for i, x in enumerate(arrays)]
            results = [y if hasattr(y, "shape") else tensor(y) for y in trees.leaves(function(*given))]
            terms = [_weighted(y, seed) for seed, y in enumerate(results) if is_float(backend_of(y).dtype(y))]
            return sum(terms, tensor(0.0)), tuple(results)

        _, results, grads = RUNTIME.gradients(loss, (), [*floats.values(), *parameters.values()])
        by_key = dict(zip([*floats, *parameters], map(to_numpy, grads), strict=True))
        slopes = [by_key.get(index) for index in range(len(arrays))]
        return list(map(to_numpy, results)), slopes, {name: by_key[name] for name in parameters}


def variable_key(kind: str, node: str | None, name: str) -> Key:
    return Key(kind, node, f"the gradient of {name!r}" if kind == "gradients" else repr(name), None)


def _weighted(y: Tensor, seed: int) -> Tensor:
    return ops.sum(backend_of(y).cast(y, "float32") * tensor(random(*y.shape, seed=seed)))


def _gradients(places: Sequence[Place | tuple[None, str]], slopes: Sequence[Array | None]) -> Arrays:
    pairs = enumerate(zip(places, slopes, strict=False))
    return {Key("gradients", node, f"the gradient of {what}", i): x for i, ((node, what), x) in pairs if x is not None}
