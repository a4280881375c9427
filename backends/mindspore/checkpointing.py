"""Exact reruns under `Cell.recompute` and `mindspore.recompute`, reentrant or not."""

from multiquant.backend_api import static

from ..recomputation import Recomputation, kept_on, load_buffers, save_buffers

_RECOMPUTATION = Recomputation(
    "mindspore.common.recompute",
    first_runs={
        # The cell keeps a stack of its calls' arguments, which its backward pass pops.
        "_RecomputeCell.construct": lambda own: kept_on(own["self"], len(own["self"].args) - 1),
        "recompute_without_reentrant": lambda own: kept_on(own["handle"]) if "handle" in own else None,
    },
    reruns={
        "_RecomputeCell.bprop": lambda own: kept_on(own["self"], len(own["self"].args)),
        "_RecomputeHandle.recompute": lambda own: kept_on(own["self"]),
    },
    save=lambda module: save_buffers(module, lambda buffer: buffer.value().copy()),
    load=load_buffers,
)
run = static(_RECOMPUTATION.run)  # the compiler never calls it, but must not parse it either
is_active = _RECOMPUTATION.logs_calls
