"""Gives a torch model watched sizes, while the sizes at which its graph is right are searched."""

import contextlib
import math
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from multiquant.backend_api import Function, Tensor
from multiquant.frontends.native.session import patched


@contextlib.contextmanager
def watching_sizes(watch: Any, symbol_of: Function) -> Iterator[None]:
    def sizes(tensor: Tensor) -> Any:
        # The reader is the caller of the method, which is behind two wrappers.
        return torch.Size(watch.sizes_of(symbol_of(tensor), torch._C.TensorBase.size(tensor), sys._getframe(3)))

    def size(tensor: Tensor, dim: int | None = None) -> Any:
        return sizes(tensor) if dim is None else sizes(tensor)[dim]

    with contextlib.ExitStack() as stack:
        stack.enter_context(watch.reading(torch.Tensor, symbol_of, torch.Size))
        stack.enter_context(patched(torch.Tensor, "size", lambda _: size))
        stack.enter_context(patched(torch.Tensor, "numel", lambda _: lambda tensor: math.prod(sizes(tensor))))
        yield stack.enter_context(_Indexing(watch, symbol_of))


class _Indexing(TorchFunctionMode):
    """torch leaves out a slice such as `x[:, :512]` while the axis is no longer than that, without a sign."""

    def __init__(self, watch: Any, symbol_of: Function) -> None:
        super().__init__()
        self._watch, self._symbol_of = watch, symbol_of

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__getitem__ and (symbol := self._symbol_of(args[0])) is not None:
            items = [item for item in (args[1] if isinstance(args[1], tuple) else args[1:]) if item is not None]
            sizes, axis = self._watch.sizes_of(symbol, symbol.shape, sys._getframe()), 0
            for item in items:
                if isinstance(item, slice) and not item.start and type(item.stop) is int and axis < len(sizes):
                    self._watch.note_bound(sizes[axis], item.stop)
                axis += len(sizes) - len(items) + 1 if item is ... else 1
        return func(*args, **(kwargs or {}))
