"""The error of quantized outputs, accumulated batch by batch."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from ..backend_api import Array, is_float
from ..ir.graph import numbered

# For one output: a mask of the values that came from each branch of a concatenation, by the branch's name.
Masks = Mapping[str, Array]
# An output is far off if its RMS error is this share of its standard deviation. docs/benchmarks.md has the errors of
# sound and of broken models.
FAR_OFF = 1 / 3
_FEWEST_FOR_SPREAD = 16
# A channel is lost if its error has this share of its variance. One in many may be so by chance.
_LOST_VARIANCE, _SHARE_OF_LOST, _LOST = 0.5, 1 / 4, "lost channels"
# A channel that varies by less than these shares of the widest one, or of the output's span, is as good as constant.
_OF_WIDEST, _OF_SPAN = 1 / 8, 1 / 128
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


def channel_sums(expected: Array, actual: Array) -> Array:
    """Four rows with a column for each channel: the count, the sum, the signal and the error."""
    x, y = (item.reshape(-1, item.shape[-1]).astype(np.float64) for item in (expected, actual))
    return np.stack([np.full(x.shape[1], len(x)), x.sum(0), (x**2).sum(0), ((y - x) ** 2).sum(0)])


class ChannelNoise:
    """The error of each channel of one tensor. Offsets between the channels hide it from the error of the whole."""

    def __init__(self) -> None:
        self._sums: Array | None = None
        self._least, self._most = math.inf, -math.inf

    def add(self, expected: Array, actual: Array) -> None:
        if expected.ndim < 2 or not expected.size or not (np.isfinite(expected).all() and np.isfinite(actual).all()):
            return
        sums = channel_sums(expected, actual)
        if self._sums is None or self._sums.shape == sums.shape:
            self._sums = sums if self._sums is None else self._sums + sums
            self._least, self._most = min(self._least, float(expected.min())), max(self._most, float(expected.max()))

    def of_lost(self) -> Noise | None:
        """The error of the channels that no longer follow the float ones, without their offsets, if there are many."""
        if self._sums is None or self._sums[0, 0] < _FEWEST_FOR_SPREAD:
            return None
        count, total, signal, error = self._sums
        variation = np.maximum(signal - total**2 / count, 0)
        spread = np.sqrt(variation / count)
        varies = spread > max(_OF_WIDEST * spread.max(), _OF_SPAN * (self._most - self._least))
        is_lost = varies & (variation > 1e-10 * signal) & (error > _LOST_VARIANCE * variation)
        if not is_lost.any() or is_lost.sum() < _SHARE_OF_LOST * varies.sum():
            return None
        lost = Noise()
        lost._signal, lost._error, lost._seen = float(variation[is_lost].sum()), float(error[is_lost].sum()), True
        return lost


class OutputNoise:
    """The error of each float output, and of each branch that was concatenated into one, each on its own scale.

    Args:
        by_channel: Whether an output's lost channels count as a further part of it.
    """

    def __init__(self, by_channel: bool = False) -> None:
        self._by_channel, self._channels = by_channel, defaultdict[str, ChannelNoise](ChannelNoise)
        self._sums = defaultdict[tuple[str, str], Noise](Noise)

    def add(self, expected: Sequence[Array], actual: Sequence[Array], masks: Sequence[Masks] | None = None) -> None:
        for index, (wanted, found) in enumerate(zip(expected, actual, strict=True)):
            if is_float(wanted.dtype.name):
                name = numbered("output", index)
                self._sums[name, ""].add(_without_masked(wanted), found)
                if self._by_channel:
                    self._channels[name].add(wanted, found)
                for branch, mask in masks[index].items() if masks else ():
                    self._sums[name, branch].add(wanted[mask], found[mask])

    @property
    def _parts(self) -> dict[tuple[str, str], Noise]:
        lost = {(name, _LOST): channels.of_lost() for name, channels in self._channels.items()}
        return {**self._sums, **{key: noise for key, noise in lost.items() if noise}}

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


def noise_of(expected: Sequence[Array], actual: Sequence[Array], masks: Sequence[Masks] | None = None) -> OutputNoise:
    noise = OutputNoise(by_channel=True)
    noise.add(expected, actual, masks)
    return noise


def percent(share: float) -> str:
    return "over 1,000%" if share > 10 else "under 1%" if share < 0.01 else f"{share:.0%}"
