"""Exact reruns under `torch.utils.checkpoint`, reentrant or not."""

import traceback
from typing import Any

import torch

from ..recomputation import Recomputation, kept_on, load_buffers, save_buffers

_saved_tensor_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: "unknown")


def _is_on_the_stack() -> bool:
    return any(frame.f_globals.get("__name__") == _RECOMPUTATION.module for frame, _ in traceback.walk_stack(None))


# As torch.compiler.assume_constant_result marks it, but without the seconds that importing the compiler takes.
vars(_is_on_the_stack)["_dynamo_marked_constant"] = True


def may_be_active() -> bool:
    """A quick test that spares a plain call the look at the stack."""
    if torch.compiler.is_compiling():
        return _is_on_the_stack()
    # A reentrant checkpoint runs inside an autograd function's forward, and then inside the backward pass.
    is_in_autograd = not torch._C._is_fwd_grad_enabled() or torch._C._current_graph_task_id() != -1
    return is_in_autograd or _saved_tensor_hooks(False) is not None


def _without_reentrance(own: Any) -> Any:
    return kept_on(own["gen"].gi_frame.f_locals["new_frame"]) if "gen" in own else None


_RECOMPUTATION = Recomputation(
    "torch.utils.checkpoint",
    first_runs={"CheckpointFunction.forward": lambda own: kept_on(own["ctx"]), "checkpoint": _without_reentrance},
    reruns={
        "CheckpointFunction.backward": lambda own: kept_on(own["ctx"]),
        "_checkpoint_hook.__init__.<locals>.unpack_hook": lambda own: kept_on(own["frame"]),
    },
    save=lambda module: save_buffers(module, lambda buffer: buffer.detach().clone()),
    load=load_buffers,
)


def is_active() -> bool:
    return may_be_active() and _RECOMPUTATION.logs_calls()


@torch._disable_dynamo
def _run_uncompiled(*args: Any) -> Any:
    return _RECOMPUTATION.run(*args)


def run(*args: Any) -> Any:
    """A module that is compiled inside a checkpoint runs uncompiled, since a compiled graph would keep no log."""
    return (_run_uncompiled if torch.compiler.is_compiling() else _RECOMPUTATION.run)(*args)
