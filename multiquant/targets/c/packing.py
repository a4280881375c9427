"""Weights at their real width, in the layout that kernels/bytes.c and kernels/weights.c read."""

import numpy as np

from ...backend_api import Array
from ..storage import LANES, OVERREAD
from .plan import Fields, Table, constants


def streams(numbers: Array, bits: int) -> Table:
    """The lowest `bits` bits of each number. Number i goes to stream i % 4, which has byte i % 4 of each word."""
    lanes = np.pad(numbers.ravel(), (0, -numbers.size % LANES)).reshape(-1, LANES).T
    if bits != 8:
        digits = np.stack([(lanes >> place & 1).astype(np.uint8) for place in range(bits)], -1)
        lanes = np.packbits(digits.reshape(LANES, -1), -1, "little")
    return Table(np.pad(lanes.T.ravel().astype(np.int8), (0, OVERREAD)), 0)


def packed_weights(codes: Array, zero_points: Array) -> Fields:
    lowest = int(codes.min())
    above = codes.astype(np.int32) - lowest
    spacing = 1 if (above & 1).any() else 2  # binary and DoReFa codes are all odd
    bits = max(1, (int(above.max()) // spacing).bit_length())
    fields = {"packed": streams(above // spacing, bits), "bits": bits, "lowest": lowest, "spacing": spacing}
    return fields | {"zero_points": constants(zero_points, 2 * zero_points.size if zero_points.any() else 1)}
