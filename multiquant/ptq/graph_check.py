"""The check that ends the calibration of a graph model: whether accuracy was lost, where, and why."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._base import quote_names
from ..accuracy.bisection import bisect
from ..accuracy.isolation import Isolation, Prefixes, float_plan, is_part_of_design, outputs_from, start
from ..accuracy.noise import FAR_OFF, noise_of
from ..backend_api import Array, Tensor, to_numpy
from ..inference.predict import native
from ..ir.graph import Node
from ..quant.spec import ROLES
from ..simulate.cursor import Cursor
from ..simulate.graph_model import GraphModel
from .fixes import Fixes
from .samples import Outliers
from .verdict import Verdict, first_not_finite, judge

_MOST_BLAMED, _NOTABLE_SHARE = 3, 0.25


def check_graph(model: GraphModel, batch: tuple[Array, ...], outliers: Outliers | None) -> str | None:
    """The text of a warning, or None if the model is close to its float self on `batch`."""
    graph, inputs = model._graph, native(model, batch)
    if not graph.quantizers or any(node.operation.is_random for node in graph.nodes):
        return None
    verdict = judge(model, inputs)
    # The judged values may be a softmax's masked scores, so the outputs themselves have the last word.
    is_finite = _are_finite(verdict.expected) or _are_finite(outputs_from(start(model, float_plan(graph), inputs)))
    if not is_finite and (node := first_not_finite(model, inputs)):
        return (
            f"The model's outputs are NaN or infinite even in float, starting at {node!r}. Check the inputs and the "
            "weights, or keep that node from making such values, as by clipping before a logarithm."
        )
    if verdict.is_sound:
        return verdict.decisions.warning() if verdict.decisions.are_far_off else None
    fixes = Fixes(model, batch, verdict)
    if outliers is None:
        return _explanation(model, inputs, verdict, fixes)
    cause = outliers.describe(repr(graph.inputs[outliers.input].name))
    if fix := fixes.for_outliers():
        return f"The quantized model is far from the float model: {verdict.noise.describe()}. {cause} {fix}"
    return f"{_explanation(model, inputs, verdict, fixes)} Leave out the outliers too. {cause}"


def _are_finite(outputs: Sequence[Array]) -> bool:
    return all(np.isfinite(y).all() for y in outputs)


def _explanation(model: GraphModel, inputs: Sequence[Tensor], verdict: Verdict, fixes: Fixes) -> str:
    if verdict.collapses:
        return f"{verdict.collapses[0].cause} {fixes.for_collapses()}"
    blame = _Blame(model, inputs, verdict)
    name, roles = next(iter(blame.worst.items()))
    cause = _cause(model, inputs, model._graph.by_name()[name], roles[0])
    others = f" So does {quote_names(list(blame.worst)[1:])}." if len(blame.worst) > 1 else ""
    place = f"{name!r} adds much of it" if blame.is_local else f"Many nodes add to it, among them {name!r}"
    return (
        f"The quantized model is far from the float model: {verdict.noise.describe()}. {place}: {cause}."
        f"{others * blame.is_local} {fixes.for_errors(blame.worst if blame.is_local else {}, blame.roles)}"
    )


class _Blame:
    """Which nodes and roles cause a verdict's error.

    Attributes:
        worst: The nodes that add the most error, worst first, each with the roles to blame, worst first.
        is_local: Whether the model would be sound without the error of those nodes.
        roles: The roles to blame in the model as a whole.
    """

    def __init__(self, model: GraphModel, inputs: Sequence[Tensor], verdict: Verdict) -> None:
        def error(outputs: list[Array]) -> float:
            return noise_of(verdict.expected, outputs, verdict.masks).relative_error

        kept = {path for path, info in verdict.graph.quantizers.items() if is_part_of_design(info)}
        isolation = Isolation(verdict.graph, kept)
        prefixes, names = Prefixes(isolation, model, inputs), list(isolation.roles)
        runs = max(8, 2 * math.ceil(math.log2(len(names) + 1)))
        spans = bisect(len(names), runs, lambda *span: error(prefixes.with_error_of(*span)))
        errors = {span: error(prefixes.with_error_of(*span)) for span in spans}
        singles = {first: errors[first, stop] for first, stop in spans if stop == first + 1}
        self.worst = {}
        for index in _notable(singles)[:_MOST_BLAMED]:
            roles = isolation.roles[names[index]]
            self.worst[names[index]] = _notable({x: error(prefixes.with_error_of_role(index, x)) for x in roles})
        rest = [errors[span] for span in spans if names[span[0]] not in self.worst]
        self.is_local = math.hypot(*rest) < FAR_OFF
        alone = {role: error(outputs_from(start(model, isolation.plans[role,], inputs))) for role in ROLES}
        self.roles = [role for role in ROLES if alone[role] >= min(FAR_OFF, max(alone.values()))]


def _notable(errors: dict[Any, float]) -> list[Any]:
    """The keys of the largest error and of those near it, worst first."""
    least = _NOTABLE_SHARE * min(max(errors.values()), 2 * FAR_OFF)
    return sorted((key for key in errors if errors[key] >= least), key=lambda key: -errors[key])


def _cause(model: GraphModel, inputs: Sequence[Tensor], node: Node, role: str) -> str:
    paths = [node.weight_quant, node.result_quantizer, *node.inner_quant.values()]
    info = next(info for path in paths if (info := model._graph.quantizers.get(path or "")) and info.role == role)
    spec = f"'{info.spec}'" if info.spec else "its custom quantizer"
    if role == "weights" or node.operation.results:
        return f"{spec} is too coarse for its {role}"
    cursor = Cursor.start(model, inputs).before(node.name).step()
    x, y = to_numpy(cursor.unrounded).astype(np.float64), to_numpy(cursor.result)
    errors = (y - x) ** 2
    if errors[(x < y.min()) | (x > y.max())].sum() > errors.sum() / 2 and np.ptp(y) and np.ptp(x) > 1.5 * np.ptp(y):
        return f"{spec} clips its output from {x.min():.3g}..{x.max():.3g} to {y.min():.3g}..{y.max():.3g}"
    peak = np.abs(x).max()
    typical = np.abs(x).reshape(-1, x.shape[-1]).max(0).min() if x.ndim > 1 else peak
    if 0 < 16 * typical < peak:
        return (
            f"one channel of its output reaches {peak:.3g} and another {typical:.3g}, and {spec} has one range for all"
        )
    return f"{spec} is too coarse for its output, which spans {x.min():.3g}..{x.max():.3g}"
