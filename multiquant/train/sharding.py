"""Which batches are this worker's."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import workers
from .._base.interrupts import Interrupts
from ..inference.batches import Batch, Batches, input_arrays, label_arrays
from ..inference.predict import score
from ..inference.scoring import Objective, Tally
from . import collectives


class Shard:
    """Workers that were given the same data take its batches in turns. Otherwise each keeps all its own."""

    def __init__(self, batches: Batches | None, source: Any) -> None:
        self._batches, self._source = batches, source
        self._index, self._count = workers.index(), workers.count()
        self._interrupts = Interrupts()
        self._in_turns = False
        self.steps = 0 if batches is None else len(batches)
        if self._count > 1:
            with collectives.together() as found:
                inputs, labels = next(self._all(0, 0), ((), None))
                found.append([self.steps, collectives.checksum(*input_arrays(inputs), *label_arrays(labels))])
            self._in_turns = all(item == found[0] for item in found)
            self.steps = -(-self.steps // self._count) if self._in_turns else max(steps for steps, _ in found)

    def _all(self, seed: int, epoch: int) -> Iterator[Batch]:
        if self._batches is None:
            return iter(())
        generator = np.random.default_rng([seed, epoch])
        order = self._batches.shuffled(generator)
        if self._count == 1 or self._batches.arrays is not None:
            return order
        if hasattr(sampler := getattr(self._source, "sampler", None), "set_epoch"):  # as a DistributedSampler has
            sampler.set_epoch(epoch)  # type: ignore[union-attr]
        with workers.engine().seeded_loaders(int(generator.integers(2**32))):
            return itertools.chain([next(order)], order)

    def _own(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        return itertools.islice(batches, self._index, None, self._count) if self._in_turns else batches

    def epoch(self, seed: int, epoch: int) -> Iterator[Any]:
        """A batch for each step, or None where only other workers still have one."""
        if self._count == 1:
            yield from self._all(seed, epoch)
            return
        with collectives.together():
            own = self._own(self._all(seed, epoch))
        while True:
            with collectives.together() as found:
                batch = next(own, None)
                found.append([batch is not None, self._interrupts.presses > 0])
            if not any(has_batch for has_batch, _ in found):
                return
            if any(interrupted for _, interrupted in found):
                raise KeyboardInterrupt
            yield batch

    def interruptible(self, interrupts: Interrupts) -> contextlib.AbstractContextManager[None]:
        """In this block, a Ctrl-C at any worker stops all of them before the same step."""
        self._interrupts = interrupts
        return interrupts.deferred(patience=1) if self._count > 1 else contextlib.nullcontext()

    def figures(self, model: Any, objective: Objective) -> dict[str, float]:
        """`score` over the batches of all workers."""
        if self._count == 1:
            return {} if self._batches is None else score(model, self._batches, objective).means()
        if not self.steps:
            return {}
        with collectives.together() as parts:
            own = self._own(self._all(0, 0))
            if (head := next(own, None)) is not None:
                rest = Batches(model, itertools.chain([head], own), 1, labelled=True, what="validation", keywords=True)
                parts.append(dataclasses.astuple(score(model, rest, objective)))
        total = Tally()
        for part in parts:
            total.merge(Tally(*part))
        return total.means()
