"""Where a run of `fit` stands, and its way into and out of a checkpoint."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from .. import workers
from .._base import InvalidValue, atomic, paths, quote_names
from ..backend_api import Variable, selection, to_numpy
from ..inference.scoring import Tally
from ..ir import checkpoint, codec
from ..nn import state
from ..nn.module import RUNTIME
from ..optim import Optimizer
from ..quant import draws
from ..simulate.graph_model import GraphModel
from ..workflow.save_load import in_saved_form, restore, snapshot
from . import collectives

History = dict[str, list[float]]


@dataclasses.dataclass
class Position:
    seed: int
    steps_per_epoch: int
    epoch: int = 0  # how many are complete
    step: int = 0  # how many batches of the next one are done
    tally: Tally = dataclasses.field(default_factory=Tally)
    history: dict[str, tuple[float, ...]] = dataclasses.field(default_factory=dict)
    # What callbacks have changed: the factor on the rate, and the marks of `freeze` at the start and now.
    lr_factor: float = 1.0
    first_marks: tuple[tuple[str, ...], ...] = ()
    marks: tuple[tuple[str, ...], ...] = ()

    def end_epoch(self, figures: dict[str, float]) -> None:
        history = self.history | {name: (*self.history.get(name, ()), figure) for name, figure in figures.items()}
        # One statement, which an interrupt cannot leave half done.
        vars(self).update(epoch=self.epoch + 1, step=0, tally=Tally(), history=history)

    def lists(self) -> History:
        return {name: list(values) for name, values in self.history.items()}


def follow_first(model: Any, optimizer: Optimizer, position: Position) -> Position:
    """Take the first worker's position, and its graph, which may have come from the checkpoint."""
    if workers.count() == 1:
        return position
    run, graph = collectives.first(codec.encode([position, getattr(model, "_graph", None)]))
    first = graph and codec.decode(graph)
    with model._switched_to(first) if first and first.revision != model._graph.revision else contextlib.nullcontext():
        optimizer._follow(model)  # always, since it also orders the state as the worker that resumed has it
    return codec.read(Position, run, "run")


def marks_of(model: Any) -> tuple[tuple[str, ...], ...]:
    return tuple(sorted(state.frozen(model))), tuple(sorted(state.held(model)))


def draws_counter() -> Variable:
    return getattr(draws, f"{selection.backend()}_counter")


def run_state(optimizer: Optimizer) -> dict[str, Any]:
    return optimizer._state | {"draws": draws_counter()}


def _as_checkpoint(model: Any, optimizer: Optimizer, position: Position) -> checkpoint.Checkpoint:
    arrays = {name: to_numpy(variable) for name, variable in run_state(optimizer).items()}
    return dataclasses.replace(snapshot(model), run=codec.encode(position), run_state=arrays)


def save(path: Path, model: Any, optimizer: Optimizer, position: Position) -> None:
    saved = _as_checkpoint(model, optimizer, position)
    if spoilt := [name for name in state.parameters(model) if not np.isfinite(saved.state[name]).all()]:
        raise InvalidValue(
            f"Training has made {quote_names(spoilt)} NaN or infinite, so {str(path)!r} was left as it was. Lower lr."
        )
    checkpoint.write(saved, path)


def _slot_key(key: str, new_path: Callable[[str], str]) -> str:
    slot, dot, variable = key.partition(".")
    return slot + dot + new_path(variable)


def resume(path: Path, model: Any, optimizer: Optimizer, fresh: Position, epochs: int) -> Position:
    """Load what an earlier run left at `path`, if anything.

    If the file does not fit, or the rest of the run could not be saved there, this raises and changes nothing.
    """
    name, advice = repr(str(path)), "Give another path, or delete the file to start again."
    if paths.mode_of(path) is None:
        atomic.check_writable(path, len(checkpoint.as_bytes(_as_checkpoint(model, optimizer, fresh))))
        return fresh
    saved = checkpoint.read(path)
    if saved.run is None:
        raise InvalidValue(f"{name} was written by mq.save, so it has no run to resume. {advice}")
    try:
        position: Position = codec.read(Position, saved.run, "its run")
    except InvalidValue as error:
        raise InvalidValue(f"{name} is damaged: {error}. {advice}") from None
    config = model._config if isinstance(model, GraphModel) else None
    if saved.config != config:
        keys = [key for key in config or () if saved.config and config and saved.config.get(key) != config[key]]
        detail = "".join(f" Its {key} is {saved.config[key]!r:.80}." for key in keys[:1] if saved.config)
        raise InvalidValue(f"{name} was made with another config.{detail} {advice}")
    if position.step and position.steps_per_epoch != fresh.steps_per_epoch:
        raise InvalidValue(
            f"{name} stopped within an epoch of {position.steps_per_epoch} batches, but this data has "
            f"{fresh.steps_per_epoch}. Pass the same data and batch_size, to as many workers."
        )
    if {key.partition(".")[0] for key in saved.run_state} != {key.partition(".")[0] for key in run_state(optimizer)}:
        raise InvalidValue(f"{name} was made with another kind of optimizer. {advice}")
    if position.epoch < epochs:
        atomic.check_writable(path, path.stat().st_size)
    try:
        with in_saved_form(model, saved):
            optimizer._follow(model)
            variables, slots = run_state(optimizer), state.under_merged_names(model, saved.run_state, optimizer._slots)
            before = state.state_dict(model)
            try:
                new_path = restore(model, saved, name)
            except InvalidValue as error:
                raise InvalidValue(
                    f"{str(error).partition('. Build ')[0]}. It is from another model. {advice}"
                ) from None
            slots = {_slot_key(key, new_path): value for key, value in slots.items()}
            if {key: x.shape for key, x in slots.items()} != {key: tuple(x.shape) for key, x in variables.items()}:
                state.load_state_dict(model, before)
                raise InvalidValue(f"{name} is damaged: its optimizer's state does not fit the model. {advice}")
    finally:
        optimizer._follow(model)
    for key, variable in variables.items():
        RUNTIME.write(variable, RUNTIME.tensor(slots[key].astype(to_numpy(variable).dtype), variable))
    optimizer.lr *= position.lr_factor
    first, marks = (
        tuple(tuple(sorted(map(new_path, names))) for names in kinds)
        for kinds in (position.first_marks, position.marks)
    )
    position = dataclasses.replace(position, first_marks=first, marks=marks)
    if len(position.marks) == 2 and marks_of(model) == position.first_marks:  # else the caller has chosen anew
        state.set_frozen(model, *position.marks)
    return dataclasses.replace(position, steps_per_epoch=fresh.steps_per_epoch)
