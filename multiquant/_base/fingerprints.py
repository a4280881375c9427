"""Telling whether arrays have changed, without keeping a copy of them."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A block of 32-bit words is first reduced to its dot product with random keys, modulo 2^64. That is several times
# faster than SHA-256, and any change to the block keeps it with a chance of at most 2^-33 (multilinear hashing).
_KEYS = np.random.default_rng(0).integers(2**64, size=4096, dtype=np.uint64)
_BLOCK_BYTES = 4 * len(_KEYS)


def fingerprint(arrays: Iterable[NDArray[Any]]) -> bytes:
    """A digest of the arrays' shapes, dtypes and bits, whatever their order in memory."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype.str}{array.shape}".encode())
        content = array.ravel().view(np.uint8)
        if whole := len(content) - len(content) % _BLOCK_BYTES:
            blocks = content[:whole].view(np.uint32).reshape(-1, len(_KEYS))
            digest.update(np.einsum("ij,j->i", blocks, _KEYS).data)
        digest.update(content[whole:].data)
    return digest.digest()
