"""Shows a traced torch model what it sees in training, to find what it does to its gradients."""

import contextlib
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from multiquant.frontends.native.session import ACTIVATION_HOOK, Session


@contextlib.contextmanager
def watching_gradients(session: Session) -> Iterator[None]:
    # Leaving a caller's inference mode turns autograd on again, and tracing has to stay below it.
    with torch.inference_mode(False), torch.enable_grad(), torch._C._AutoDispatchBelowAutograd(), _Hooks(session):
        yield


def are_switched_off() -> bool:
    """An autograd function, such as a reentrant checkpoint, runs with both kinds of gradient off, yet has one."""
    return torch.is_inference_mode_enabled() or (not torch.is_grad_enabled() and torch._C._is_fwd_grad_enabled())


def are_custom() -> bool:
    """Whether a user's autograd function is running. Those of torch, such as a checkpoint, keep the usual gradient."""
    if torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled():
        return False
    apply = torch.autograd.Function.apply.__code__
    kinds = [frame.f_locals["cls"] for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code is apply]
    return any(kind.__module__.partition(".")[0] not in ("torch", "multiquant") for kind in kinds)


class _Hooks(TorchFunctionMode):
    """No traced activation requires a gradient, so a model would skip its hooks or fail at them."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.register_hook:
            self._session.dropped[ACTIVATION_HOOK] = None
            return func(torch.empty(0, requires_grad=True), *args[1:], **(kwargs or {}))
        if func is torch.Tensor.retain_grad:
            return None
        if getattr(func, "__self__", None) is torch.Tensor.requires_grad and func.__name__ == "__get__":
            is_activation = not isinstance(args[0], torch.nn.Parameter) and args[0].is_floating_point()
            return func(*args) or (is_activation and self._session.is_live(args[0]))
        return func(*args, **(kwargs or {}))
