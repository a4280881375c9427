"""Writing ONNX and TFLite files, and checking each file on its runtime."""

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._base import AccuracyWarning, Error, InvalidValue, atomic, trees
from ..accuracy.distance import FloatDistance
from ..backend_api import Array, to_numpy
from ..inference.batches import Batches
from ..inference.predict import evaluating, native
from ..integer.lowering import lower
from ..integer.model import IntegerModel
from ..ir.resolved import NotDeployable, ResolvedGraph
from ..quant.recording import recording
from ..simulate.cursor import Cursor
from ..targets import agreement
from ..targets.agreement import Batch, Export, Tally
from ..targets.file_formats import Format, format_for
from ..targets.sizes import Sizes
from .convert import resolved_graph

_BATCH_SIZE, _VALUES_AT_ONCE, _FLOAT_SAMPLES = 128, 2**21, 128


def export(
    model: Any,
    path: str | os.PathLike[str],
    *,
    check: Any = None,
    io: str = "float",
    shapes: Mapping[str, Sequence[int | None]] | None = None,
) -> Export:
    """Write an .onnx or .tflite file, run it on ONNX Runtime or LiteRT, and report how well it matches the model.

    The report also gives the file's distance from the float model.
    A poor match gives a warning. If the export fails, nothing is written, and an existing file is left unchanged.

    Args:
        check: Inputs to compare on, in the form that `predict` takes. By default, random values in the input ranges.
        io: "float", or "int8" for a file whose inputs and outputs are integer codes.
        shapes: Shapes by input name, with None for a dynamic size. By default the example's, with a dynamic batch.
    """
    target = atomic.check_writable(path)
    format = format_for(target)
    if io not in ("float", "int8"):
        raise InvalidValue(f'io must be "float" or "int8", but got {io!r:.80}.')
    resolved = resolved_graph(model, "mq.export")
    sizes = Sizes(resolved, shapes)
    batches = agreement.random_batches(resolved, sizes) if check is None else _fitting(model, check, sizes)
    content = format.write(resolved, sizes, io, resolved.graph.outputs)
    distance = FloatDistance(model, finds_collapses=check is not None)  # random inputs may miss a branch's large values
    report = _ExportCheck(model, resolved, sizes, format).run(content, batches, str(path), distance)
    atomic.write(target, content)
    if collapses := distance.collapses.found():
        fix = "Call mq.compare for overrides that keep it."
        warnings.warn(f"The file has lost accuracy. {collapses[0].cause} {fix}", AccuracyWarning, stacklevel=2)
    if not report.agrees:
        node = report.first_difference
        where = "No single node differs" if node is None else f"The first node that differs is {node!r}"
        warnings.warn(f"The file agrees poorly. {report} {where}. Check its accuracy before you ship it.", stacklevel=2)
    return report


