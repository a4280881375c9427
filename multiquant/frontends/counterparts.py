"""Finding, for each variable of a graph, the variable of a model that it stands for."""

import re
import warnings
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .. import nn
from .._base import Error, InvalidValue, quote_names, rng
from ..backend_api import Array, Variable, is_float, selection, to_numpy
from ..ir.graph import Graph, Node
from ..ir.layout import NativeLayout, has_equal_axes
from ..ir.model import Model
from ..ir.names import join
from ..nn import state
from ..nn.layer_adapters import backend_layers
from ..nn.layout_marks import Mark
from ..nn.weight_layouts import has_record, mark_for
from ..passes.float_graph import remove_quantizers
from ..passes.merge_patterns import merge_patterns
from ..passes.retraced import are_alike, in_float
from .built_in import is_made_by_tracing, operands_of_state, statistics_like_constants
from .inventory import Inventory
from .naming import portable
from .trace import capture
from .tracer import quantizer_info

_SAME_MODEL = "Pass a model that is built as the traced one was, and that has been called if its layers are lazy."


class Pair(NamedTuple):
    name: str  # in the graph
    variable: Variable  # of the model
    value: Array  # of that variable
    layout: NativeLayout


class Counterparts:
    """Matches a graph with the model that it was traced from, or with one that is built in the same way.

    The graph's record of the layouts is enough in most cases. Where it is not, the model is traced again.
    """

    def __init__(self, data: Model, model: Any) -> None:
        self._data, self._graph, self._model, self._label = data, data.graph, model, type(model).__name__
        self._is_native = not all(isinstance(module, nn.Module) for module in state.modules(model).values())
        self._inventory = Inventory(model, selection.part("importer").is_buffer if self._is_native else None)
        self._modules = {portable(path): module for path, module in state.modules_at_all_paths(model).items()}
        self._is_recorded = has_record(self._graph)
        self._names = self._matched_names()
        self.pairs = self._paired() + self._paired_ranges()

    def _matched_names(self) -> dict[str, str]:
        """For each of the graph's variables that the model has, its name there."""
        graph, theirs = self._graph, self._inventory.state
        first_names = {portable(alias): name for name, info in theirs.items() for alias in (name, *info.aliases)}
        aliases = {name: [portable(alias) for alias in (name, *info.aliases)] for name, info in graph.state.items()}
        self._renamed = _renumbered(
            [alias for group in aliases.values() for alias in group], first_names, self._modules
        )
        found, lacking = {}, []
        for name, group in aliases.items():
            matches = {first_names[new] for alias in group if (new := self._renamed.get(alias, alias)) in first_names}
            if len(matches) > 1:
                self._refuse(f"{quote_names(sorted(matches))} are one tied variable in the graph model only")
            if matches:
                found[name] = matches.pop()
            elif not is_made_by_tracing(graph, name):
                lacking.append(name)
        taken = {theirs: ours for ours, theirs in found.items()}
        extra = [name for name, info in theirs.items() if name not in taken and not info.buffer]
        if lacking or extra:
            problems = {f"the {self._label} has no": lacking, "the graph model has no": extra}
            self._refuse(", and ".join(f"{words} {quote_names(names)}" for words, names in problems.items() if names))
        for ours, name in found.items():
            if taken[name] != ours:
                self._refuse(f"{quote_names([ours, taken[name]])} are one tied variable in the {self._label} only")
        return found

    def _paired(self) -> list[Pair]:
        counters, pairs = operands_of_state(self._graph, "counter"), []
        fresh = None if self._can_trust_record() else self._traced_again()
        for ours, theirs in self._names.items():
            info, value = self._graph.state[ours], self._inventory.values[theirs]
            if fresh is not None:
                self._check_same_use(ours, fresh.graph)
            layout = (info if fresh is None else fresh.graph.state[theirs]).native or NativeLayout(info.shape)
            if value.shape != layout.shape or is_float(info.dtype) != (value.dtype.kind == "f"):
                self._refuse(
                    f"the {self._label}'s {theirs!r} is {value.dtype} of shape {value.shape}, but the graph model was "
                    f"made from {info.dtype} of shape {layout.shape}"
                )
            if ours not in counters:
                pairs.append(Pair(ours, self._inventory.variables[theirs], value, layout))
        return pairs

    def _paired_ranges(self) -> list[Pair]:
        """The variables of the quantizers that the model's author placed, which both models have."""
        ours = {path: info for path, info in self._graph.quantizers.items() if info.user_placed}
        infos = {path: quantizer_info(path, module) for path, module in self._inventory.quantizers.items()}
        theirs = {path: info for path, info in infos.items() if info.spec != "float"}
        if not theirs:  # the float model, of a graph that was traced after `quantize_layers`
            return []
        renamed, pairs = self._quantizer_paths(ours, theirs), []
        for path, info in ours.items():
            twin = renamed.get(path, path)
            if twin not in theirs or theirs[twin].scheme != info.scheme:
                self._refuse(f"the {self._label} has no quantizer like the graph model's {path!r}")
            module = self._inventory.quantizers[twin]
            for leaf, variable in state.variables(module).items():
                name, value = join(path, leaf), to_numpy(variable)
                if name not in self._data.values or self._data.values[name].shape != value.shape:
                    self._refuse(f"the graph model has no {name!r} of shape {value.shape}")
                pairs.append(Pair(name, variable, value, NativeLayout(value.shape)))
        return pairs

    def _quantizer_paths(self, ours: Collection[str], theirs: Collection[str]) -> dict[str, str]:
        """A quantizer goes with its layer. Those that are layers themselves are paired in the order of their calls."""
        if not self._is_native or not (self._renamed or backend_layers().match_names(ours, theirs, self._modules)):
            return {}
        places = {path: path.rpartition(".")[::2] for path in ours}
        has_numbers = any(re.search(r"_[0-9]+$", path) for path in (*ours, *theirs))
        if not has_numbers and all(layer in self._renamed for layer, _ in places.values()):
            return {path: join(self._renamed[layer], slot) for path, (layer, slot) in places.items()}
        called = [path for path in self._traced_again().graph.quantizers if path in theirs]
        return backend_layers().match_names(ours, called, self._modules)

    def _can_trust_record(self) -> bool:
        """False if the graph has no record, or if the model has one of our layers where it has a framework's."""
        if self._is_recorded != self._is_native:
            return False
        infos = {id(self._inventory.variables[name]): self._graph.state[ours] for ours, name in self._names.items()}
        for _, module, variables in state.walk(self._model, repeat=False):
            for name, variable in variables.items():
                if (info := infos.get(id(variable))) is not None and info.native is not None:
                    unexpected = Mark.OUTPUTS_LAST if info.native.transposes else Mark.NATIVE
                    is_square = info.native.shape == info.shape and has_equal_axes(info.shape)
                    if is_square and mark_for(module, name, info.shape) is unexpected:
                        return False
        return True

    def _check_same_use(self, ours: str, fresh: Graph) -> None:
        theirs, shape = self._names[ours], self._graph.state[ours].shape
        if theirs not in fresh.state or fresh.state[theirs].shape != shape:
            self._refuse(f"the {self._label}'s {theirs!r} has another size or another use than in the graph model")
        # With equal axes the shape proves nothing, and only the same ops can be relied on to need the same layout.
        is_estimated = any(theirs in node.inputs and node.operation.is_estimator for node in fresh.nodes)
        if (
            has_equal_axes(shape)
            and not is_estimated
            and _ops_that_read(self._graph, ours) != _ops_that_read(fresh, theirs)
        ):
            self._refuse(f"the {self._label}'s {theirs!r} has another use than in the graph model")

    def check_constants(self) -> None:
        """Raise if the model's buffers now give other constants than the graph has.

        Tracing computes whatever depends on buffers alone, and nothing can take the results back.
        """
        statistics = operands_of_state(self._graph, "statistics") | operands_of_state(self._graph, "counter")
        safe = {self._names[name] for name in statistics if name in self._names}
        norms = {name.rpartition(".")[0] for name in safe}
        safe -= {self._names.get(name) for name in statistics_like_constants(self._graph)}
        buffers = [
            name
            for name, info in self._inventory.state.items()
            if info.buffer and name not in safe and (is_float(info.dtype) or name.rpartition(".")[0] not in norms)
        ] + self._inventory.built_in
        if not self._is_native or not buffers:
            return
        fresh = self._traced_again()
        is_alike = self._computes_as(fresh)
        if is_alike and self._is_recorded and (self._graph.revision or 0) < (fresh.graph.revision or 0):
            return  # an earlier release made other constants from the same model
        ours = list(_constants(merge_patterns(remove_quantizers(self._data)), self._names.keys()))
        theirs = list(_constants(fresh, self._inventory.state.keys()))
        remaining = iter(theirs)  # a graph from an earlier release may lack some nodes that tracing now adds
        node = next((node for node, x in ours if not any(_is_close(x, y) for _, y in remaining)), None)
        if node is not None or (self._is_recorded and len(ours) != len(theirs)) or is_alike is False:
            scope = self._renamed.get(node.module, node.module) if node else ""
            suspects = [name for name in buffers if name.startswith(f"{scope}.")] or buffers
            raise InvalidValue(
                f"Cannot copy the weights: tracing computed constants from the buffers {quote_names(suspects)}, and "
                f"this {self._label} gives other constants than the graph model has. Use a {self._label} that has "
                "the buffers of the traced one, or trace or quantize this one anew."
            )

    def _computes_as(self, fresh: Model) -> bool | None:
        """A buffer may also have become an index, an attr or the choice of an op, which no constant shows."""
        values = dict(self._data.values)
        for pair in self.pairs:
            values[pair.name] = pair.layout.to_graph(to_numpy(pair.variable), values[pair.name].shape)
        inputs = [_example(node, 1) for node in self._graph.inputs]
        try:
            results = in_float(self._graph, values, inputs), in_float(fresh.graph, fresh.values, inputs)
        except (Error, ValueError):  # these inputs are not valid
            return None
        return are_alike(*results)

    def _traced_again(self) -> Model:
        for whole in (0, 1):  # 0 is always a valid index, but a model may not take it as a mask
            try:
                with warnings.catch_warnings(), rng.unchanged():
                    warnings.simplefilter("ignore")  # the first trace has shown them
                    return capture(self._model, tuple(_example(node, whole) for node in self._graph.inputs))
            except Error as error:
                failure = error
        raise InvalidValue(
            f"Cannot copy the weights: that needs a trace of the {self._label} on inputs like the graph model's, "
            f"which failed. {failure}"
        ) from failure

    def _refuse(self, problem: str) -> NoReturn:
        raise InvalidValue(f"Cannot copy the weights: {problem}. {_SAME_MODEL}")


