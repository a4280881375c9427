"""Marks that tell which layout an array in a state dict has, where its name and shape cannot.

A mark belongs to one object, so it survives filtering and renaming a dict. A transposed view has none, and so an
array that the user has converted counts as one of unknown layout.
"""

import enum
import weakref
from typing import Any

_ATTRIBUTE = "_multiquant_layout"


class Mark(enum.Enum):
    REARRANGED = "rearranged"  # a native model's variable, to which tracing gave another layout
    OUTPUTS_LAST = "outputs last"  # the weight of any other dense or convolution layer of ours
    QUANTIZER = "quantizer"  # a quantizer's variable, which then says nothing about the entries beside it
    NATIVE = "native"  # the weight of a framework's layer that does not keep its outputs last
    CUSTOM = "custom"  # any other variable of a native module, whose layout only tracing can tell


_CLASHES = ({Mark.REARRANGED, Mark.NATIVE}, {Mark.REARRANGED, Mark.CUSTOM}, {Mark.OUTPUTS_LAST, Mark.NATIVE})
_marked: dict[Mark, weakref.WeakValueDictionary[int, Any]] = {mark: weakref.WeakValueDictionary() for mark in Mark}


def clash(first: Mark | None, second: Mark | None) -> bool:
    return {first, second} in _CLASHES


def put(value: Any, mark: Mark) -> None:
    """Mark an array or a tensor for this process, without changing it."""
    _marked[mark][id(value)] = value


def put_lasting(tensor: Any, mark: Mark) -> None:
    """Mark a tensor in an attribute, which `torch.save` keeps. It is a string, so any process can load it."""
    setattr(tensor, _ATTRIBUTE, mark.value)


def mark_of(value: Any) -> Mark | None:
    lasting = getattr(value, _ATTRIBUTE, None)
    return next((mark for mark in Mark if mark.value == lasting or id(value) in _marked[mark]), None)
