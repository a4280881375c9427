"""TensorBoard events from `fit`."""

import contextlib
import secrets
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .. import selection
from ..contract import Array, Function
from ..dispatch import to_numpy
from ..errors import FileError
from ..graph.watching import Watcher, watching
from ..nn import state
from ..nn.quantizer import Quantizer
from .inference import evaluating, run

STEPS_BETWEEN = 50
_BINS = 64


class _Quantized(Watcher):
    def __init__(self) -> None:
        self.values: dict[str, list[Array]] = defaultdict(list)

    def quantizer(self, path: str, quantize: Function) -> Any:
        results = quantize()
        values = to_numpy(results[0]).ravel()
        self.values[path].append(values[np.isfinite(values)])
        return results


class Logbook:
    """Tags are the history's keys, `running/KEY`, and `min/`, `max/`, `scale/` and `values/` with a quantizer's path."""

    def __init__(self, writer: Any, model: Any, inputs: Any) -> None:
        self._writer, self._model, self._inputs = writer, model, inputs

    def within_epoch(self, step: int, figures: Mapping[str, float]) -> None:
        if step % STEPS_BETWEEN == 0:
            self._scalars(step, {f"running/{name}": figure for name, figure in figures.items()})

    def end_epoch(self, step: int, figures: Mapping[str, float]) -> None:
        self._scalars(step, figures)
        seen = _Quantized()
        with evaluating(self._model), watching(self._model, seen):
            run(self._model, self._inputs)
        for path, parts in seen.values.items():
            if (values := np.concatenate(parts).astype(np.float64)).size:
                self._writer.add_histogram(f"values/{path}", values, step, bins=_BINS)
        self._writer.flush()

    def _scalars(self, step: int, figures: Mapping[str, float]) -> None:
        figures = dict(figures)
        for path, module in state.modules(self._model).items():
            if isinstance(module, Quantizer) and hasattr(module, "range"):
                low, high = module.range
                figures |= {f"min/{path}": low.min(), f"max/{path}": high.max(), f"scale/{path}": module.scale.max()}
        for tag, figure in figures.items():
            self._writer.add_scalar(tag, float(figure), step)


@contextlib.contextmanager
def logbook(folder: Path | None, model: Any, inputs: Any) -> Iterator[Logbook | None]:
    """`inputs` is the batch that the histograms are taken on."""
    if folder is None:
        yield None
        return
    selection.require_extra("report", "log_dir")
    from tensorboardX import SummaryWriter

    try:
        folder.mkdir(parents=True, exist_ok=True)
        # An absolute path, which it cannot take for a bucket's address. The suffix keeps apart runs of one second.
        writer = SummaryWriter(str(folder.resolve()), filename_suffix=f".{secrets.token_hex(4)}")
    except OSError as error:
        raise FileError(
            f"Cannot write to log_dir {str(folder)!r}: {error.strerror or error}. Give a folder."
        ) from error
    with writer:
        yield Logbook(writer, model, inputs)
