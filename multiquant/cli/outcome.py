"""The table with which `multiquant quantize` ends."""

import dataclasses
from typing import Any

import numpy as np

from .._base import InvalidValue, trees
from ..backend_api import Array
from ..reports import tables
from ..targets.agreement import Export, has_class_scores


@dataclasses.dataclass
class Outcome:
    """`float_bytes` counts the float model's variables. `changed` is the share of predictions that are not its."""

    target: str | None
    fitted_samples: int
    judged_samples: int
    is_held_out: bool
    float_bytes: int
    sqnr_db: float | None
    changed: float | None
    float_accuracy: float | None
    accuracy: float | None
    path: str = ""
    bytes: int = 0
    export: Export | None = None

    @classmethod
    def of(
        cls, model: Any, q: Any, inputs: tuple[Array, ...], labels: Array | None, fitted: int, is_held_out: bool
    ) -> "Outcome":
        from ..accuracy.noise import noise_of  # importing these settles the backend
        from ..inference.predict import predict

        expected, found = (trees.leaves(predict(item, inputs, batch_size=32)) for item in (model, q))
        has_classes = expected[0].ndim == 2 and (labels is not None or has_class_scores(q._graph) is not False)
        before, after = (_classes(y[0], expected[0]) if has_classes else None for y in (expected, found))
        if labels is not None and (before is None or labels.max() >= max(expected[0].shape[1], 2)):
            raise InvalidValue(
                f"The labels go up to {labels.max()}, but the model's first output has shape {expected[0].shape}, "
                "and not a score for each class. Leave the labels out of the data."
            )
        was, now = [None if labels is None else float(np.mean(y == labels)) for y in (before, after)]
        size = sum(x.nbytes for x in model._as_data().values.values())
        changed, decibels = float(np.mean(before != after)) if has_classes else None, noise_of(expected, found).decibels
        return cls(q._graph.target, fitted, len(inputs[0]), is_held_out, size, decibels, changed, was, now)

    def __str__(self) -> str:
        report, size = self.export, "Bytes of constants" if self.export and self.export.flash_bytes else "Bytes"
        rows = [[size, f"{self.float_bytes:,}", f"{self.bytes:,}"]]
        if self.accuracy is not None:
            rows.append(["Accuracy", f"{self.float_accuracy:.1%}", f"{self.accuracy:.1%}"])
        if self.sqnr_db is not None:
            rows.append(["SQNR against float", "", f"{self.sqnr_db:z.1f} dB"])
        if self.changed is not None:
            rows.append(["Predictions that changed", "", f"{self.changed:.1%}"])
        if report is not None and report.samples:
            share = np.floor(report.identical * 1e4) / 100  # round down, so that 100% means all
            rows.append([f"Identical outputs on {report.runtime}", "", f"{share:.2f}%"])
        if report is not None and report.speedup is not None:
            rows.append([f"Speed on {report.runtime}", "1.00", f"{report.speedup:.2f}"])
        if report is not None and report.arena_bytes is not None:
            rows.append(["Bytes of RAM", "", f"{report.arena_bytes:,}"])
        judged = f"{self.judged_samples:,} others" if self.is_held_out else "the same, since there are so few"
        lines = [
            f"{self.path}{f' for {self.target}' * bool(self.target)}: fitted on {self.fitted_samples:,} samples, "
            f"and judged on {judged}.",
            *(f"- {note}" for note in (report.notes if report else ())),
        ]
        table = tables.as_text(["", "float", "quantized"], rows, ["float", "quantized"])
        return "\n".join([*map(tables.printable, lines), "", table])


def _classes(scores: Array, in_float: Array) -> Array:
    """One score is a probability if all of the float model's lie in 0..1, and otherwise a logit."""
    if scores.shape[1] > 1:
        return scores.argmax(1)
    return scores[:, 0] > (0.5 if in_float.min() >= 0 and in_float.max() <= 1 else 0)
