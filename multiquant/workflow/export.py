"""`mq.export`: writing an ONNX, TFLite or C file, after it has been checked on its runtime."""

import itertools
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._base import AccuracyWarning, InvalidValue, atomic
from ..accuracy.distance import FloatDistance
from ..inference.batches import Batches
from ..targets import agreement, c
from ..targets.agreement import Batch, Export
from ..targets.catalog import target_named
from ..targets.file_formats import Request, format_for, implied_target
from ..targets.interface import interface_for
from ..targets.programs import fitted, own_target
from ..targets.sizes import Sizes
from . import export_folder
from .convert import resolved_graph
from .export_check import ExportCheck

_BATCH_SIZE, _VALUES_AT_ONCE = 128, 2**21


def export(
    model: Any,
    path: str | os.PathLike[str],
    *,
    check: Any = None,
    io: str = "float",
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    target: str | None = None,
    names: Mapping[str, str] | None = None,
    layout: str | None = None,
) -> Export:
    """Write an .onnx, .tflite or .c file, run it on its runtime, and report how well it matches the model.

    The report also gives the file's distance from the float model, its speed, and notes on where it will not do well.
    A poor match gives a warning. If the export fails, nothing is written, and an existing file is left unchanged.
    C code comes with a header, which has the same name and the ending .h.

    Args:
        check: Inputs to compare on, in the form that `predict` takes. By default, random values in the input ranges.
        io: "float"; or "int8", "uint8" or "int16" for a file whose inputs and outputs are integer codes.
            C code always takes and gives codes.
        shapes: Shapes by input name, with None for a dynamic size. By default the example's, with a dynamic batch, or
            with a batch of 1 for a microcontroller.
        target: The runtime that the file is for. By default it is the config's. With "compressed-tensors", `model`
            is a Hugging Face model from `quantize_layers`, and `path` is a folder for `from_pretrained`.
        names: Maps the default names of inputs and outputs to the file's, as in {"input": "mfcc"}.
        layout: "channels_last" makes the file of a channels-first model take and give channels-last tensors. `check`
            and `shapes` stay in the model's layout.
    """
    if isinstance(target, str) and target == export_folder.TARGET:
        unused = {"io": io != "float", "shapes": shapes is not None, "names": bool(names), "layout": bool(layout)}
        return export_folder.export_folder(model, path, check, unused)
    place, asked = atomic.check_writable(path), target_named(target)
    format_for(place, asked)  # before the work
    places = [place, c.header_beside(place)] if implied_target(place) else [place]
    resolved = resolved_graph(model, "mq.export")
    chosen = asked or own_target(resolved.graph) or implied_target(place)
    format, interface = format_for(place, chosen), interface_for(resolved.graph, chosen, io, names, layout)
    sizes = Sizes(resolved, shapes, chosen)
    deployed = fitted(resolved, chosen)
    batches = agreement.random_batches(resolved, sizes) if check is None else _fitting(model, check, sizes)
    first = next(batches)
    request = Request(deployed, sizes, resolved.graph.outputs, interface, chosen, place.stem, first[0])
    checker = ExportCheck(model, resolved, request, format)
    written = format.write(request)
    distance = FloatDistance(model, finds_collapses=check is not None)  # random inputs may miss a branch's large values
    try:
        report = checker.run(written, itertools.chain([first], batches), str(path), distance)
    except InvalidValue as error:
        if check is not None or "got the index" not in str(error):
            raise
        raise InvalidValue(f"{error} The indices were drawn at random, so give real inputs as check=.") from None
    if check is None and report.float_sqnr_db is not None:
        report.notes.insert(0, "The samples were random, so the SQNR says little. Give real ones to check.")
    if layout and not interface.orders:
        report.notes.append("No input or output of the model is channels-first, so layout changed nothing.")
    atomic.write_all(dict(zip(places, written.files, strict=True)))
    if collapses := distance.harmful_collapses():
        fix = "Call mq.compare for overrides that keep it."
        warnings.warn(f"The file has lost accuracy. {collapses[0].cause} {fix}", AccuracyWarning, stacklevel=2)
    if not report.samples:
        warnings.warn(f"{report.path!r} has not been checked. {report.notes[0]}", stacklevel=2)
    elif not report.agrees:
        node = report.first_difference
        where = "No single node differs" if node is None else f"The first node that differs is {node!r}"
        warnings.warn(f"The file agrees poorly. {where}. Check its accuracy before you ship it. {report}", stacklevel=2)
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
                    f"check has shape {x.shape} for {name!r}, but must have {shape}. Give it with a batch axis and "
                    "in the model's own layout, or pass shapes= for another size."
                )
            if x.dtype.kind == "f" and np.isnan(x).any():
                raise InvalidValue(f"check holds NaN in {name!r}, which no integer stands for. Clean the data.")
        rows = np.arange(len(inputs[0]))
        cuts = range(fixed, len(rows), fixed) if fixed else [1] * (is_first and len(rows) > 1)
        for part in np.split(rows, cuts):  # a short last batch is filled with repeats
            yield [x[np.resize(part, fixed or len(part))] for x in inputs], len(part)
        is_first = False
