"""The samples that `refine` keeps in memory, and their split into those it fits and those it holds out."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..inference.batches import Batch, Inputs, input_arrays, select, size_of

# The activations of all kept samples are in memory at once. A token counts for the features that it will become.
_MOST_VALUES, _MOST_SAMPLES, _VALUES_PER_TOKEN = 2**25, 2048, 512
_MOST_BATCHES, _ONE_IN = 128, 8


@dataclasses.dataclass(frozen=True)
class Split:
    """Batches of inputs. With a single sample, it is in both."""

    fitted: list[Inputs]
    held_out: list[Inputs]

    @property
    def batches(self) -> list[Inputs]:
        return self.fitted + self.held_out

    def shares(self) -> list[float]:
        """For each of `batches`, its samples as a share of the fitted ones."""
        sizes = [size_of((inputs, None)) for inputs in self.batches]
        return [size / sum(sizes[: len(self.fitted)]) for size in sizes]


class KeptSamples:
    """Keeps samples up to a limit, evenly spread over all that it is given."""

    def __init__(self) -> None:
        self._kept: list[Batch] = []
        self._seen, self._stride, self._values, self._batch_size = 0, 1, 0, 1

    def add(self, batch: Batch) -> None:
        size = size_of(batch)
        self._batch_size = max(self._batch_size, size)
        for row in range(size) if _is_by_sample(batch[0]) else [None]:
            if self._seen % self._stride == 0:
                self._kept.append(batch if row is None else select(batch, [row]))
                self._values += _values(self._kept[-1])
            self._seen += 1
            most = min(_MOST_SAMPLES, _MOST_BATCHES * self._batch_size)
            if len(self._kept) > most or (self._values > _MOST_VALUES and len(self._kept) > 2):
                self._kept, self._stride = self._kept[::2], 2 * self._stride
                self._values = sum(map(_values, self._kept))

    def in_order(self) -> list[Inputs]:
        """Batches of all that is kept."""
        return self._batches(self._kept)

    def split(self) -> Split:
        count = len(self._kept)
        held = set((np.arange(max(count // _ONE_IN, 1)) * 2 + 1) * count // (2 * max(count // _ONE_IN, 1)))
        held_out = self._batches([batch for index, batch in enumerate(self._kept) if index in held])
        fitted = self._batches([batch for index, batch in enumerate(self._kept) if index not in held])
        return Split(fitted or held_out, held_out)

    def _batches(self, samples: Sequence[Batch]) -> list[Inputs]:
        alike = defaultdict[Any, list[Inputs]](list)
        for inputs, _ in samples:
            alike[_form(inputs) if _is_by_sample(inputs) else id(inputs)].append(inputs)
        size = self._batch_size
        batches = [_stacked(group[at : at + size]) for group in alike.values() for at in range(0, len(group), size)]
        return batches[:: -(-len(batches) // _MOST_BATCHES) or 1]  # samples of many sizes make many batches


def _is_by_sample(inputs: Inputs) -> bool:
    return len({len(x) for x in input_arrays(inputs)}) == 1


def _values(batch: Batch) -> int:
    return max(x.size * (_VALUES_PER_TOKEN if x.dtype.kind == "i" else 1) for x in input_arrays(batch[0]))


def _form(inputs: Inputs) -> Any:
    items = inputs.items() if isinstance(inputs, dict) else enumerate(inputs)
    return tuple((key, (x.shape, x.dtype) if isinstance(x, np.ndarray) else id(x)) for key, x in items)


def _stacked(samples: Sequence[Inputs]) -> Inputs:
    def stack(key: Any) -> Any:
        first = samples[0][key]
        return np.concatenate([inputs[key] for inputs in samples]) if isinstance(first, np.ndarray) else first

    first = samples[0]
    return {key: stack(key) for key in first} if isinstance(first, dict) else tuple(map(stack, range(len(first))))
