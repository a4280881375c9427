"""Telling whether a tensor has been written, without reading it.

A version counter misses writes through `.data`. But torch's copy-on-write flag lasts until anything asks for writable
memory, and it costs nothing while the memory has only one owner.
"""

import weakref
from typing import Any

import torch

from multiquant.backend_api import Tensor

_epochs: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
_OWNERS = 2  # the tensor, and the storage's Python object


def stamp(x: Tensor) -> Any:
    """A value that equals no later one once `x` has been written, or None if the flag cannot tell."""
    storage = x.untyped_storage()
    epoch = _epochs.get(storage) if torch._C._is_cow_tensor(x) else None
    if epoch is None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return None  # sharding frees memory by resizing it, which torch cannot do once the flag is set
        # Another owner may be a view for NumPy or DLPack, which could write the memory unnoticed.
        if torch._C._storage_Use_Count(storage._cdata) > _OWNERS:
            return None
        try:
            x.detach()._lazy_clone()
        except RuntimeError:  # the memory is NumPy's, a file's, or shared with other processes
            return None
        epoch = _epochs[storage] = object()
    return epoch, x.storage_offset(), x.shape, x.stride(), x.dtype
