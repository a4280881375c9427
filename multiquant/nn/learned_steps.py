"""A learned step size suits only the weights and the number of bits that it was found for."""

import contextlib
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .._base import AccuracyWarning, quote_names
from .._base.fingerprints import fingerprint
from ..backend_api import selection, to_numpy
from ..ir.names import join
from ..quant.refinement import WEIGHT_OFFSET
from ..quant.state import UNSEEN

Modules = Mapping[str, Any]
_ATTRIBUTE = "_multiquant_codes"
_codes_by_id: dict[int, int] = {}


def _codes_of(module: Any) -> int | None:
    """How many codes a quantizer with a learned step size has. None for any other module."""
    scheme = vars(module).get("_scheme")
    return int(scheme.qmax - scheme.qmin + 1) if "step" in vars(module).get("_stored", ()) and scheme else None


def mark_entry(module: Any, entries: Mapping[str, Any], prefix: str, is_lasting: bool = False) -> None:
    """Note on a step size in a state dict how many codes it is for. A lasting note is one that `torch.save` keeps."""
    if (codes := _codes_of(module)) is None or (entry := entries.get(prefix + "step")) is None:
        return
    if is_lasting:
        setattr(entry, _ATTRIBUTE, codes)
    elif id(entry) not in _codes_by_id:
        _codes_by_id[id(entry)] = codes
        weakref.finalize(entry, _codes_by_id.pop, id(entry))


def _are_other_bits(entry: Any, codes: int) -> bool:
    saved = getattr(entry, _ATTRIBUTE, _codes_by_id.get(id(entry), codes))
    return bool(abs(saved - codes) > 1)  # `/full` adds one code, and changes the range little


@contextlib.contextmanager
def ready_for(modules: Modules, state: Mapping[str, Any]) -> Iterator[None]:
    """A block for loading `state`. An untrained layer that gets a weight without a step size searches again."""
    codes = {path: count for path, module in modules.items() if (count := _codes_of(module))}
    if others := [path for path in codes if _are_other_bits(state.get(join(path, "step")), codes[path])]:
        fix = "refine" if any(join(path, WEIGHT_OFFSET) in state for path in codes) else "calibrate"
        warnings.warn(
            f"The state has step sizes for another number of bits at {quote_names(others, 3)}, so the ranges there "
            f"are too narrow or too wide for this model. Call mq.{fix}(model, inputs) after loading it.",
            AccuracyWarning,
            stacklevel=6,
        )
    stale = [
        getattr(layer, site.slot)
        for path, layer in modules.items()
        for site in vars(layer).get("_sites") or ()
        if site.position is None and join(path, site.slot) in codes and join(path, site.name) in state
        if join(path, f"{site.slot}.step") not in state and _has_first_step(getattr(layer, site.slot))
    ]
    with contextlib.ExitStack() as undo:
        for quantizer in stale:
            undo.callback(_set_seen, quantizer, to_numpy(quantizer.seen))
            _set_seen(quantizer, np.array(UNSEEN, np.float32))
        yield
        undo.pop_all()


def note_first_step(quantizer: Any) -> None:
    """Remember the step size that `quantize_layers` has found, to tell it from a trained or a loaded one."""
    quantizer._first_step = fingerprint([to_numpy(quantizer.step)])


def _has_first_step(quantizer: Any) -> bool:
    return not quantizer._held and getattr(quantizer, "_first_step", None) == fingerprint([to_numpy(quantizer.step)])


def _set_seen(quantizer: Any, value: Any) -> None:
    runtime = selection.runtime()
    runtime.write(quantizer.seen, runtime.tensor(value, quantizer.seen))
