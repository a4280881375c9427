"""Finding a batch size at which a model does something else than its graph, which takes every batch size."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import TypeAlias

from ..._base import Error
from ...passes.generalize import CannotTake, Mismatch
from ..size_watch import SizeWatch
from ..tracer import Trace, merged
from .judge import MOST_TRACED, Judge

TraceBatch: TypeAlias = Callable[[int, SizeWatch | None], Trace]

# A size that was not followed is tried at up to `_FAR`. A comparison that turns beyond `_LARGEST` guards an overflow.
_FAR, _LARGEST = 1024, 2**16
# The two batch sizes whose decisions are compared.
_NEAR, _FURTHER = 3, 5


def batch_dependence(firsts: Mapping[bool, Trace], trace: Callable[[bool, int, SizeWatch | None], Trace]) -> list[str]:
    """What a graph lacks at other batch sizes, in words.

    Args:
        firsts: The example's trace on a batch of two, by whether it was made in training mode.
        trace: Takes the mode, the batch size and a watch.
    """
    searched = []
    for training, first in firsts.items():
        trace_batch, watch, second = functools.partial(trace, training), SizeWatch(first.shapes), None
        with contextlib.suppress(Error):  # watching may disturb a model
            second = trace_batch(_NEAR, watch)
        watch.was_read |= second is None
        if (watch.was_read or watch.decisions) and (watch.was_read, watch.decisions) not in searched:
            searched.append((watch.was_read, watch.decisions))
            if finding := _finding(first, second, watch, trace_batch):
                return [
                    f"its dependence on the batch size ({finding}, but the graph always runs those of a batch of 2)"
                ]
    return []


def _finding(first: Trace, second: Trace | None, watch: SizeWatch, trace_batch: TraceBatch) -> str | None:
    most = max(2 * MOST_TRACED // max(*map(math.prod, first.shapes.values()), 1), _FURTHER)
    far = min(_FAR, 2 ** (max(most // 4, 4).bit_length() - 1))
    suspects, batch = list(_suspects(first, watch, trace_batch, far)), _NEAR
    try:
        traces = [first, second or trace_batch(batch, None)]
        judge = Judge(merged(traces), traces, lambda shapes, watch: trace_batch(2, watch))
        for batch in sorted({size for size, _ in suspects if 1 <= size <= most} - {2, _NEAR}):
            with contextlib.suppress(CannotTake):  # the model itself has no result there
                if not judge.matches(trace_batch(batch, None), judge.example, batch):
                    raise Mismatch(None)
    except (Error, Mismatch):
        return f"it runs other operations on a batch of {batch}"
    untried = [size for size, is_telling in suspects if is_telling and most < size <= _LARGEST]
    return f"it may run other operations near a batch of {min(untried)}" if untried else None


def _suspects(first: Trace, near: SizeWatch, trace_batch: TraceBatch, far: int) -> Iterator[tuple[int, bool]]:
    """The batch sizes to try, each with whether it suggests a branch even if it is too large to try."""
    further = SizeWatch(first.shapes)
    if any(decision.kind != "unknown" for decision in near.decisions.values()):
        with contextlib.suppress(Error):
            trace_batch(_FURTHER, further)
    if near.was_read or any(decision.kind in ("unknown", "division") for decision in near.decisions.values()):
        yield from ((1, False), (far, False))
    for key, decision in near.decisions.items():
        if decision.kind == "unknown":
            continue
        slope = (further.decisions.get(key, decision).value - decision.value) / (_FURTHER - _NEAR)
        if key not in further.decisions:
            yield _FURTHER, False
        elif slope and math.isfinite(slope) and decision.kind == "division":
            yield Fraction(slope).limit_denominator(_LARGEST).denominator, False
        elif slope and math.isfinite(slope):
            turn, is_order = round(_NEAR - decision.value / slope), decision.kind == "order"
            beyond = turn + 1 if turn > 2 else turn - 1  # on the side away from the traced batches
            yield from ((size, is_order or key in near.own) for size in ((turn, beyond) if is_order else (turn,)))