def _fitting(model: Any, check: Any, sizes: Sizes) -> Iterator[tuple[Batch, int]]:
    """Yield (batch, sample count) from `check`, in sizes that the file takes. A dynamic batch starts with 1 sample."""
    names, shapes = list(sizes.inputs), list(sizes.inputs.values())
    fixed, is_first = shapes[0][0], True
    most = max(1, min(_BATCH_SIZE, _VALUES_AT_ONCE // sum(int(np.prod(sizes.trials[0][name][1:])) for name in names)))
    for inputs, _ in Batches(model, check, fixed or most, labelled=False, what="check"):
        for name, x, shape in zip(names, inputs, shapes, strict=True):
            if x.ndim != len(shape) or any(
                size not in (None, given) for size, given in zip(shape[1:], x.shape[1:], strict=True)
            ):
                raise InvalidValue(
                    f"check has shape {x.shape} for {name!r}, but the file takes {shape}. Change it, or pass shapes=."
                )
            if x.dtype.kind == "f" and np.isnan(x).any():
                raise InvalidValue(f"check holds NaN in {name!r}, which no integer stands for. Clean the data.")
        rows = np.arange(len(inputs[0]))
        cuts = range(fixed, len(rows), fixed) if fixed else [1] * (is_first and len(rows) > 1)
        for part in np.split(rows, cuts):  # a short last batch is filled with repeats
            yield [x[np.resize(part, fixed or len(part))] for x in inputs], len(part)
        is_first = False


class _ExportCheck:
    def __init__(self, model: Any, resolved: ResolvedGraph, sizes: Sizes, format: Format) -> None:
        self._model, self._resolved, self._sizes, self._format = model, resolved, sizes, format
        self._grids = agreement.grids_of(resolved)
        self._input_grids = [self._grids[name] for name in sizes.inputs]
        try:
            self._program: IntegerModel | None = IntegerModel(resolved.graph, lower(resolved), checks_inputs=False)
        except NotDeployable:
            self._program = None

    def run(self, content: bytes, batches: Iterable[tuple[Batch, int]], path: str, distance: FloatDistance) -> Export:
        with self._on_runtime():
            session = self._format.open_session(content)
        tally, worst = Tally([self._grids[name] for name in self._resolved.graph.outputs]), None
        for batch, samples in batches:
            expected, before = self._expected(batch), tally.most
            with self._on_runtime():
                actual = agreement.run_file(session, batch, self._input_grids)
            if tally.samples < _FLOAT_SAMPLES:
                with evaluating(self._model), np.errstate(all="ignore"):
                    distance.add(native(self._model, tuple(batch)), actual)
            tally.add(samples, actual, expected)
            worst = batch if tally.most > before else worst
        return Export(
            path=path,
            bytes=len(content),
            runtime=self._format.RUNTIME,
            samples=tally.samples,
            max_lsb=tally.most,
            mean_lsb=tally.mean,
            identical=tally.identical,
            changed=tally.changed,
            agrees=tally.agrees,
            first_difference=None if tally.agrees or worst is None else self._first_difference(worst),
            inputs=session.inputs,
            outputs=session.outputs,
            float_sqnr_db=distance.decibels,
            has_class_scores=agreement.has_class_scores(self._resolved.graph),
        )

    @contextlib.contextmanager
    def _on_runtime(self) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except Exception as error:  # each runtime has its own exception types
            raise InvalidValue(
                f"{self._format.RUNTIME} could not run the file, so it was not written: {str(error).strip():.600} "
                "Change the node that it names, or use the other format."
            ) from error

    def _expected(self, batch: Batch) -> list[Array]:
        if self._program is not None:
            with recording(False):
                return trees.leaves(self._program(*batch))
        with evaluating(self._model):
            return list(map(to_numpy, trees.leaves(self._model(*native(self._model, tuple(batch))))))

    def _first_difference(self, batch: Batch) -> str | None:
        """The first node that differs from the model, found by exporting a file with every node as an output."""
        expected = self._by_node(batch)
        nodes = [node for node in self._resolved.nodes if node.name in expected]
        results = [node.results[0] for node in nodes]
        with self._on_runtime():
            session = self._format.open_session(self._format.write(self._resolved, self._sizes, "float", results))
            actual = agreement.run_file(session, batch, self._input_grids)
        names = [node.name for node in nodes]
        return agreement.first_differing(names, actual, [expected[x] for x in names], map(self._grids.get, results))

    def _by_node(self, batch: Batch) -> dict[str, Array]:
        seen: dict[str, Array] = {}
        if self._program is not None:
            with recording(True):
                self._program(*batch)
            for step in self._program.steps:
                value, codes = self._program.values[step.outputs[0]], self._program.records[step.name]["output_0"]
                seen[step.name] = (codes.astype(np.float32) - value.zero_point) * np.float32(value.scale or 1)
            return seen
        with evaluating(self._model):
            steps = Cursor.start(self._model, native(self._model, tuple(batch))).steps()
            return {cursor.node: to_numpy(trees.leaves(cursor.result)[0]) for cursor in steps}
