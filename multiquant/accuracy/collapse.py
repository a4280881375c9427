"""Finding the parts of a tensor that are too small for the range that they share with the rest."""

import dataclasses
import math
from collections import defaultdict

import numpy as np

from ..backend_api import Array, to_numpy
from ..ir.graph import Node
from ..ops.record import Scale
from ..simulate.cursor import Cursor
from .branches import Branches
from .noise import FAR_OFF, Noise, channel_sums

# A branch has collapsed if rounding alone leaves it this SQNR, and the rest is this much larger. 20 dB is about five
# codes. A branch that the model goes on to compute with may matter little, so it has to be worse.
_FINAL_DB, _INNER_DB, _LARGER = 20.0, 10.0, 16
# Some of an output's channels are small by chance, so a share of them has to be lost, on enough values.
_CHANNEL_DB, _SHARE_OF_CHANNELS, _FEWEST_VALUES = 6.0, 1 / 8, 8
# Fewer count if a gap parts them from the rest, as with one score beside many coordinates. Smaller ones are dead.
_LEAST_ALIVE = 2**-14
# Beyond this ratio, 16 bits do not help.
_TOO_FAR_APART = 2**12


@dataclasses.dataclass(frozen=True)
class Collapse:
    """What a node's output quantizer does to a part of its tensor.

    Attributes:
        cause: A sentence for messages.
        spec: A spec for the activations that would keep the part.
    """

    node: str
    decibels: float
    cause: str
    spec: str


