"""The samples that `refine` keeps in memory, and their split into those it fits and those it holds out."""

import dataclasses
import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..backend_api import Array
from ..inference.batches import Batch, Inputs, input_arrays, select, size_of

# The activations of all kept samples are in memory at once. A token counts for the features that it will become.
_MOST_VALUES, _MOST_SAMPLES, _VALUES_PER_TOKEN = 2**25, 2048, 512
_MOST_BATCHES, _ONE_IN, _MOST_TOKENS = 128, 8, 1024


@dataclasses.dataclass(frozen=True)
class Split:
    """Batches of inputs. With a single sample, it is in both. `is_all` is false if some samples were not kept."""

    fitted: list[Inputs]
    held_out: list[Inputs]
    is_all: bool = True

    @property
    def batches(self) -> list[Inputs]:
        return self.fitted + self.held_out

    def shares(self) -> list[float]:
        """For each of `batches`, its samples as a share of the fitted ones."""
        sizes = [size_of((inputs, None)) for inputs in self.batches]
        return [size / sum(sizes[: len(self.fitted)]) for size in sizes]


class KeptSamples:
    """Keeps samples up to a limit. It picks at random, since a stride could meet only one class of interleaved data."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Batch]] = []  # the lowest draws are dropped first
        self._seen, self._values, self._batch_size = 0, 0, 1
        self._generator, self._highest_dropped = np.random.default_rng(0), -1.0

    def add(self, batch: Batch) -> None:
        size = size_of(batch)
        self._batch_size = max(self._batch_size, size)
        most = min(_MOST_SAMPLES, _MOST_BATCHES * self._batch_size)
        for row in range(size) if _is_by_sample(batch[0]) else [None]:
            if (draw := self._generator.random()) > self._highest_dropped:
                sample = batch if row is None else select(batch, [row])
                heapq.heappush(self._heap, (draw, self._seen, sample))
                self._values += _values(sample)
            self._seen += 1
            while len(self._heap) > most or (self._values > _MOST_VALUES and len(self._heap) > 2):
                self._highest_dropped, _, dropped = heapq.heappop(self._heap)
                self._values -= _values(dropped)

    def _kept(self) -> list[Batch]:
        return [sample for _, _, sample in sorted(self._heap, key=lambda item: item[1])]

    def in_order(self) -> list[Inputs]:
        """Batches of all that is kept."""
        return self._batches(self._kept())

    def split(self) -> Split:
        kept = self._kept()
        is_held = one_in(_ONE_IN, len(kept))
        held_out, fitted = (self._batches(list(itertools.compress(kept, mask))) for mask in (is_held, ~is_held))
        return Split(fitted or held_out, held_out, is_all=len(kept) == self._seen)

    def _batches(self, samples: Sequence[Batch]) -> list[Inputs]:
        alike = defaultdict[Any, list[Inputs]](list)
        for inputs, _ in samples:
            alike[_form(inputs) if _is_by_sample(inputs) else id(inputs)].append(inputs)
        size = self._batch_size
        batches = [_stacked(group[at : at + size]) for group in alike.values() for at in range(0, len(group), size)]
        return batches[:: -(-len(batches) // _MOST_BATCHES) or 1]  # samples of many sizes make many batches


def in_pieces(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Cut batches of many tokens, for which a language model's scores alone would take gigabytes."""
    for batch in batches:
        tokens = max((x.size for x in input_arrays(batch[0]) if x.dtype.kind == "i" and x.ndim == 2), default=0)
        if tokens <= _MOST_TOKENS or not _is_by_sample(batch[0]):
            yield batch
            continue
        size = max(1, size_of(batch) * _MOST_TOKENS // tokens)
        yield from (select(batch, slice(start, start + size)) for start in range(0, size_of(batch), size))


def one_in(run: int, total: int) -> Array:
    """A mask that picks one item at random from each run of that many, and at least one."""
    edges, mask = np.linspace(0, total, max(total // run, 1) + 1).astype(int), np.zeros(total, bool)
    mask[np.random.default_rng(0).integers(edges[:-1], edges[1:])] = True
    return mask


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
