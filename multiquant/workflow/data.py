"""Users' data, in whatever form, as batches of NumPy arrays."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .. import checks
from ..contract import Array
from ..dispatch import framework_of, numeric_array
from ..errors import InvalidType, InvalidValue
from ..graph.model import GraphModel
from ..graph.trace import check_flat

# A batch's inputs, and its labels: None, an array, or a tuple of arrays.
Batch = tuple[tuple[Array, ...], Any]


class Batches:
    """Arrays to cut into batches, or a re-iterable of batches."""

    def __init__(self, model: Any, data: Any, batch_size: int, *, labelled: bool, what: str, passes: int = 1) -> None:
        self._batch_size = checks.whole(batch_size, "batch_size")
        self._labelled, self._what, (self._fewest_inputs, self._most_inputs) = labelled, what, _input_count(model)
        self._source: Iterable[Any] = ()
        self._length: int | None = None
        self.arrays: Batch | None = None
        if self._is_one_batch(data):
            self.arrays = self._parse(data)
            if size_of(self.arrays) == 0:
                self._refuse_empty()
        elif isinstance(data, (str, bytes, Mapping)) or not (
            isinstance(data, Iterable) or hasattr(data, "__getitem__")
        ):
            form = "(inputs, labels)" if labelled else "an array, a tuple of arrays"
            raise InvalidType(f"{what} must be {form}, or an iterable of such batches, but got {data!r:.80}.")
        elif isinstance(data, Iterator) and passes > 1:
            raise InvalidValue(
                f"{what} is a {type(data).__name__}, which can be read only once, but {passes} epochs need it. "
                "Pass a list of batches, or an object that starts again at each loop."
            )
        else:
            self._source = data

    def _is_one_batch(self, data: Any) -> bool:
        if _is_array(data):
            return True
        if not isinstance(data, list) or not data:
            return isinstance(data, tuple)
        # Labelled batches are sequences themselves, so a list that ends in an array is a single pair.
        return _is_numbers(data) or (self._labelled and (_is_array(data[-1]) or _is_numbers(data[-1])))

    def _parse(self, item: Any) -> Batch:
        parts = [item] if _is_array(item) or _is_numbers(item) else item
        if not isinstance(parts, (tuple, list)) or len(parts) < 1 + self._labelled:
            form = "(inputs, labels)" if self._labelled else "an array or a tuple of arrays"
            shown = f"one array of shape {tuple(item.shape)}" if _is_array(item) else f"{item!r:.80}"
            raise InvalidType(f"{self._what} must be {form}, alone or in batches, but got {shown}.")
        labels = None
        if self._labelled:
            *parts, given = parts
            labels = self._arrays(given, "labels") if _is_group(given) else self._arrays([given], "labels")[0]
        if _is_group(parts[0]):
            parts = parts[0]
        inputs = self._arrays(parts if self._labelled else parts[: self._most_inputs], "inputs")
        if not self._fewest_inputs <= len(inputs) <= (self._most_inputs or len(inputs)):
            raise InvalidType(
                f"The model takes {self._fewest_inputs} input(s), but {self._what} has {len(inputs)}. "
                "Several inputs go in a tuple, and several batches in a list."
            )
        # Whole numbers may be indices, except for bytes, which are pixels.
        inputs = tuple(x.astype(np.int64) if x.dtype.kind in "iu" and x.dtype != np.uint8 else x for x in inputs)
        lengths = [len(x) for x in (*inputs, *label_arrays(labels))]
        if len(set(lengths)) > 1:
            raise InvalidValue(
                f"The arrays in {self._what} have unequal lengths: {lengths}. Each needs one row for each sample."
            )
        return inputs, labels

    def _arrays(self, items: Sequence[Any], kind: str) -> tuple[Array, ...]:
        check_flat(items, f"The {kind} in {self._what}")
        arrays = tuple(numeric_array(item, f"Each of the {kind} in {self._what}") for item in items)
        if any(array.ndim == 0 for array in arrays):
            raise InvalidValue(f"The {kind} in {self._what} have no batch axis. Pass batches, not single samples.")
        return arrays

    def _refuse_empty(self) -> None:
        raise InvalidValue(f"{self._what} is empty. Pass at least one sample.")

    def __len__(self) -> int:
        if self.arrays is not None:
            return -(-size_of(self.arrays) // self._batch_size)
        if self._length is None:
            if isinstance(self._source, Iterator):
                self._source = list(self._source)
            try:
                self._length = len(self._source)  # type: ignore[arg-type]
            except TypeError:
                self._length = sum(1 for _ in self._source)
        return self._length

    def __iter__(self) -> Iterator[Batch]:
        return self.shuffled(None)

    def shuffled(self, generator: np.random.Generator | None) -> Iterator[Batch]:
        """Arrays come in an order drawn from `generator`, if given. Ready batches keep their own."""
        if self.arrays is not None:
            size = size_of(self.arrays)
            order = None if generator is None else generator.permutation(size)
            for start in range(0, size, self._batch_size):
                rows = slice(start, start + self._batch_size)
                yield select(self.arrays, rows if order is None else order[rows])
            return
        empty = True
        for item in self._source:
            if size_of(batch := self._parse(item)):
                empty = False
                yield select(batch, slice(None))
        if empty:
            self._refuse_empty()


def select(batch: Batch, rows: Any) -> Batch:
    inputs, labels = batch
    picked = tuple(x[rows].astype(np.int64) if x.dtype.kind in "iub" else x[rows] for x in label_arrays(labels))
    return (
        tuple(x[rows].astype(np.float32) if x.dtype in (np.uint8, np.float16) else x[rows] for x in inputs),
        picked if isinstance(labels, tuple) else picked[0] if picked else None,
    )


def size_of(batch: Batch) -> int:
    return len(batch[0][0])


def label_arrays(labels: Any) -> tuple[Array, ...]:
    return labels if isinstance(labels, tuple) else () if labels is None else (labels,)


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") or framework_of(value) != ""


def _is_numbers(value: Any) -> bool:
    """Whether this is a nested list of plain numbers."""
    if not isinstance(value, (list, range)) or not value:
        return False
    return isinstance(value[0], (int, float, np.generic)) or _is_numbers(value[0])


def _is_group(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and len(value) > 0 and not _is_numbers(value)


def _input_count(model: Any) -> tuple[int, int | None]:
    """The fewest and the most."""
    if isinstance(model, GraphModel):
        return len(model._graph.inputs), len(model._graph.inputs)
    method = next((getattr(model, name) for name in ("forward", "call", "construct") if hasattr(model, name)), model)
    parameters = inspect.signature(method).parameters.values()
    positional = [item for item in parameters if item.kind in (item.POSITIONAL_ONLY, item.POSITIONAL_OR_KEYWORD)]
    is_open = any(item.kind is item.VAR_POSITIONAL for item in parameters)
    return sum(item.default is item.empty for item in positional), None if is_open else len(positional)
