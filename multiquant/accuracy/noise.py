"""The error of quantized outputs, accumulated batch by batch."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from ..backend_api import Array, is_float
from ..ir.graph import numbered

# For one output: a mask of the values that came from each branch of a concatenation, by the branch's name.
Masks = Mapping[str, Array]
_FEWEST_FOR_SPREAD = 16
# A channel is lost if its error has this share of its variance. Some are by chance, so it takes a share of them, which
# is smaller for those that have become constant. They are judged together, under a name in place of a branch's.
_LOST_VARIANCE, _SHARE_OF_LOST, _SHARE_OF_FLAT, _LOST = 0.5, 1 / 2, 1 / 8, "lost channels"
# Values count as masked if they are at least this negative, and this many times as large as all the others.
_MASKING, _MASK_GAP = 1000.0, 32


class Noise:
    """The error of one tensor. Places where the expected value is not finite are left out."""

    def __init__(self) -> None:
        self.count, self.peak = 0, 0.0
        self._total = self._signal = self._error = 0.0
        self._seen = False

    def add(self, expected: Array, actual: Array) -> None:
        finite = np.isfinite(expected)
        expected, actual = expected[finite].astype(np.float64), actual[finite].astype(np.float64)
        self.count, self.peak = self.count + expected.size, max(self.peak, float(np.abs(expected).max(initial=0)))
        self._total += float(expected.sum())
        self._signal += float(expected @ expected)
        self._error += float(np.nan_to_num((actual - expected) @ (actual - expected), nan=math.inf, posinf=math.inf))
        self._seen = True

    @property
    def decibels(self) -> float | None:
        """The signal-to-quantization-noise ratio (SQNR) in dB. It is infinite without error, and None without data."""
        if not self._seen or self._error == 0:
            return math.inf if self._seen else None
        ratio = self._signal / self._error
        return 10 * math.log10(ratio) if ratio else -math.inf

    @property
    def of_size(self) -> float:
        """The RMS error, as a share of the values' RMS."""
        return self._share_of(self._signal)

    @property
    def of_spread(self) -> float:
        """The RMS error, as a share of the values' standard deviation. A common offset hides damage from the SQNR."""
        return self._share_of(self.spread**2 * self.count or self._signal)

    @property
    def spread(self) -> float:
        """The values' standard deviation, or 0 if they are too few or all but equal."""
        variation = self._signal - self._total**2 / max(self.count, 1)
        has_spread = self.count >= _FEWEST_FOR_SPREAD and variation > 1e-10 * self._signal
        return math.sqrt(variation / self.count) if has_spread else 0.0

    def _share_of(self, power: float) -> float:
        return math.sqrt(self._error / power) if power else math.inf if self._error else 0.0


class OutputNoise:
    """The error of each float output, and of each branch that was concatenated into one, each on its own scale."""

    def __init__(self) -> None:
        self._parts = defaultdict[tuple[str, str], Noise](Noise)

    def add(self, expected: Sequence[Array], actual: Sequence[Array], masks: Sequence[Masks] | None = None) -> None:
        for index, (wanted, found) in enumerate(zip(expected, actual, strict=True)):
            if is_float(wanted.dtype.name):
                name = numbered("output", index)
                self._parts[name, ""].add(_without_masked(wanted), found)
                for branch, mask in masks[index].items() if masks else ():
                    centre = wanted.reshape(-1, wanted.shape[-1]).mean(0) if branch == _LOST else 0
                    self._parts[name, branch].add((wanted - centre)[mask], (found - centre)[mask])

    @property
    def by_name(self) -> dict[str, float]:
        """Each SQNR, under a name such as "output" or, for a branch, "output[sigmoid]"."""
        return {
            f"{output}[{branch}]" if branch else output: decibels
            for (output, branch), noise in self._parts.items()
            if (decibels := noise.decibels) is not None
        }

    @property
    def decibels(self) -> float | None:
        """The lowest SQNR."""
        return min(self.by_name.values(), default=None)

    @property
    def relative_error(self) -> float:
        """The largest error as a share: of an output's standard deviation, or of a branch's RMS."""
        return max(self._shares().values(), default=0.0)

    def describe(self) -> str:
        """A phrase for messages, about the part with the largest error."""
        shares = self._shares()
        (output, branch), share = max(shares.items(), key=lambda item: item[1])
        if branch == _LOST and shares[output, ""] > 0.5:
            branch, share = "", shares[output, ""]
        if branch == _LOST:
            return f"the error in some channels of {output!r} is {percent(share)} of their standard deviation"
        place = f"the part of {output!r} that comes from {branch!r}" if branch else repr(output)
        return f"the error in {place} is {percent(share)} of its {'size' if branch else 'standard deviation'}"

    def _shares(self) -> dict[tuple[str, str], float]:
        return {key: noise.of_size if key[1] else noise.of_spread for key, noise in self._parts.items()}


def _without_masked(values: Array) -> Array:
    """Set masked scores, such as -1e9, to -inf. They would count as a signal that hides every error."""
    is_masked = values <= -_MASKING
    if not is_masked.any() or is_masked.all():
        return values
    rest = np.abs(values[~is_masked & np.isfinite(values)]).max(initial=0)
    return np.where(is_masked, -np.inf, values) if 0 < _MASK_GAP * rest < -values[is_masked].max() else values


def lost_channels(expected: Array, actual: Array, are_scores: bool = False) -> Masks:
    """The channels that no longer follow the float ones. Offsets, or larger channels, hide them from the whole's error.

    Args:
        are_scores: Whether they come straight from a layer. After a ReLU or a sigmoid, 0 is a clear "no".
    """
    if expected.ndim < 2 or math.prod(expected.shape[:-1]) < _FEWEST_FOR_SPREAD or expected.dtype.kind != "f":
        return {}
    wanted, found = (y.reshape(-1, y.shape[-1]).astype(np.float64) for y in (expected, actual))
    varies = np.ptp(wanted, 0) > 1e-4 * np.abs(wanted).max(0)
    is_lost = varies & (np.mean((found - wanted) ** 2, 0) > _LOST_VARIANCE * wanted.var(0))
    is_lost &= are_scores | (np.mean(found != 0, 0) > 0.5)
    is_flat = are_scores & is_lost & (np.ptp(found, 0) == 0)
    is_enough = is_lost.any() and (is_lost.mean() >= _SHARE_OF_LOST or is_flat.mean() >= _SHARE_OF_FLAT)
    return {_LOST: np.broadcast_to(is_lost, expected.shape)} if is_enough else {}


def with_lost_channels(masks: Sequence[Masks], expected: Sequence[Array], actual: Sequence[Array]) -> list[Masks]:
    return [{**own, **lost_channels(wanted, found)} for own, wanted, found in zip(masks, expected, actual, strict=True)]


def noise_of(expected: Sequence[Array], actual: Sequence[Array], masks: Sequence[Masks] | None = None) -> OutputNoise:
    noise = OutputNoise()
    noise.add(expected, actual, masks)
    return noise


def percent(share: float) -> str:
    return "over 1,000%" if share > 10 else "under 1%" if share < 0.01 else f"{share:.0%}"