class Collapses:
    """Watches the rounding of concatenations, softmaxes and outputs. It needs no float model, so QAT may precede."""

    def __init__(self, branches: Branches) -> None:
        self._branches = branches
        self._whole = defaultdict[str, Noise](Noise)
        self._parts = defaultdict[tuple[str, str], Noise](Noise)
        self._channels: dict[str, Array] = {}  # the `channel_sums` of each node
        self._flat: set[str] = set()

    def add(self, node: Node, cursor: Cursor) -> None:
        """Take what `Branches.walk` yields."""
        if node.rounding not in ("own", "eval"):
            return
        masks, is_final = self._branches.masks(node.result), node.name in self._branches.final
        is_softmax = node.operation.scale is Scale.PROBABILITY
        if not (masks or is_softmax or (is_final and _sets_sizes(node))):
            return
        x, y = to_numpy(cursor.unrounded), to_numpy(cursor.result)
        self._whole[node.name].add(x, y)
        for branch, mask in masks.items():
            self._parts[node.name, branch].add(x[mask], y[mask])
        if is_softmax:
            self._flat.add(node.name)
        elif not masks and x.ndim > 1 and x.size:
            sums = channel_sums(*(np.where(np.isfinite(x), item, 0) for item in (x, y)))
            earlier = self._channels.get(node.name, sums * 0)
            self._channels[node.name] = sums + earlier if earlier.shape == sums.shape else earlier

    def found(self, inner_softmaxes: bool = False) -> list[Collapse]:
        """The collapses, worst first. A softmax inside the model may matter little, so the caller decides on those."""
        found = [self._of_branch(*key) or self._of_offset_branch(*key) for key in self._parts]
        found += [*(self._of_channels(node) or self._of_offsets(node) for node in self._channels)]
        found += [*map(self._of_softmax, sorted(self._flat if inner_softmaxes else self._flat & self._branches.final))]
        return sorted(filter(None, found), key=lambda collapse: collapse.decibels)

    def _of_branch(self, node: str, branch: str) -> Collapse | None:
        noise, peak = self._parts[node, branch], self._whole[node].peak
        decibels, limit = noise.decibels, _FINAL_DB if node in self._branches.final else _INNER_DB
        if decibels is None or decibels >= limit or not 0 < noise.peak * _LARGER < peak:
            return None
        cause = (
            f"At {node!r}, the branch {branch!r} collapses to a few codes: its values reach {noise.peak:.3g}, "
            f"but it is concatenated with values up to {peak:.3g}, and all share one range."
        )
        return Collapse(node, decibels, cause, _spec_for(peak / noise.peak))

    def _of_offset_branch(self, node: str, branch: str) -> Collapse | None:
        """A branch of an output that is large only by its offset."""
        noise, peak = self._parts[node, branch], self._whole[node].peak
        if node not in self._branches.final or not 0 < noise.spread * _LARGER**2 < peak or noise.of_spread < 1 / 2:
            return None
        cause = (
            f"At {node!r}, the branch {branch!r} collapses to a few codes: it varies by about {noise.spread:.3g}, "
            f"but it is concatenated with values up to {peak:.3g}, and all share one range."
        )
        return Collapse(node, -20 * math.log10(noise.of_spread), cause, _spec_for(peak / noise.spread))

    def _of_channels(self, node: str) -> Collapse | None:
        count, _, signal, error = self._channels[node]
        sizes, limit = np.sqrt(signal / count), 10 ** (-_CHANNEL_DB / 10)
        lost = np.flatnonzero((error > limit * signal) & (signal > 0) & (sizes * 4 * _LARGER < sizes.max()))
        if count[0] < _FEWEST_VALUES or not (len(lost) >= _SHARE_OF_CHANNELS * len(sizes) or _stand_apart(sizes, lost)):
            return None
        size, peak = float(np.median(sizes[lost])), self._whole[node].peak
        cause = (
            f"At {node!r}, {len(lost)} of the {len(sizes)} channels of an output collapse to a few codes: their values "
            f"are near {size:.3g}, but other channels reach {peak:.3g}, and all share one range."
        )
        decibels = float(10 * np.log10(signal[lost].sum() / error[lost].sum()))
        return Collapse(node, decibels, cause, _spec_for(peak / size))

    def _of_offsets(self, node: str) -> Collapse | None:
        count, total, signal, error = self._channels[node]
        means, variation = total / count, signal - total**2 / count
        lost = (error > 10 ** (-_INNER_DB / 10) * variation) & (variation > 1e-10 * signal)
        if count[0] < 2 * _FEWEST_VALUES or 2 * lost.sum() < len(lost):
            return None
        spread, apart = float(np.median(np.sqrt(variation[lost] / count[0]))), float(np.ptp(means))
        if apart < 4 * _LARGER * spread:
            return None
        cause = (
            f"At {node!r}, {lost.sum()} of the {len(lost)} channels of an output collapse to a few codes: each varies "
            f"by about {spread:.3g}, but they lie up to {apart:.3g} apart, and all share one range."
        )
        decibels = float(10 * np.log10(variation[lost].sum() / error[lost].sum()))
        return Collapse(node, decibels, cause, _spec_for(apart / spread))

    def _of_softmax(self, node: str) -> Collapse | None:
        noise = self._whole[node]
        # Nearly equal probabilities are mostly offset, which the SQNR counts as signal.
        is_level = noise.peak < 1 / _LARGER and noise.of_spread >= FAR_OFF
        if noise.decibels is None or (noise.decibels >= _INNER_DB and not is_level):
            return None
        cause = f"The probabilities of {node!r} collapse to a few codes, because none is above {noise.peak:.3g}."
        return Collapse(node, noise.decibels, cause, "uint16/minmax")


def _stand_apart(sizes: Array, lost: Array) -> bool:
    largest, others = sizes[lost].max(initial=0), np.delete(sizes, lost)
    return bool(_LEAST_ALIVE * sizes.max() < largest < others[others > 0].min(initial=math.inf) / _LARGER)


def _sets_sizes(node: Node) -> bool:
    """Whether a node gives each channel a size of its own. After a ReLU or a sigmoid, values near 0 mean "no"."""
    return (node.operation.has_parameters or len(node.inputs) > 1) and not node.fused


def _spec_for(ratio: float) -> str:
    return "float" if ratio > _TOO_FAR_APART else "uint16/minmax"
