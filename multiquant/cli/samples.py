"""The samples and labels that `multiquant quantize` reads, and their split."""

import dataclasses
from typing import Any

import numpy as np

from .._base import InvalidValue, as_path, paths, quote_names
from ..backend_api import Array
from . import files

_LABELS = ("labels", "label", "y", "Y", "arr_1")  # np.savez(path, x, y) writes the last
_LEAST_TO_SPLIT, _MOST_JUDGED = 8, 2048


@dataclasses.dataclass(frozen=True)
class Samples:
    """`inputs` are by the file's names. The one array of an .npy file has the name ""."""

    inputs: dict[str, Array]
    labels: Array | None

    def __len__(self) -> int:
        return len(next(iter(self.inputs.values())))

    def __getitem__(self, rows: Any) -> "Samples":
        inputs = {name: np.asarray(x[rows]) for name, x in self.inputs.items()}
        return Samples(inputs, None if self.labels is None else self.labels[rows])

    @property
    def example(self) -> Any:
        """In the form that `mq.load` takes."""
        first = self[:2].inputs
        return next(iter(first.values())) if len(first) == 1 else first

    def ordered(self, names: list[str]) -> tuple[Array, ...]:
        """For a model with these inputs."""
        if len(names) == len(self.inputs) == 1:
            return tuple(self.inputs.values())
        if not self.inputs.keys() >= set(names):
            given = quote_names(self.inputs, 10) if all(self.inputs) else "one array"
            raise InvalidValue(
                f"The model takes {quote_names(names, 10)}, but the data has {given}. Write it with "
                f"np.savez(path, {names[0]}=..., ...), and any class numbers as labels=."
            )
        return tuple(self.inputs[name] for name in names)

    def split(self, most_fitted: int) -> tuple["Samples", "Samples"]:
        """Samples to fit on, and others to judge by. The choice is random, since files are often sorted by class."""
        if len(self) < _LEAST_TO_SPLIT:
            return (whole := self[:]), whole
        order, count = np.random.default_rng(0).permutation(len(self)), min(len(self) * 3 // 4, most_fitted)
        return self[np.sort(order[:count])], self[np.sort(order[count : count + _MOST_JUDGED])]


def read_samples(path: str) -> Samples:
    with paths.reading(as_path(path)) as file:
        is_archive = file.read(2) == b"PK"
    arrays = _read_archive(path) if is_archive else {"": files.read_arrays([path])[0]}
    labels = next((arrays.pop(name) for name in _LABELS if name in arrays and len(arrays) > 1), None)
    counts = {name: x.shape[:1] for name, x in (arrays | ({} if labels is None else {"labels": labels})).items()}
    if len(set(counts.values())) != 1 or {(), (0,)} & set(counts.values()):
        found = ", ".join(f"{name or 'the array'!r:.40} has {sum(count)}" for name, count in list(counts.items())[:5])
        raise InvalidValue(
            f"Each array of {path!r} needs the same number of samples, one or more, on its first axis, but "
            f"{found or 'there is none'}. Keep only the model's inputs and the labels in it."
        )
    if labels is not None and (labels.size != len(labels) or (labels % 1).any() or (labels < 0).any()):
        raise InvalidValue(
            f"The labels in {path!r} have shape {labels.shape} and type {labels.dtype}, but must be one class number "
            "for each sample. For one-hot labels, save labels.argmax(1). For other targets, leave them out."
        )
    return Samples(arrays, None if labels is None else labels.ravel().astype(np.int64))


def _read_archive(path: str) -> dict[str, Array]:
    try:
        with np.load(as_path(path)) as archive:
            arrays = dict(archive)
    except files.NOT_ARRAYS:
        arrays = {"": None}
    if not all(isinstance(x, np.ndarray) for x in arrays.values()):
        raise InvalidValue(
            f"{path!r} is not a whole .npz file of numbers. Write it with np.savez(path, x=x, labels=y)."
        )
    if others := [name for name, x in arrays.items() if x.dtype.kind not in "biuf"]:
        raise InvalidValue(
            f"In {path!r}, {quote_names(others, 3)} holds no numbers. Leave it out, or for labels, give each class "
            "the place of its score."
        )
    return arrays