def _example(node: Node, whole: int) -> Array:
    shape = (2, *(size or 1 for size in node.shape[1:]))
    is_whole = np.dtype(node.dtype).kind in "iu"
    return (np.full(shape, whole) if is_whole else np.random.default_rng(0).random(shape)).astype(node.dtype)


def _renumbered(ours: Collection[str], theirs: Collection[str], modules: dict[str, Any]) -> dict[str, str]:
    """Keras numbers its layers across a process. The names that only one side can have are left out of the match."""

    def kind(name: str) -> str:
        return re.sub(r"_[0-9]+$", "", name.rpartition(".")[2])

    common = set(map(kind, ours)) & set(map(kind, theirs))
    saved, own = ([name for name in side if kind(name) in common] for side in (ours, theirs))
    return backend_layers().match_names(saved, own, modules)


def _ops_that_read(graph: Graph, name: str) -> set[str]:
    return {node.op for node in graph.nodes if name in node.inputs}


def _constants(data: Model, variables: Collection[str]) -> Iterator[tuple[Node, Array]]:
    """Every operand that is a number or a constant array, with its node."""
    counters = operands_of_state(data.graph, "counter")
    for node in data.graph.nodes:
        for operand in node.inputs[:-1] if node.operation.attends else node.inputs:  # its last one counts draws
            if isinstance(operand, (int, float)):
                yield node, np.asarray(operand)
            elif operand in data.graph.state and operand not in variables and operand not in counters:
                yield node, data.values[str(operand)]


def _is_close(a: Array, b: Array) -> bool:
    """Equal but for rounding, which differs between devices."""
    largest = float(np.abs(a[np.isfinite(a)].astype(np.float64)).max(initial=0))
    return a.shape == b.shape and np.allclose(a, b, rtol=1e-5, atol=1e-6 * min(largest, 1), equal_nan=True)
