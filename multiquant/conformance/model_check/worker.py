"""What `conformance --model` does in each backend's process. Each function yields messages for the command."""

import math
import traceback
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..._base import Error, InvalidValue
from ...backend_api import selection
from ...nn import state
from ...workflow.save_load import load, save
from ..harness import EAGER, modes, trains
from . import recording
from .building import BadResult, build
from .differences import BOUNDS
from .recording import Finding
from .source import Source

_CHECKPOINT = "model.safetensors"
_LONGEST_ERROR = 400
Message = dict[str, Any]


def record(source: Source, folder: Path) -> Iterator[Message]:
    """Be the reference: record the model, and check that it does the same a second time."""
    for leftover in folder.iterdir():  # of a backend that failed halfway
        leftover.unlink()
    try:
        built = build(source)
    except (Exception, SystemExit) as error:
        yield {"error": _described(error, source), "is_bad_input": True, "is_final": isinstance(error, BadResult)}
        return
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            if built.is_native or _can_be_saved(built.model):
                save(built.model, folder / _CHECKPOINT)
            recording.record(built.model, built.example, folder)
    except Exception as error:
        yield {"error": _described(error, source), "is_bad_input": isinstance(error, InvalidValue), "is_final": False}
        return
    row = _row(built.model, EAGER, folder, source)
    yield {"error": None, "is_native": built.is_native, "row": row, "is_finite": _is_finite(folder)}


def _can_be_saved(model: Any) -> bool:
    return hasattr(model, "_graph") and all(info.spec is not None for info in model._graph.quantizers.values())


def _is_finite(folder: Path) -> bool:
    outputs = (x for found in recording.read_rounds(folder) for key, x in found.whole.items() if key.kind == "outputs")
    return not any(np.isnan(x.array).any() for x in outputs)


def replay(source: Source, folder: Path, is_native: bool, eager: bool, compiled: bool) -> Iterator[Message]:
    """Announce the modes that will run, and then yield a row for each."""
    chosen = [mode for mode in modes() if (eager if mode == EAGER else compiled)]
    yield {"modes": chosen}
    try:
        model = _model(source, folder, is_native)
    except (Exception, SystemExit) as error:
        yield from ({"row": _failed(mode, _described(error, source))} for mode in chosen)
        return
    if model is None:
        yield {"note": "numpy was left out, because it cannot run the function: it has no gradients.", "modes": []}
        return
    if eager and (other := _other_weights(model, folder)):
        yield {
            "note": f"On {selection.backend()}, the function returns other values for {other!r}, as it may if it "
            "trains or draws unseeded numbers. They were replaced by the reference's."
        }
    yield from ({"row": _row(model, mode, folder, source)} for mode in chosen)


def _model(source: Source, folder: Path, is_native: bool) -> Any:
    if is_native:
        return load(folder / _CHECKPOINT)
    try:
        return build(source).model
    except Error as error:
        asked_for_gradients = any(frame.name == "gradients" for frame in traceback.extract_tb(error.__traceback__))
        if trains(selection.backend()) or not asked_for_gradients:
            raise
    return load(folder / _CHECKPOINT) if (folder / _CHECKPOINT).exists() else None


def _other_weights(model: Any, folder: Path) -> str | None:
    """A variable that the function itself makes clearly unlike the reference's."""
    wanted = next(recording.read_rounds(folder)).start
    for name, x in state.state_dict(model).items():
        is_comparable = name in wanted and wanted[name].shape == x.shape and x.dtype.kind == "f"
        if is_comparable and np.linalg.norm(x - wanted[name]) > 0.01 * np.linalg.norm(wanted[name]):
            return name
    return None


def _row(model: Any, mode: str, folder: Path, source: Source) -> Message:
    findings: list[Finding] = []
    problem = None
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            findings.extend(recording.replay(model, mode, folder))
    except Exception as error:
        problem = _described(error, source)
    wrong = [finding for finding in findings if not finding.difference.is_allowed]
    first = min(wrong, key=lambda finding: finding.rank, default=None)
    cells = {kind: _cell([x for x in findings if x.difference.key.kind == kind]) for kind in BOUNDS}
    return {
        "mode": mode,
        **cells,
        "first_difference": first and {"node": first.difference.key.node, "problem": _sentence(first)},
        "error": problem,
    }


def _failed(mode: str, error: str) -> Message:
    return {"mode": mode, **dict.fromkeys(BOUNDS), "first_difference": None, "error": error}


def _cell(findings: Sequence[Finding]) -> Message | None:
    """The largest difference that is out of bounds, or else the largest. The nodes' count before the whole model's."""
    wrong = [x.difference for x in findings if not x.difference.is_allowed]
    chosen = wrong or [x.difference for x in findings]
    largest = max([x.share for x in chosen if x.key.node is not None] or [x.share for x in chosen], default=None)
    return None if largest is None else {"ok": not wrong, "difference": largest if math.isfinite(largest) else None}


def _sentence(finding: Finding) -> str:
    found = finding.difference
    bound = f"{found.allowed:.2g} is allowed" if found.allowed else "the bits should be the same"
    problem = found.mismatch or f"is off by {found.share:.2g} of its size, where {bound}"
    return f"{finding.when}, {found.key.what} {problem}".removeprefix(", ")


def _described(error: BaseException, source: Source) -> str:
    """An error on one line, with the last line of the user's script that it came through."""
    text = " ".join(str(error).split())
    text = text if len(text) <= _LONGEST_ERROR else text[:_LONGEST_ERROR] + " ..."
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(source.file)]
    where = f" ({source.path}, line {lines[-1]})" if lines else ""
    return (text if isinstance(error, Error) else f"{type(error).__name__}: {text}") + where
