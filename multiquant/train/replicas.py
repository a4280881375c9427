"""Keeping the workers' copies of a model the same."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import workers
from .._base import InvalidValue
from ..backend_api import Array, Variable, to_numpy
from ..nn import range_sync, state
from ..nn.module import RUNTIME
from ..nn.quantizer import Quantizer
from ..optim import Optimizer
from ..workflow.save_load import snapshot
from . import collectives
from .resuming import marks_of, run_state


def check_alike(model: Any, optimizer: Optimizer, epochs: int) -> None:
    """Refuse differences that copying the first worker's state would not remove."""
    if workers.count() == 1:
        return
    saved = snapshot(model)
    described = {
        "model": [(name, array.shape, array.dtype) for name, array in saved.state.items()],
        "quantization config": (saved.specs, saved.graph and [q.delay for q in saved.graph.quantizers.values()]),
        "kind of optimizer": list(optimizer._state),
        "number of epochs": epochs,
        "MULTIQUANT_POOL_RANGES": range_sync.ENABLED,
    }
    found = collectives.everyones([zlib.crc32(repr(value).encode()) for value in described.values()])
    for index, theirs in enumerate(found):
        for what, mine, first in zip(described, theirs, found[0], strict=True):
            if mine != first:
                raise InvalidValue(f"Worker {index} has another {what} than worker 0. Give all workers the same.")


def follow_first(model: Any, optimizer: Optimizer) -> None:
    """Take the first worker's state, optimizer's state, rate and marks of `freeze`."""
    if workers.count() == 1:
        return
    optimizer.lr, marks = collectives.first([optimizer.lr, marks_of(model)])
    state.set_frozen(model, *map(set, marks))
    variables = [*state.variables(model).values(), *run_state(optimizer).values()]
    sums = collectives.everyones([collectives.checksum(to_numpy(variable)) for variable in variables])
    for variable, column in zip(variables, zip(*sums, strict=True), strict=True):
        if len(set(column)) > 1:
            state.write(variable, collectives.firsts_array(to_numpy(variable)))


def merge(model: Any, counter: Variable, samples: Sequence[int], pooled: bool) -> None:
    """After a forward pass, make one state of what each worker's `samples` have made of its own.

    Ranges that were not `pooled` become the widest, other floats (such as BatchNorm's statistics)
    the mean over all samples, and counters those of the first worker that had a batch.
    """
    groups = _moving(model, pooled) + [{"draws": counter}]
    values = [{name: to_numpy(variable) for name, variable in group.items()} for group in groups]
    sums = collectives.everyones([collectives.checksum(*group.values()) for group in values])
    differing = [index for index, column in enumerate(zip(*sums, strict=True)) if len(set(column)) > 1]
    if not differing:
        return
    found = collectives.everyones_bytes(b"".join(a.tobytes() for index in differing for a in values[index].values()))
    found, weights = [row for row, size in zip(found, samples, strict=True) if size], [s for s in samples if s]
    offset = 0
    for index in differing:
        rows = {}
        for name, own in values[index].items():
            rows[name] = np.stack([np.frombuffer(row, own.dtype, own.size, offset).reshape(own.shape) for row in found])
            offset += own.nbytes
        for name, merged in _merged(rows, weights).items():
            state.write(groups[index][name], np.asarray(merged, rows[name].dtype))


def _moving(model: Any, pooled: bool) -> list[dict[str, Variable]]:
    """What a forward pass may change: the variables of each range together, and other buffers singly."""
    groups: list[dict[str, Variable]] = []
    for module in state.modules(model).values():
        if pooled and isinstance(module, Quantizer):
            continue
        own = dict(RUNTIME.members(module)[0])
        if hasattr(module, "_observer"):
            groups.append({name: own.pop(name) for name in ("min", "max", "step", "zero", "seen") if name in own})
        groups.extend({name: variable} for name, variable in own.items() if RUNTIME.is_buffer(variable))
    return groups


def _merged(rows: Mapping[str, Array], weights: Sequence[int]) -> dict[str, Array]:
    if len(rows) == 1:
        return {
            name: np.average(values.astype(np.float64), 0, weights) if values.dtype.kind == "f" else values[0]
            for name, values in rows.items()
        }
    first, second, *rest = rows.values()
    seen = rest[0] if rest else np.ones(len(first), np.float32)
    aligned = seen.reshape(seen.shape + (1,) * (first.ndim - seen.ndim))
    merged = range_sync.widest("step" in rows, (first, second, aligned))
    return dict(zip(rows, (merged[0], merged[1], seen.max(0)), strict=False))
