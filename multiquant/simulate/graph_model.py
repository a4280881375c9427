"""The module that holds a graph's state and runs it."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from .._base import InvalidValue, trees
from ..backend_api import Tensor, backend_of, is_float, static, to_numpy
from ..ir import signature
from ..ir.graph import COUNTER, Graph, Node, QuantizerInfo, StateInfo, states_by_owner
from ..ir.model import Model
from ..ir.names import join
from ..nn import state, weight_layouts
from ..nn.layers import next_count
from ..nn.module import RUNTIME, TOOLS, Buffer, Module
from ..nn.quantizer import Quantizer
from ..nn.reserved import RESERVED
from ..quant.refinement import WEIGHT_OFFSET, quantizers_with
from ..targets.programs import own_target
from . import fusion, stored
from .hooks import has_hooks, run_with_hooks, spans_of
from .integer_eval import EXACT, forget_program, run_exactly
from .plan import make_plan
from .runner import run
from .scopes import Holder, Link, Scope, batch_norms, dropouts, is_norm_attribute, new_scope, with_momentum

_HAS_OPEN_SIZES = EXACT.HAS_OPEN_SIZES
_WRONG_SIZE = (
    "This graph model cannot take an input of this size, because the model that it was traced from computes "
    "differently there. mq.predict names the sizes that it takes. Pad or crop the input, or trace again."
)


class GraphModel(Holder):
    """The model that `trace` and `quantize` return. Variables and quantizers keep their original attribute paths."""

    # Set only by `watching`: the `Watcher` that receives each node's result.
    _watcher: Any = None

    def __init__(self, data: Model) -> None:
        super().__init__()
        # The paths of the scopes that have been given a hook, which may have been removed since.
        self._hooked: tuple[str, ...] = ()
        graph = data.graph
        own_target(graph)  # a file may name one that this release lacks
        members: dict[str, Any] = {}
        for name, info in graph.state.items():
            members[name] = RUNTIME.variable(data.values[name].astype(info.dtype), not info.buffer, info.buffer)
        members |= {alias: members[name] for name, info in graph.state.items() for alias in info.aliases}
        members |= {path: _quantizer(q, data.custom_quantizers.get(path)) for path, q in graph.quantizers.items()}
        if graph.counts_calls:
            members[COUNTER] = Buffer(np.int64(0))
        stored_by = states_by_owner(data.values)
        for path in quantizers_with(WEIGHT_OFFSET, data.values, graph.quantizers):
            if graph.quantizers[path].spec is not None:
                members[path]._set_refinement(stored_by[path])
        self._populate(members, graph)
        for name, variable in state.variables(self).items():
            if name in data.values and name not in graph.state:
                state.write(variable, data.values[name])
        state.set_frozen(self, set(graph.frozen), set(graph.held))
        weight_layouts.attach(self, graph)
        self._graph, self._config, self._plan = graph, data.config, make_plan(graph)
        self._link_parts()

    @contextlib.contextmanager
    def _switched_to(self, graph: Graph) -> Iterator[None]:
        """Take the form that this graph had in an earlier release, and go back if the block raises.

        The quantizers of a merged node's parts start afresh, frozen or not as the node's own is. Variables that are
        new, or have another shape, start as zeros.
        """
        before, custom, held, added = self._graph, self._as_data().custom_quantizers, state.held(self), {}
        owners = {join(name, "output_quant"): node.output_quant for node in before.nodes for name in node.former_names}
        are_all_held = {node.output_quant for node in before.nodes} <= {None, *held}
        for path in (path for path, info in graph.quantizers.items() if before.quantizers.get(path) != info):
            added[path] = _quantizer(graph.quantizers[path], custom.get(owners.get(path) or path)).train(self.training)
            RUNTIME.move(added[path], state.first_variable(self))
            if (owners.get(path) or path) in held or are_all_held:
                state.set_frozen(added[path], state.variables(added[path]), {""})
        frozen, like = state.frozen(self), state.first_variable(self)
        for name in _unlike(graph, before):
            info = graph.state[name]
            is_trainable = not info.buffer and name not in frozen
            variable = RUNTIME.variable(np.zeros(info.shape, info.dtype), is_trainable, info.buffer, like)
            added |= dict.fromkeys((name, *info.aliases), variable)
        removed = self._replace_members(graph, dict(sorted(added.items())))
        try:
            yield
        except BaseException:
            self._replace_members(before, removed)
            raise

    def _replace_members(self, graph: Graph, added: dict[str, Any]) -> dict[str, Any]:
        removed, before = {}, self._graph
        paths = [path for path, info in before.quantizers.items() if graph.quantizers.get(path) != info]
        paths += [alias for name in _unlike(before, graph) for alias in (name, *before.state[name].aliases)]
        for path in sorted(paths):
            *scopes, leaf = path.split(".")
            removed[path] = self._member((*scopes, leaf))
            Module.__delattr__(self._member(tuple(scopes)), leaf)
        self._populate(added, graph)
        weight_layouts.attach(self, graph)
        self._graph, self._plan = graph, make_plan(graph)
        self._link_parts()
        forget_program(self)
        return removed

    def _populate(self, members: dict[str, Any], graph: Graph) -> None:
        tree: dict[str, Any] = {}
        for name, member in members.items():
            *scopes, leaf = name.split(".")
            branch = tree
            for scope in scopes:
                branch = branch.setdefault(scope, {}) if isinstance(branch, dict) else None
            if not isinstance(branch, dict) or leaf in branch or not all((*scopes, leaf)):
                raise InvalidValue(f"The name {name!r} is empty in part, or clashes with another in the model.")
            branch[leaf] = member
        norms = batch_norms(graph)
        if TOOLS.HAS_HOOKS:
            _add_called_modules(tree, graph, norms)
        _fill(self, "", tree, norms | dropouts(graph))

    def _link_parts(self) -> None:
        modules = state.modules(self)
        self._scope_paths = tuple(path for path, module in modules.items() if isinstance(module, Scope))
        for path, module in modules.items():
            info = self._graph.quantizers.get(path)
            if module is not self and (isinstance(module, Scope) or (info and info.spec)) and module._link is None:
                vars(module)["_link"] = Link(self, path)

    def _check_scopes(self) -> None:
        """A write to the framework's own table of submodules gets past `__setattr__`."""
        for path in self._scope_paths:
            if not isinstance(self._member(tuple(path.split("."))), Scope):
                self._refuse(f"replace {path!r}")

    def _restored(self) -> None:
        super()._restored()
        self._plan = make_plan(self._graph)
        self._link_parts()

    def _settings(self) -> dict[str, Any]:
        custom = {
            path: self._member(tuple(path.split("."))) for path, q in self._graph.quantizers.items() if not q.spec
        }
        return {"model": stored.describe(self), "constants": stored.constants_of(self), "custom": custom}

    @classmethod
    def _from_settings(cls, settings: dict[str, Any]) -> Self:
        data = stored.described(settings["model"], settings["custom"])
        return cls(stored.with_fresh_values(data, settings["constants"]))

    def _forget_program(self) -> None:
        forget_program(self)

    def _add_hook(self, path: str) -> None:
        spans_of(self).check_hook(path)
        if path not in self._hooked:
            self._hooked += (path,)

    def _has_frozen_norms(self) -> bool:
        delay = self._graph.freeze_bn_delay
        return delay is not None and bool(to_numpy(self._member((COUNTER,))) + 1 >= delay)

    def _momenta(self) -> dict[str, float | None]:
        """By path, the momentum of each BatchNorm on which it can be set."""
        return {path: self._member(tuple(path.split("."))).momentum for path in batch_norms(self._graph)}

    def _as_data(self) -> Model:
        self._check_scopes()
        momenta = self._momenta()
        nodes = tuple(with_momentum(node, momenta) for node in self._graph.nodes)
        graph = dataclasses.replace(self._graph, nodes=nodes, frozen=state.frozen(self), held=state.held(self))
        own = {path: self._member(tuple(path.split("."))) for path, q in graph.quantizers.items() if q.spec is None}
        values = state.state_dict(self)
        for names, _ in state.named_variables(self):  # the graph may use another name for a tied variable
            values |= dict.fromkeys([name for name in names if name in graph.state], values[names[0]])
        return Model(graph, values, own, self._config)

    def _member(self, path: tuple[str, ...]) -> Any:
        found: Any = self
        for name in path:
            found = getattr(found, name)
        return found

    def _check_inputs(self, inputs: Sequence[Tensor]) -> None:
        shapes = tuple([backend_of(x).shape(backend_of(x).asarray(x)) for x in inputs])
        signature.check_shapes(shapes, *self._plan.accepted)

    def _pack(self, outputs: Sequence[Tensor]) -> Any:
        packed = signature.packed(self._plan.packing, outputs)
        if len(self._plan.keywords[0]) > 0 and isinstance(packed, dict) and self._tracer is None:
            return _as_outputs(packed) if _is_eager(outputs[0]) else packed
        return packed

    def _ordered(self, given: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
        return signature.ordered(self._plan.keywords, tuple(given), named)

    def _native(self, value: Any) -> Any:
        """A tokenizer gives a mapping that is no dict."""
        if isinstance(value, Mapping):
            return trees.map_leaves(super()._native, dict(value))
        return super()._native(value)

    def forward(self, *given: Tensor, **named: Tensor) -> Any:
        inputs = (
            self._ordered(given, named) if len(named) > 0 or isinstance(given[0] if given else None, dict) else given
        )
        self._check_inputs(inputs)
        if _HAS_OPEN_SIZES:
            shapes = [backend_of(x).shape(backend_of(x).asarray(x)) for x in inputs]
            wrong = signature.late_misfit(shapes, self._plan.accepted[1], self._plan.accepted[3])
            if not isinstance(wrong, bool):
                return self._pack(_simulate_checked(self, inputs, wrong))
        training = self._mode()
        if len(self._hooked) > 0 and self._watcher is None and has_hooks(self, isinstance(training, bool)):
            return self._pack(run_with_hooks(self, inputs))
        if isinstance(training, bool) and not training and self._watcher is None and _is_eager(inputs[0]):
            return self._pack(_run_exactly(self, inputs, simulate))
        return self._pack(simulate(self, inputs))


def simulate(model: GraphModel, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    training = model._mode()
    calls = next_count(model, COUNTER, training) if model._plan.counts_calls else None
    b = backend_of(inputs[0])
    fuses = b.fuses(b.asarray(inputs[0])) and isinstance(training, bool) and training and model._watcher is None
    return run(model, model._plan, inputs, training, calls, _fused_step if fuses else None)


def _simulate_checked(model: GraphModel, inputs: Sequence[Tensor], wrong: Tensor) -> Sequence[Tensor]:
    """For sizes that only the run will show. Some compilers drop assertions, so the outputs also become NaN."""
    b = backend_of(wrong)
    outputs = simulate(model, tuple([EXACT.asserted(b.asarray(x), wrong, _WRONG_SIZE) for x in inputs]))
    return tuple(
        [b.where(wrong, b.cast(b.asarray(math.nan, y), b.dtype(y)), y) if is_float(b.dtype(y)) else y for y in outputs]
    )


def _quantizer(info: QuantizerInfo, custom: Any) -> Any:
    if info.spec is None:
        return copy.deepcopy(custom)
    return Quantizer(info.spec, role=info.role, channels=info.shape, delay=info.delay if info.user_placed else 0)


def _unlike(graph: Graph, other: Graph) -> list[str]:
    """The graph's variables that the other lacks, or has in another shape."""

    def kind(info: StateInfo | None) -> Any:
        return info and (info.shape, info.dtype, info.buffer)

    return [name for name, info in graph.state.items() if kind(info) != kind(other.state.get(name))]


def _is_eager(x: Tensor) -> bool:
    return EXACT.place(backend_of(x).asarray(x)) is not None


_run_exactly = static(run_exactly)  # compilers never call it, but must not parse it either
_as_outputs: Callable[[dict[str, Any]], Any] = static(lambda packed: signature.Outputs(packed))
_fused_step = static(fusion.run_step)


def _add_called_modules(tree: dict[str, Any], graph: Graph, norms: dict[str, Node]) -> None:
    """Give modules without variables a scope too, so that they can be hooked."""
    for path in dict.fromkeys(call.module for call in graph.boundaries):
        branch, parent = tree, ""
        for name in path.split("."):
            if parent in norms and is_norm_attribute(name):
                break
            parent = join(parent, name)
            is_free = name and name not in RESERVED and not (name.startswith("_") and name not in branch)
            if not is_free or not isinstance(branch := branch.setdefault(name, {}), dict):
                break


def _fill(module: Module, path: str, tree: dict[str, Any], layers: dict[str, Node]) -> None:
    # Children are complete before they are attached, since MindSpore names parameters at that moment.
    children = RUNTIME.members(module)[1]
    for name, member in tree.items():
        existing = children.get(name)
        if isinstance(member, dict):
            inner = join(path, name)
            scope: Any = new_scope(layers.get(inner)).train(module.training) if existing is None else existing
            _fill(scope, inner, member, layers)
            if existing is None and inner in layers:
                scope._describe(layers[inner])
            member = scope
        if existing is None and hasattr(module, name) and name not in ("input", "output"):
            raise InvalidValue(f"A graph model uses the name {name!r} itself. Rename that part of the model.")
        Module.__setattr__(module, name, member)  # a holder's own refuses new quantizers
