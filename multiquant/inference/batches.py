"""Users' data, in whatever form, as batches of NumPy arrays."""

import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._base import InvalidType, InvalidValue, checks, quote_names, trees
from ..backend_api import Array, framework_of, numeric_array
from ..frontends.call_signature import input_count
from ..frontends.example import check_flat
from ..passes.across_samples import first_across_samples
from ..simulate.graph_model import GraphModel

# A tuple of arrays, or a dict of keyword arguments, which may also hold values that are not arrays.
Inputs = Any
# A batch's inputs, and its labels: None, an array, or a tuple of arrays.
Batch = tuple[Inputs, Any]


class Batches:
    """Iterates over (inputs, labels) batches, from whole arrays or a data loader. `keywords` allows dict inputs.

    `count` is the number of inputs in a batch, if it is not the model's.
    """

    def __init__(
        self,
        model: Any,
        data: Any,
        batch_size: int,
        *,
        labelled: bool,
        what: str,
        passes: int = 1,
        keywords: bool = False,
        count: int | None = None,
    ) -> None:
        self._ordered = model._ordered if isinstance(model, GraphModel) and count is None else None
        self._keywords = keywords or self._ordered is not None
        self._batch_size = checks.whole(batch_size, "batch_size")
        self._labelled, self._what, (self._fewest_inputs, self._most_inputs) = (
            labelled,
            what,
            (count, count) if count else input_count(model),
        )
        self._source: Iterable[Any] = ()
        self._length: int | None = None
        self.arrays: Batch | None = None
        if self._is_one_batch(data):
            self.arrays = self._parse(data)
            self._check_lengths(self.arrays)
            if size_of(self.arrays) == 0:
                self._refuse_empty()
            if isinstance(data, tuple) and not labelled:
                self._warn_if_batches(data)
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

    def warn_if_cut_wrongly(self, model: Any) -> None:
        """Warn if whole arrays are cut into batches, though the model's results depend on where."""
        if self.arrays is None or len(self) == 1 or not isinstance(model, GraphModel):
            return
        if node := first_across_samples(model._graph):
            size = size_of(self.arrays)
            warnings.warn(
                f"The {size} entries along the first axis of {self._what} are cut into batches of {self._batch_size}, "
                f"but {node.name!r} computes across that axis, so the results depend on the cuts. If that axis is "
                f"time, build the model with batch_first=True. Otherwise pass batch_size={size}, or a list of batches.",
                stacklevel=3,
            )

    def _warn_if_batches(self, items: tuple[Any, ...]) -> None:
        """What follows the inputs is left out as labels, but `split` gives its batches as a tuple too."""
        used = 1 if _is_group(items[0]) or self._is_keywords(items[0]) else self._most_inputs or len(items)
        first, *others = ([x for x in trees.leaves(item) if is_array(x)] for item in (items[0], *items[used:]))
        if first and others and all(_is_another_batch(other, first) for other in others):
            warnings.warn(
                f"{self._what} is a tuple of {len(items)} items that look alike. A tuple is one batch, so the last "
                f"{len(others)} are taken for labels and left out. If they are batches, pass them in a list. If they "
                "are labels, pass the inputs alone.",
                stacklevel=_callers_level(),
            )

    def _is_one_batch(self, data: Any) -> bool:
        if is_array(data) or self._is_keywords(data):
            return True
        if not isinstance(data, list) or not data:
            return isinstance(data, tuple)
        # Labelled batches are sequences themselves, so a list that ends in an array is a single pair.
        return _is_numbers(data) or (self._labelled and (is_array(data[-1]) or _is_numbers(data[-1])))

    def _is_keywords(self, value: Any) -> bool:
        return self._keywords and isinstance(value, Mapping)

    def _parse(self, item: Any) -> Batch:
        parts = [item] if is_array(item) or _is_numbers(item) or self._is_keywords(item) else item
        if self._labelled and isinstance(item, Mapping):
            raise InvalidType(
                f"{self._what} must be (inputs, labels), alone or in batches, but got a dict of {quote_names(item)}. "
                "Take the labels out of it, and pass (dict, labels)."
            )
        if not isinstance(parts, (tuple, list)) or len(parts) < 1 + self._labelled:
            form = "(inputs, labels)" if self._labelled else "an array or a tuple of arrays"
            shown = f"one array of shape {tuple(item.shape)}" if is_array(item) else f"{item!r:.80}"
            raise InvalidType(f"{self._what} must be {form}, alone or in batches, but got {shown}.")
        labels = None
        if self._labelled:
            *parts, given = parts
            labels = self._arrays(given, "labels") if _is_group(given) else self._arrays([given], "labels")[0]
        if self._labelled and len(parts) > 1 and (self._is_keywords(parts[0]) or _is_group(parts[0])):
            kind = "tuple" if _is_group(parts[0]) else "dict"
            raise InvalidType(
                f"A batch in {self._what} has {len(parts) - 1} more item(s) between its {kind} of inputs and its "
                f"labels. Put every input in the {kind}, and several batches in a list."
            )
        if self._is_keywords(parts[0]):
            named: Batch = self._named(parts[0]), labels
            if self._ordered is not None:
                named = self._ordered((), named[0]), labels
            if self._labelled or self._ordered is not None:
                self._check_lengths(named)
            return named
        if _is_group(parts[0]):
            parts = parts[0]
        inputs = self._arrays(parts if self._labelled else parts[: self._most_inputs], "inputs")
        if not self._fewest_inputs <= len(inputs) <= (self._most_inputs or len(inputs)):
            raise InvalidType(
                f"The model takes {self._fewest_inputs} input(s), but {self._what} has {len(inputs)}. "
                "Several inputs go in a tuple, and several batches in a list."
            )
        batch = tuple(map(_widened, inputs)), labels
        self._check_lengths(batch)
        return batch

    def _named(self, given: Mapping[str, Any]) -> dict[str, Any]:
        names = [name for name, value in given.items() if is_array(value) or _is_numbers(value)]
        if not names or not all(isinstance(name, str) for name in given):
            raise InvalidType(f"A dict in {self._what} must map argument names to arrays, but got {given!r:.80}.")
        arrays = self._arrays([given[name] for name in names], "inputs")
        return {**given, **dict(zip(names, map(_widened, arrays), strict=True))}

    def _check_lengths(self, batch: Batch) -> None:
        lengths = [len(x) for x in (*input_arrays(batch[0]), *label_arrays(batch[1]))]
        if len(set(lengths)) > 1:
            raise InvalidValue(
                f"The arrays in {self._what} have unequal lengths: {lengths}. Each needs one row for each sample."
            )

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
        """Iterate over the batches. Whole arrays are shuffled by `generator`, if given; a loader keeps its order."""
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


