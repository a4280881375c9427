"""Follows torch's views, so that a write through one of them reaches the tensors that share its memory."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from multiquant import ops
from multiquant._base import trees
from multiquant.backend_api import Function, Tensor
from multiquant.frontends.native import shapes
from multiquant.frontends.native.assignment import with_part
from multiquant.frontends.native.elementwise import identity
from multiquant.frontends.native.session import Session


def _slice(x: Tensor, part: Tensor, axis: int = 0, start: Any = None, stop: Any = None, step: int = 1) -> Tensor:
    return with_part(x, axis, slice(start, stop, step), part)


# Each takes a tensor, the new values of a view of it and that view's arguments, and gives the tensor's new values.
# `reshape` and its kin are left out, since they may give a copy.
_INVERSES: dict[str, Function] = {
    "slice": _slice,
    "select": lambda x, part, axis, position: with_part(x, axis, position, part),
    "transpose": lambda x, part, *axes: shapes.swap_axes(part, *axes),
    "permute": lambda x, part, axes: ops.transpose(part, np.argsort(np.mod(axes, len(axes))).tolist()),
    **dict.fromkeys(("view", "squeeze", "unsqueeze", "alias"), lambda x, part, *sizes: ops.reshape(part, x.shape)),
}


@dataclasses.dataclass
class _View:
    """`remake` gives the view of `base` again. `writes` is how often their memory had been written when it was made."""

    base: Tensor
    name: str
    arguments: Sequence[Any]
    remake: Function
    writes: int


class Views:
    def __init__(self, session: Session, marks: Any) -> None:
        self._session, self._marks = session, marks
        self._views, self._writes, self._strided = (torch.utils.weak.WeakTensorKeyDictionary() for _ in range(3))

    def bases(self, tensor: Tensor) -> Iterator[Tensor]:
        """The tensor, the one that it is a view of, and so on."""
        yield tensor
        while tensor in self._views:
            yield (tensor := self._views[tensor].base)

    def _count(self, tensor: Tensor) -> int:
        return self._writes.get(list(self.bases(tensor))[-1], 0)

    def add(self, view: Tensor, name: str, args: Sequence[Any], remake: Function) -> None:
        if all(view is not tensor for tensor in self.bases(args[0])):
            self._views[view] = _View(args[0], name, args[1:], remake, self._count(args[0]))

    def follow_strides(self, views: Any, base: Tensor, make: Function) -> None:
        """Make the same views of a tensor without memory, to learn the strides that they have in the model."""
        like = self._strided[base] if base in self._strided else torch.empty(base.shape, device="meta")
        with contextlib.suppress(RuntimeError):  # then they count as contiguous
            for view, twin in zip(trees.leaves(views), trees.leaves(make(like)), strict=True):
                if not twin.is_contiguous():
                    self._strided[view] = twin

    def is_strided(self, tensor: Tensor) -> bool:
        return tensor in self._strided

    def refresh(self, tensor: Tensor) -> None:
        """Make a view again if its memory has been written since."""
        view = self._views.get(tensor) if self._writes else None
        if view is None or view.writes == self._count(tensor):
            return
        view.writes = self._count(tensor)
        if view.name in _INVERSES:
            self._marks[tensor] = self._session.lift(view.remake())
        else:
            self._session.outdate(tensor, view.base)

    def wrote(self, tensor: Tensor) -> None:
        """Pass on a write to the tensors that this one is a view of."""
        session, chain = self._session, list(self.bases(tensor))
        if not session.is_live(tensor):
            return
        for part, base in itertools.pairwise(chain):
            view = self._views[part]
            if view.name in _INVERSES:
                inputs = (base, part, *view.arguments)
                unchanged = functools.partial(identity, base)
                session.operation(f"a write through {view.name}", _INVERSES[view.name], inputs, {}, unchanged, False)
            else:
                session.outdate(base, part)
        self._writes[chain[-1]] = count = self._count(tensor) + 1
        for part in chain[:-1]:
            self._views[part].writes = count
