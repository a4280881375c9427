"""TensorBoard events from `fit`."""

import secrets
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .._base import FileError
from ..backend_api import Array, Function, selection, to_numpy
from ..inference.predict import evaluating, run
from ..nn import state
from ..nn.quantizer import Quantizer
from ..simulate.watching import Watcher, watching

_STEPS_BETWEEN = 50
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
    """Writes events inside a `with` block, and nothing without a folder. docs/accuracy.md lists the tags.

    Args:
        inputs: The batch that the histograms are taken on.
    """

    def __init__(self, folder: Path | None, model: Any, inputs: Any) -> None:
        self._folder, self._model, self._inputs = folder, model, inputs
        self._writer: Any = None
        if folder is not None:
            selection.require_extra("report", "log_dir")
            try:
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
            except OSError as error:
                raise FileError(f"Cannot write to log_dir {str(folder)!r}: {error.strerror}. Give a folder.") from error

    def __enter__(self) -> None:
        if self._folder is not None:
            from tensorboardX import SummaryWriter

            # An absolute path, which it cannot take for a bucket's address. The suffix keeps apart runs of one second.
            self._writer = SummaryWriter(str(self._folder.resolve()), filename_suffix=f".{secrets.token_hex(4)}")

    def __exit__(self, *exception: object) -> None:
        if self._writer is not None:
            self._writer.close()

    def within_epoch(self, step: int, figures: Mapping[str, float]) -> None:
        if self._writer is not None and step % _STEPS_BETWEEN == 0:
            self._scalars(step, {f"running/{name}": figure for name, figure in figures.items()})

    def end_epoch(self, step: int, figures: Mapping[str, float]) -> None:
        if self._writer is None:
            return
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
