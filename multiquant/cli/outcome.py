"""The table with which `multiquant quantize` ends."""

import dataclasses
from typing import Any

import numpy as np

from .._base import InvalidValue, trees
from ..backend_api import Array
from ..reports import tables
from ..targets.agreement import Export, has_class_scores
from ..targets.interface import output_names


class Reference:
    """The float model's results on the samples that judge. `scores` is the place of the output with class scores."""

    def __init__(self, model: Any, inputs: tuple[Array, ...], labels: Array | None) -> None:
        self.inputs, self.labels, self.outputs = inputs, labels, _outputs(model, inputs)
        self.bytes = sum(x.nbytes for x in model._as_data().values.values())
        names, outputs = list(self.outputs), list(self.outputs.values())
        self.usual_scores = names.index("logits") if "logits" in names else 0
        if labels is None:
            are_scores = self.usual_scores > 0 or has_class_scores(model._graph) is not False
            self.scores = self.usual_scores if are_scores and outputs[self.usual_scores].ndim == 2 else None
            return
        fitting = [i for i, y in enumerate(outputs) if y.ndim == 2 and labels.max() < max(y.shape[1], 2)]
        if not fitting:
            raise InvalidValue(
                f"The labels go from {labels.min()} to {labels.max()}, but no output has a score for each class: "
                f"{names[0]!r:.80} has shape {outputs[0].shape}. Number the classes from 0, or leave the labels out."
            )
        self.scores = max(fitting, key=lambda i: np.mean(_classes(outputs[i], outputs[i]) == labels))


@dataclasses.dataclass
class Outcome:
    """`float_bytes` counts the float model's variables. `changed` is the share of predictions that are not its.

    `weight_bytes` is what a search has counted.
    """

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
    weight_bytes: int | None = None
    export: Export | None = None
    notes: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, reference: "Reference", q: Any, fitted: int, is_held_out: bool) -> "Outcome":
        from ..accuracy.noise import noise_of  # importing this settles the backend

        found, index, labels = list(_outputs(q, reference.inputs).values()), reference.scores, reference.labels
        expected, was, now, changed = list(reference.outputs.values()), None, None, None
        if index is not None:
            before, after = (_classes(y[index], expected[index]) for y in (expected, found))
            changed = float(np.mean(before != after))
            was, now = (None if labels is None else float(np.mean(y == labels)) for y in (before, after))
        size, decibels = reference.bytes, noise_of(expected, found).decibels
        outcome = cls(q._graph.target, fitted, len(expected[0]), is_held_out, size, decibels, changed, was, now)
        if index is not None and len(expected) > 1:
            outcome.notes.append(f"The predictions are those of {list(reference.outputs)[index]!r}.")
        return outcome

    def __str__(self) -> str:
        report, size = self.export, "Bytes of constants" if self.export and self.export.flash_bytes else "Bytes"
        rows = [[size, f"{self.float_bytes:,}", f"{self.bytes:,}"]]
        if self.weight_bytes not in (None, self.bytes):
            rows.append(["Bytes of weights, which --max-bytes limits", "", f"{self.weight_bytes:,}"])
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
            *(f"- {note}" for note in (*self.notes, *(report.notes if report else ()))),
        ]
        table = tables.as_text(["", "float", "quantized"], rows, ["float", "quantized"])
        return "\n".join([*map(tables.printable, lines), "", table])


def _outputs(model: Any, inputs: tuple[Array, ...]) -> dict[str, Array]:
    from ..inference.predict import predict  # importing this settles the backend

    leaves = trees.leaves(found := predict(model, inputs, batch_size=32))
    is_named = isinstance(found, dict) and len(found) == len(leaves)
    return dict(zip(found if is_named else output_names(len(leaves)), leaves, strict=True))


def _classes(scores: Array, in_float: Array) -> Array:
    """One score is a probability if all of the float model's lie in 0..1, and otherwise a logit."""
    if scores.shape[1] > 1:
        return scores.argmax(1)
    return scores[:, 0] > (0.5 if in_float.min() >= 0 and in_float.max() <= 1 else 0)
