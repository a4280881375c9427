"""Applying a `Config` to a graph."""

import dataclasses
import re
import warnings
from collections.abc import Iterable, Sequence

from ..ir.graph import Graph
from ..ir.model import Model
from ..ir.names import names_of
from ..ir.operations import OPERATIONS
from ..nn.quantizer_factory import make_quantizer, spec_if_plain
from ..passes import placement
from ..passes.blocks import with_narrowing
from ..passes.conventions import Conventions
from ..passes.product_inputs import is_float_format, with_offers
from ..targets.catalog import target_named
from ..targets.programs import check_runs
from .config import Config, Rules, as_data, check_matches, defaults_of, matches, overrides_for, rules_of


def with_config(traced: Model, config: Config, carried: dict[str, str]) -> Model:
    """Place the config's quantizers in a float graph. `carried` is as for `place_quantizers`."""
    defaults, rules, target = defaults_of(config), rules_of(config), target_named(config.target)
    conventions = Conventions() if target is None else target.conventions
    wide = conventions.wide_values(traced.graph, conventions.adapted(spec_if_plain(defaults["activations"])))
    traced = with_narrowing(traced, wide) if wide else traced
    has_floats = any(is_float_format(spec_if_plain(x.get("activations"))) for x in (defaults, *(x for _, x in rules)))
    traced, offers = with_offers(traced) if has_floats else (traced, set())
    names = sorted({name for group in names_of(traced.graph).values() for name in group})
    rules = [(_once_inside(pattern, traced.graph), settings) for pattern, settings in rules]
    for pattern, _ in rules:
        check_matches(pattern, names, "The override")

    def choose(names: Sequence[str]) -> placement.Choice:
        settings = overrides_for(names, rules)
        chosen = {key: spec_if_plain(value) for key, value in (defaults | settings).items()}
        chosen["activations"] = conventions.adapted(chosen["activations"])
        return placement.Choice(**chosen, overridden="activations" in settings)

    placed = placement.place_quantizers(traced, choose, carried, make_quantizer, conventions, wide, offers)
    settings = as_data(config)
    placed = placed.with_graph(freeze_bn_delay=settings["freeze_bn_delay"], target=config.target)
    check_runs(placed)
    return dataclasses.replace(placed, config=settings)


def _once_inside(pattern: str, graph: Graph) -> str:
    """The layer, if the pattern names one of the nodes that earlier releases unrolled it to. Else the pattern."""
    for node in (node for node in graph.nodes if node.operation.was_unrolled):
        inner = rf"{re.escape(node.module + '.' * bool(node.module))}(cell\.)?(cell|{'|'.join(OPERATIONS)})?(_[0-9]+)?"
        if re.fullmatch(inner, pattern) or re.fullmatch(rf"({re.escape(node.module)}|transpose)(_[0-9]+)?", pattern):
            names = names_of(graph)
            is_current = any(pattern in names[name] for name in graph.activations())
            return pattern if is_current else node.name
    return pattern


def warn_of_idle_overrides(rules: Rules, with_weights: Iterable[str]) -> None:
    """Warn of overrides that set `weights`, but match none of the names of what has weights."""
    names = list(with_weights)
    for pattern, settings in rules:
        is_all_float = str(settings.get("weights")) == str(settings.get("activations")) == "float"
        if "weights" in settings and not is_all_float and not matches(pattern, names):
            warnings.warn(
                f"The override {pattern!r} sets 'weights', but nothing that it matches has weights to quantize, so "
                "that has no effect. Name a layer that mq.summary shows with weights, or set 'activations'.",
                stacklevel=3,
            )
