"""TensorBoard events from `fit`."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..backend_api import Array, Function, selection, to_numpy
from ..inference.predict import evaluating, run
from ..nn import state
from ..nn.quantizer import Quantizer
from ..simulate.watching import Watcher, watching
from .event_file import EventFile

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
        self._model, self._inputs = model, inputs
        self._file: EventFile | None = None
        if folder is not None:
            selection.require_extra("report", "log_dir")
            self._file = EventFile(folder)

    def __enter__(self) -> None:
        if self._file is not None:
            self._file.open()

    def __exit__(self, *exception: object) -> None:
        if self._file is not None:
            self._file.close()

    def within_epoch(self, step: int, figures: Mapping[str, float]) -> None:
        if self._file is not None and self._file.is_open and step % _STEPS_BETWEEN == 0:
            self._file.add(step, self._scalars({f"running/{name}": figure for name, figure in figures.items()}))

    def end_epoch(self, step: int, figures: Mapping[str, float]) -> None:
        if self._file is not None and self._file.is_open:
            self._file.add(step, [*self._scalars(figures), *self._histograms()])
            self._file.flush()

    def _histograms(self) -> list[Any]:
        from tensorboardX.summary import histogram

        seen = _Quantized()
        with evaluating(self._model), watching(self._model, seen):
            run(self._model, self._inputs)
        joined = ((path, np.concatenate(parts).astype(np.float64)) for path, parts in seen.values.items())
        return [histogram(f"values/{path}", values, _BINS) for path, values in joined if values.size]

    def _scalars(self, figures: Mapping[str, float]) -> list[Any]:
        from tensorboardX.summary import scalar

        figures = dict(figures)
        for path, module in state.modules(self._model).items():
            if isinstance(module, Quantizer) and hasattr(module, "range"):
                low, high = module.range
                figures |= {f"min/{path}": low.min(), f"max/{path}": high.max(), f"scale/{path}": module.scale.max()}
        return [scalar(tag, float(figure)) for tag, figure in figures.items()]
