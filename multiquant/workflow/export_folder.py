"""`mq.export(model, folder, target="compressed-tensors")`: a folder that Hugging Face's `from_pretrained` reads."""

import os
import warnings
from pathlib import Path
from typing import Any

from .._base import InvalidType, InvalidValue, atomic, quote_names, rng, trees
from ..accuracy.noise import OutputNoise
from ..backend_api import Array, Pretrained, selection, to_numpy
from ..inference.batches import Batches, Inputs, is_array, size_of
from ..inference.predict import evaluating, refusing_unseen_ranges, run
from ..nn import refined_state, rounded_weights, state
from ..ptq.layers_check import approximating_quantizers
from ..ptq.ranges import unrounded
from ..simulate.graph_model import GraphModel
from ..targets.agreement import Export, Tally

TARGET = "compressed-tensors"
_WEIGHT_FILES = ("*.safetensors", "*.safetensors.index.json", "pytorch_model*.bin")


def export_folder(model: Any, path: str | os.PathLike[str], check: Any, unused: dict[str, bool]) -> Export:
    """`unused` tells, for each option of `export` that is for files, whether it was given."""
    state.check_model(model)
    if given := [name for name, is_given in unused.items() if is_given]:
        raise InvalidValue(f"The target {TARGET!r} takes no {quote_names(given)}. Leave that out.")
    if isinstance(model, GraphModel):
        raise InvalidType(
            f"The target {TARGET!r} keeps a model's own layers, and a model from mq.quantize has a graph in their "
            "place. Call mq.quantize_layers, or export to ONNX."
        )
    backend: Pretrained = selection.part("pretrained")
    with atomic.new_files_in(path) as (folder, draft), evaluating(model), rounded_weights.not_kept(), rng.unchanged():
        _check_no_float_model(folder)
        samples = backend.sample_inputs(model) if check is None else check
        batches = None if samples is None else Batches(model, samples, 1, labelled=False, what="check", keywords=True)
        with refusing_unseen_ranges(model):
            notes = backend.write_compressed(model, draft)
        _check_no_other_weights(folder, draft)
        loaded, size = backend.read_compressed(model, draft), sum(file.stat().st_size for file in draft.iterdir())
        tally, noise = Tally([None]), OutputNoise()
        for batch in batches or ():
            actual = _first_output(loaded, batch[0])
            tally.add(size_of(batch), actual, _first_output(model, batch[0]))
            with unrounded(approximating_quantizers(model)):
                noise.add(_first_output(model, batch[0]), actual)
    if check is None:
        notes.insert(0, "The samples were made up, so they say little of its accuracy. Give real ones to check.")
    decibels = noise.decibels if refined_state.has_float_weights(state.modules(model)) else None
    figures = tally.samples, tally.most, tally.mean, tally.identical, tally.changed, tally.agrees
    report = Export(str(path), size, "transformers", *figures, None, [], [], decibels, None, TARGET, notes)
    if not report.samples:
        warnings.warn(f"{report.path!r} loads, but has not been run. Give inputs to check.", stacklevel=3)
    elif not report.agrees:
        warnings.warn(f"The folder agrees poorly. Check its accuracy before you ship it. {report}", stacklevel=3)
    return report


def _first_output(model: Any, inputs: Inputs) -> list[Array]:
    """A loss comes first if the inputs have labels."""
    return [next(to_numpy(y) for y in trees.leaves(run(model, inputs)) if is_array(y) and y.ndim)]


def _check_no_other_weights(folder: Path, draft: Path) -> None:
    others = [file.name for name in _WEIGHT_FILES for file in folder.glob(name) if not (draft / file.name).exists()]
    if others:
        raise InvalidValue(
            f"{str(folder)!r} has other weights ({quote_names(sorted(others), 3)}), which a loader might read in place "
            "of the new ones. Give another folder."
        )


def _check_no_float_model(folder: Path) -> None:
    config = folder / "config.json"
    has_weights = any(any(folder.glob(name)) for name in _WEIGHT_FILES)
    if has_weights and config.is_file() and b'"quantization_config"' not in config.read_bytes():
        raise InvalidValue(f"{str(folder)!r} holds a float model, which the export would replace. Give another folder.")
