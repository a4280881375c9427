"""NHWC views of the NCHW tensors that MindSpore's convolutions produce.

A transpose is a view, and a kernel copies a view before using it. That is quick if the view is contiguous, and
otherwise costs as much as 20 ReLUs. So an NHWC view is first transposed back or, better, replaced by its NCHW
source. The latter is safe only while no user's code can edit the view, hook it, or differentiate with respect to
it.
"""

import threading
from typing import Any

from multiquant._base import trees
from multiquant.backend_api import Tensor

from .framework import ms, ops


class _Scope(threading.local):
    # While this is set, views remember their sources. Whatever leaves the scope goes through `without_sources`.
    tracks_sources = False


scope = _Scope()


def without_sources(outputs: Any) -> Any:
    for leaf in trees.leaves(outputs):
        if isinstance(leaf, ms.Tensor):
            vars(leaf).pop("_nchw_source", None)
    return outputs


def as_stored(x: Tensor) -> tuple[Tensor, bool]:
    if scope.tracks_sources and "_nchw_source" in vars(x):
        return vars(x)["_nchw_source"], True
    if x.ndim != 4 or x.is_contiguous():
        return x, False
    moved = ops.transpose(x, (0, 3, 1, 2))
    return (moved, True) if moved.is_contiguous() else (x, False)


def channels_last(x: Tensor) -> Tensor:
    moved = ops.transpose(x, (0, 2, 3, 1))
    if scope.tracks_sources:
        vars(moved)["_nchw_source"] = x
    return moved
