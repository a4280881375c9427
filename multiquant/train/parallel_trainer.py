"""One training step that several workers take together."""

import dataclasses
import itertools
import math
import zlib
from collections.abc import Sequence

import numpy as np

from ..backend_api import Tensor, backend_of
from ..inference.batches import Batch, input_arrays, size_of
from ..inference.scoring import Tally
from ..nn import range_sync
from ..nn.module import RUNTIME
from . import collectives, replicas
from .resuming import draws_counter
from .trainer import Trainer, are_finite


class ParallelTrainer(Trainer):
    def _reset(self) -> None:
        super()._reset()
        self._update = RUNTIME.accelerate(self._descend)
        self._modes = zlib.crc32(repr(self._marks).encode())

    def step(self, batch: Batch | None, factor: float, place: str, tally: Tally) -> None:
        """`batch` is None on a worker whose data has run out."""
        own, grads = Tally(), None
        with self._abandonable() as before:
            samples, pooled = self._line_up(batch)
            if batch is not None:
                with range_sync.synced_among(len(samples) if pooled else 1):
                    value, outputs, grads, squares = self._call(self._differentiate, batch, pooled)
                loss, marks = self._figures(batch, value, outputs)
                own.add(loss, size_of(batch), marks)
            with collectives.together() as parts:
                if batch is not None and not are_finite(loss, squares):
                    self._rollback.restore(before)
                    with range_sync.synced_among(1):
                        self._refuse(loss, squares, batch, place)
                parts.append(dataclasses.astuple(own))
            replicas.merge(self._model, draws_counter(), samples, pooled)
            mean = self._mean(grads, own.samples / sum(samples))
        self._optimizer.lr = self._rate * factor
        self._update(*mean)
        for part in itertools.starmap(Tally, parts):
            tally.merge(part)

    def _line_up(self, batch: Batch | None) -> tuple[list[int], bool]:
        """How many samples each worker has, and whether ranges can be pooled inside `forward`.

        For that all must call the same quantizers equally often, which a recurrent layer does not do
        on sequences of different lengths.
        """
        with collectives.together() as found:
            if batch is None:
                found.append([0, None])
            else:
                self.objective.check_labels(batch[1])
                names = list(batch[0]) if isinstance(batch[0], dict) else None
                found.append([size_of(batch), [self._modes, names, [x.shape[1:] for x in input_arrays(batch[0])]]])
        return [size for size, _ in found], range_sync.ENABLED and all(form == found[0][1] for _, form in found)

    def _mean(self, grads: Sequence[Tensor] | None, share: float) -> list[Tensor]:
        """The gradients of the mean loss over all workers' samples, by one sum of one vector."""
        variables = list(self._parameters.values())
        if not variables:
            return []
        b = backend_of(variables[0])
        ends = list(itertools.accumulate((math.prod(variable.shape) for variable in variables), initial=0))
        if grads is None:
            flat = RUNTIME.tensor(np.zeros(ends[-1], np.float32), variables[0])
        else:
            flat = b.concat([b.reshape(b.cast(grad, "float32"), (-1,)) for grad in grads], 0) * share
        flat = collectives.total(flat)
        return [
            b.cast(b.reshape(flat[start:end], tuple(variable.shape)), b.dtype(b.asarray(variable)))
            for variable, (start, end) in zip(variables, itertools.pairwise(ends), strict=True)
        ]
