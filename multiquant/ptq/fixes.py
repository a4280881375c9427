"""Finding a change of the config that mends a lost accuracy. Each change is tried before it is suggested."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from .._base import Error, rng
from ..accuracy.noise import FAR_OFF, percent
from ..accuracy.overrides import as_overrides
from ..backend_api import Array
from ..config.apply import with_config
from ..config.config import from_data
from ..frontends.trace import build
from ..inference.predict import native
from ..ir.resolved import NotDeployable
from ..nn import refined_state, state
from ..passes.float_graph import remove_quantizers
from ..quant.scheme import Scheme
from ..quant.spec import ROLES
from ..simulate.graph_model import GraphModel
from .ranges import measure_ranges
from .verdict import Verdict, judge

# Keyword arguments of `Config`.
Change = dict[str, Any]
# A trial is calibrated on few samples, so its ranges are narrower than the real ones, and it needs a margin.
_MARGIN = 0.75
_UNTRIED = "Give it more bits, or call mq.compare for the error of each node."


class Fixes:
    def __init__(self, model: GraphModel, batch: tuple[Array, ...], verdict: Verdict) -> None:
        self._model, self._batch, self._verdict, self._graph = model, batch, verdict, model._graph
        self._schemes = [info.scheme for info in self._graph.quantizers.values() if info.scheme]
        self._is_low_bit = any(scheme.bits < 8 for scheme in self._schemes)

    def for_collapses(self) -> str:
        """A sentence with a fix for the verdict's collapses."""
        specs = {collapse.node: collapse.spec for collapse in reversed(self._verdict.collapses)}
        changes = (
            {"overrides": as_overrides(self._graph, {name: {"activations": x} for name, x in choice.items()})}
            for choice in (specs, dict.fromkeys(specs, "float"))
        )
        # If other nodes do harm too, the next calibration will name them.
        fix = self._first_to_work([*changes, *self._everywhere(ROLES[1:])], FAR_OFF) or _UNTRIED
        return f"{fix} To stay at 8 bits, scale the parts to similar sizes, or return them as separate outputs."

    def for_errors(self, nodes: Mapping[str, Sequence[str]], roles: Sequence[str]) -> str:
        """A sentence with a fix, for these roles at some `nodes`, or else for `roles` throughout."""
        local = (
            {name: {role: self._spec(role, bits, "/minmax") for role in blamed} for name, blamed in nodes.items()}
            for bits in ((8, 16, 32) if nodes else ())
        )
        changes = [{"overrides": as_overrides(self._graph, specs)} for specs in local]
        changes = [*changes[:2], *self._everywhere(roles), *changes[2:], *self._everywhere(ROLES)]
        fix = self._first_to_work(changes, _MARGIN * FAR_OFF) or _UNTRIED
        return " ".join(filter(None, [fix, without_more_bits(self._model, "weights" in roles, self._is_low_bit)]))

    def for_outliers(self) -> str | None:
        """A sentence with a fix, if the outliers alone are to blame. The batch has none of them."""
        with rng.unchanged():
            trial = build(self._model._as_data(), like=self._model).eval()
        error = self._error_left(trial)
        return f"Calibrate without them, which leaves an error of {percent(error)}." if error < FAR_OFF else None

    def _error_left(self, trial: GraphModel) -> float:
        measure_ranges(trial, [(self._batch, None)])
        verdict = judge(trial, native(trial, self._batch), self._verdict.expected)
        return math.inf if verdict.collapses else verdict.noise.relative_error

    def _spec(self, role: str, bits: int, rule: str = "") -> str:
        pow2 = "/pow2" * any(scheme.pow2 for scheme in self._schemes)
        return "float" if bits > 16 else (f"int{bits}/channel" if role == "weights" else f"uint{bits}{rule}") + pow2

    def _everywhere(self, roles: Sequence[str]) -> Iterator[Change]:
        for bits in (8, 16):
            yield {role: self._spec(role, bits) for role in roles}

    def _first_to_work(self, changes: Iterable[Change], most: float) -> str | None:
        data = self._model._as_data()
        try:
            config = from_data(data.config) if data.config else None
        except Error:  # it had custom quantizers
            config = None
        if config is None:
            return None
        traced, tried = remove_quantizers(data), [_roundings(self._graph.quantizers)]
        for change in changes:
            overrides = dict(config.overrides or {})
            for pattern, specs in change.get("overrides", {}).items():
                overrides[pattern] = overrides.pop(pattern, {}) | specs
            settings: Change = change | {"overrides": overrides}
            with rng.unchanged():
                try:
                    placed = with_config(traced, dataclasses.replace(config, **settings), {})
                except NotDeployable:  # on the config's target
                    continue
                if _roundings(placed.graph.quantizers) in tried:
                    continue
                tried.append(_roundings(placed.graph.quantizers))
                trial = build(placed, like=self._model).eval()
            try:
                error = self._error_left(trial)
            except Error:  # as when the change rounds an embedding's indices
                continue
            if error < most:
                return f"{_advice(change)}, which leaves an error of {percent(error)}."
        return None


def without_more_bits(model: Any, blames_weights: bool, is_low_bit: bool) -> str:
    """A sentence on how to keep the bit widths, or "" if nothing is likely to help."""
    is_refined = bool(refined_state.refined(state.modules(model)))
    if blames_weights and not is_refined:
        return "To keep the bit widths, call mq.refine in place of mq.calibrate, or fine-tune with mq.fit."
    if blames_weights and is_low_bit and isinstance(model, GraphModel):
        return "To keep the size, let mq.search move bits to the layers that need them, or fine-tune with mq.fit."
    return "To keep the low bit widths, fine-tune with mq.fit instead." * is_low_bit


def _roundings(quantizers: Mapping[str, Any]) -> dict[str, Scheme | None]:
    """The schemes without the rules that calibrate alike, to tell whether a change changes anything."""

    def plain(scheme: Scheme | None) -> Scheme | None:
        is_running = scheme is not None and scheme.range_update == "running"
        return dataclasses.replace(scheme, rule="", rule_args=()) if scheme and is_running else scheme

    return {path: plain(info.scheme) for path, info in quantizers.items()}


def _advice(change: Change) -> str:
    if "overrides" in change:
        return f"Quantize again with overrides={change['overrides']!r} added to the config"
    return f"Quantize again with {', '.join(f'{key}={value!r}' for key, value in change.items())} in the config"
