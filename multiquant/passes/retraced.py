"""Recognising a checkpoint's graph as what an earlier release traced from the same model.

A layer that is now one node may then have been many, with constants of their own and weights in another shape.
No pattern relates the two graphs, so they are compared by what they compute.
"""

import dataclasses
from typing import Any

import numpy as np

from .._base import Error
from ..backend_api import Array, is_float
from ..ir.graph import Graph
from ..ir.model import Model
from ..ops.record import Op, Scale

_TOLERANCE = 1e-3  # of the largest output


def is_earlier_trace(current: Model, saved: Model) -> bool:
    """Whether the two have the same parameters, settings and float results, and `saved` is from an earlier release."""
    new, old = current.graph, saved.graph
    if (old.revision or 0) >= (new.revision or 0) or _outline(new) != _outline(old):
        return False
    known = {node.op for node in old.nodes}
    added = [node.operation for node in new.nodes if node.op not in known]
    # Earlier releases left out the gradients of estimators, and built the values of some parameters in.
    reads_more = not _read_variables(new) <= _read_variables(old)
    if not (all(map(_may_be_new, added)) or any(op.is_estimator for op in added) or reads_more):
        return False
    shared = new.quantizers.keys() & old.quantizers.keys()
    agree = all(_setting(new, path) == _setting(old, path) for path in shared)
    if not (agree or current.config == saved.config) or not old.state.keys() <= saved.values.keys():
        return False
    rng = np.random.default_rng(0)
    shapes = [tuple(2 if size is None else size for size in node.shape) for node in old.inputs]
    inputs = [_probe(rng, shape, x.dtype) for shape, x in zip(shapes, old.inputs, strict=True)]
    ours, theirs = _comparable_values(current, saved)
    try:
        return are_alike(in_float(new, ours, inputs), in_float(old, theirs, inputs))
    except (Error, ValueError):  # the model does not take the file's sizes
        return False


def are_alike(ours: list[Array], theirs: list[Array]) -> bool:
    return len(ours) == len(theirs) and all(
        a.shape == b.shape and np.allclose(a, b, 0, _TOLERANCE * np.abs(b).max(initial=0))
        for a, b in zip(ours, theirs, strict=True)
    )


def as_form_of(current: Graph, saved: Graph) -> Graph:
    """The saved graph, with what the model was given since it was built."""
    return dataclasses.replace(saved, frozen=current.frozen, held=current.held, carried=current.carried)


def _read_variables(graph: Graph) -> set[Any]:
    """Those of a native model, with its buffers."""
    return {x for node in graph.nodes for x in node.inputs if x in graph.state and graph.state[x].native}


def _may_be_new(op: Op) -> bool:
    """Whether the op stands for others of an earlier release, or only moves values."""
    is_of_blocks = op.attends or op.scales_rows or op.narrows or op.counts_places or op.is_masked
    return bool(op.patterns or op.decomposed_as or op.was_unrolled or is_of_blocks) or (
        op.scale is Scale.KEEP and not op.clamp
    )


def _probe(rng: np.random.Generator, shape: tuple[int, ...], dtype: str) -> Array:
    """Floats of several sizes, so that a clip shows, or else zeros and ones."""
    spread = np.exp(3 * rng.random(shape)) if is_float(dtype) else 1
    return np.asarray((2 * rng.random(shape) - 0.5) * spread).astype(dtype)


def _setting(graph: Graph, path: str) -> tuple[Any, ...]:
    return graph.quantizers[path].spec, graph.quantizers[path].delay


def _outline(graph: Graph) -> tuple[Any, ...]:
    sizes = {name: np.prod(info.shape) for name, info in graph.state.items() if not info.buffer}
    ends = [(len(node.shape), node.rounding == "stored") for node in graph.inputs], len(graph.outputs)
    return sizes, ends, bool(graph.quantizers), graph.target, graph.freeze_bn_delay


def _comparable_values(current: Model, saved: Model) -> tuple[dict[str, Array], dict[str, Array]]:
    """Both get the saved variables, and keep their own constants. A weight that other ops read may be laid out in
    another order, so it is filled with one number.
    """
    ours, theirs = dict(current.values), dict(saved.values)
    new_users, old_users = current.graph.users(), saved.graph.users()
    for name in current.graph.state.keys() & saved.graph.state.keys():
        new, old = (
            {(node.op, node.name) for node in users[name] if node is not None} for users in (new_users, old_users)
        )
        is_statistic = any(node and node.operation.state == "statistics" for node in new_users[name])
        if current.graph.state[name].buffer and not is_statistic:
            continue
        if not old:  # its value may be built in
            layout = current.graph.state[name].native
            ours[name] = ours[name] if layout is None else layout.to_graph(theirs[name], ours[name].shape)
        elif ours[name].shape == theirs[name].shape and (new == old or np.squeeze(ours[name]).ndim < 2):
            ours[name] = theirs[name]
        else:
            level = np.abs(theirs[name]).mean() / 4
            ours[name], theirs[name] = (np.full(x[name].shape, level, np.float32) for x in (ours, theirs))
    return ours, theirs


def in_float(graph: Graph, values: dict[str, Array], inputs: list[Array]) -> list[Array]:
    """The outputs in NumPy, without any quantizer."""
    known: dict[Any, Any] = values | {node.name: x for node, x in zip(graph.inputs, inputs, strict=True)}
    last_reads = {x: node.name for node in graph.nodes for x in node.inputs if x not in graph.outputs}
    for node in (node for node in graph.nodes if not node.is_input):
        operands = [known[operand] if isinstance(operand, str) else operand for operand in node.inputs]
        with np.errstate(all="ignore"):
            known[node.name] = operands[0] if node.quantizer else node.operation.run(*operands, **node.attrs)
        for operand in {x for x in node.inputs if isinstance(x, str) and last_reads.get(x) == node.name}:
            del known[operand]
    return [np.nan_to_num(np.asarray(known[name], np.float64)) for name in graph.outputs]