def _callers_level() -> int:
    """The `stacklevel` of the first call from outside the package, which reaches `Batches` by paths of any length."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((level for level, name in enumerate(modules, 1) if not name.startswith("multiquant.")), 1)


def _is_another_batch(arrays: Sequence[Any], first: Sequence[Any]) -> bool:
    """An autoencoder's labels are its inputs, so equal arrays are no further batch."""
    kinds = [[(tuple(np.shape(x))[1:], getattr(x, "dtype", None)) for x in batch] for batch in (arrays, first)]
    if kinds[0] != kinds[1]:
        return False
    try:
        return not np.array_equal(numeric_array(arrays[0], "A batch"), numeric_array(first[0], "A batch"), True)
    except TypeError:  # such as sparse labels, which could be no inputs
        return False


def select(batch: Batch, rows: Any) -> Batch:
    inputs, labels = batch
    picked = tuple(x[rows].astype(np.int64) if x.dtype.kind in "iub" else x[rows] for x in label_arrays(labels))

    def pick(x: Any) -> Any:
        if not isinstance(x, np.ndarray):
            return x
        return x[rows].astype(np.float32) if x.dtype in (np.uint8, np.float16) else x[rows]

    return (
        {name: pick(x) for name, x in inputs.items()} if isinstance(inputs, dict) else tuple(map(pick, inputs)),
        picked if isinstance(labels, tuple) else picked[0] if picked else None,
    )


def size_of(batch: Batch) -> int:
    return len(input_arrays(batch[0])[0])


def input_arrays(inputs: Inputs) -> Sequence[Array]:
    return [x for x in inputs.values() if isinstance(x, np.ndarray)] if isinstance(inputs, dict) else inputs


def _widened(x: Array) -> Array:
    """Cast integers to int64, since they may be indices. uint8 is taken to be pixels, and left alone."""
    return x.astype(np.int64) if x.dtype.kind in "iu" and x.dtype != np.uint8 else x


def label_arrays(labels: Any) -> tuple[Array, ...]:
    return labels if isinstance(labels, tuple) else () if labels is None else (labels,)


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__") or framework_of(value) != ""


def _is_numbers(value: Any) -> bool:
    """Whether this is a nested list of plain numbers."""
    if not isinstance(value, (list, range)) or not value:
        return False
    return isinstance(value[0], (int, float, np.generic)) or _is_numbers(value[0])


def _is_group(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and len(value) > 0 and not _is_numbers(value)
