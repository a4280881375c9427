"""The training loop."""

import functools
import itertools
import math
import os
import warnings
from collections.abc import Callable
from typing import Any

from .. import optim, workers
from .._base import AccuracyWarning, InvalidType, InvalidValue, as_path, checks, paths, rng
from .._base.interrupts import Interrupts
from .._base.progress import progress_bar
from ..backend_api import Function
from ..frontends.call_signature import call
from ..inference.batches import Batches
from ..inference.predict import native
from ..inference.scoring import Objective
from ..nn import state, tied_tables
from . import collectives, replicas, resuming
from .logbook import Logbook
from .parallel_trainer import ParallelTrainer
from .resuming import History, Position
from .sharding import Shard
from .stalled_ranges import check_stalled
from .trainer import Trainer

_SCHEDULES: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "constant": lambda progress: 1.0,
}


def fit(
    model: Any,
    data: Any,
    *,
    epochs: int = 1,
    batch_size: int = 128,
    lr: float = 1e-3,
    optimizer: str | optim.Optimizer = "adam",
    schedule: str | Callable[[float], float] = "cosine",
    loss: Function | None = None,
    validation: Any = None,
    seed: int | None = None,
    callback: Callable[[History], Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> History:
    """Train a model in place, and return lists by epoch of `loss` and `accuracy`.

    With `validation` there are `val_loss` and `val_accuracy` too. The accuracies are left out if
    the labels are not classes. The model ends in the mode that it had.

    Under torchrun, msrun or TF_CONFIG, all workers call it and train one model together, each on
    `batch_size` samples a step. They end with the same state and history: see docs/workers.md.

    Args:
        data: `(inputs, labels)`, which is shuffled for each epoch, or a re-iterable of such batches. The inputs
            are an array, a tuple of arrays, or a dict of them (which is passed as keywords).
        lr: The rate for an optimizer given by name. An instance has its own.
        optimizer: "adam", "sgd", or an instance from `mq.optim` for this model.
        schedule: "cosine", "constant", or a function from progress in 0..1 to a factor for the rate.
        loss: A function of `(outputs, labels)`. The default is cross-entropy, of probabilities if
            the model ends in a softmax.
        seed: Fixes the shuffling. None follows `mq.seed`.
        callback: Gets the history after each epoch, and stops training by returning true.
        checkpoint: A file that is written after each epoch and at Ctrl-C. If it exists, training
            resumes from it, on any backend, until `epochs` are done in all.
        log_dir: A folder for TensorBoard events: figures, ranges, and histograms of quantized values.
        progress: Whether to draw a bar. There is none if standard error is not a terminal.
    """
    collectives.connect()
    model = workers.engine().unwrapped(model)
    with collectives.together():
        state.check_model(model)
        epochs = checks.whole(epochs, "epochs")
        factor = _schedule(schedule)
        if callback is not None and not callable(callback):
            raise InvalidType(f"callback must be a function of the history, but got {callback!r:.80}.")
        path = None if checkpoint is None or workers.index() > 0 else as_path(checkpoint)
        folder = None if log_dir is None or workers.index() > 0 else paths.as_folder(log_dir)
        batched = functools.partial(Batches, model, batch_size=batch_size, labelled=True, passes=epochs, keywords=True)
        batches = batched(data, what="data")
        held_out = None if validation is None else batched(validation, what="validation")
        seed = rng.new_stream() if seed is None else checks.whole(seed, "seed", minimum=0)
        len(batches)  # counting makes a one-shot iterator safe to peek at
        state.build_pending(model, lambda: call(model, native(model, next(iter(batches))[0])))
        tied_tables.end_broken_ties(state.modules(model))
        optimizer, interrupts = _optimizer(model, optimizer, lr), Interrupts()
        kind = Trainer if workers.count() == 1 else ParallelTrainer
        trainer = kind(model, optimizer, Objective(model, loss), interrupts)
        if held_out is not None and len(held_out):
            trainer.check(first := next(iter(held_out)), (held_out.arrays or first)[1])
        trainer.check(first := next(iter(batches)), (batches.arrays or first)[1])
        log = Logbook(folder, model, first[0])
    replicas.check_alike(model, optimizer, epochs)
    training, checking = Shard(batches, data), Shard(held_out, validation)
    steps = training.steps
    at = Position(seed, steps, first_marks=resuming.marks_of(model))
    first_rate = optimizer.lr
    with collectives.together():
        if path is not None:
            at = resuming.resume(path, model, optimizer, at, epochs)
    at = resuming.follow_first(model, optimizer, at)
    replicas.follow_first(model, optimizer)

    def save() -> None:
        if path is not None:
            at.lr_factor, at.marks = optimizer.lr / first_rate if first_rate else 1.0, resuming.marks_of(model)
            resuming.save(path, model, optimizer, at)

    def train_epoch(advance: Callable[[str, dict[str, float]], None]) -> None:
        for batch in itertools.islice(training.epoch(at.seed, at.epoch), at.step, None):
            done = (at.epoch + min(at.step / max(steps, 1), 1.0)) / epochs
            rate = checks.real(factor(done), f"The schedule's factor at {done:g}")
            with interrupts.deferred():
                trainer.step(batch, rate, f"step {at.step + 1} of epoch {at.epoch + 1}", at.tally)
                at.step, trainer.is_midway = at.step + 1, False
            advance(f"epoch {at.epoch + 1}/{epochs}", at.tally.means())
            log.within_epoch(at.epoch * steps + at.step, at.tally.means())

    def end_epoch() -> bool:
        """Whether to stop."""
        checked = checking.figures(model, trainer.objective)
        figures = at.tally.means() | {f"val_{name}": figure for name, figure in checked.items()}
        at.end_epoch(figures)
        with collectives.together():
            save()
            log.end_epoch(at.epoch * steps, figures)
        before = optimizer.lr, resuming.marks_of(model)
        with collectives.together():
            stop = callback is not None and bool(callback(at.lists()))
        replicas.follow_first(model, optimizer)
        with collectives.together():
            if before != (optimizer.lr, resuming.marks_of(model)):
                save()
        return any(collectives.everyones(stop))

    bar = progress_bar(epochs * steps, at.epoch * steps + at.step, progress and workers.index() == 0)
    try:
        with log, training.interruptible(interrupts), bar as advance:
            while at.epoch < epochs:
                with trainer.epoch():
                    train_epoch(advance)
                if end_epoch():
                    break
    except KeyboardInterrupt:
        with interrupts.deferred():
            if not trainer.is_midway:  # as it can be if a signal handler of the user's has raised
                save()
        raise
    if workers.index() == 0 and (problem := check_stalled(model, first, at.epoch * steps)):
        warnings.warn(problem, AccuracyWarning, stacklevel=2)
    return at.lists()


def _schedule(schedule: Any) -> Callable[[float], float]:
    if callable(schedule):
        return schedule
    if not isinstance(schedule, str) or schedule.lower() not in _SCHEDULES:
        raise InvalidValue(
            f"schedule must be 'cosine', 'constant' or a function of progress, but got {schedule!r:.80}."
        )
    return _SCHEDULES[schedule.lower()]


def _optimizer(model: Any, optimizer: Any, lr: float) -> optim.Optimizer:
    if isinstance(optimizer, str) and optimizer.lower() in ("adam", "sgd"):
        return optim.Adam(model, lr, relative_steps=True) if optimizer.lower() == "adam" else optim.SGD(model, lr)
    if not isinstance(optimizer, optim.Optimizer):
        raise InvalidValue(
            f"optimizer must be 'adam', 'sgd' or an instance from mq.optim, but got {optimizer!r:.80}. "
            "A framework's own optimizer goes in that framework's own loop."
        )
    own = state.variables(model)
    stale = {name for name, variable in optimizer._parameters.items() if own.get(name) is not variable}
    if stale & optimizer._decayed or stale == optimizer._parameters.keys():  # a load may replace only quantizers
        raise InvalidValue("This optimizer was made for another model. Make it from this one, after mq.quantize.")
    optimizer._follow(model)
    return optimizer
