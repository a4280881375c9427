"""From a float model to one that trains with quantization."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ..errors import InvalidType
from ..graph import placement
from ..graph.model import GraphModel
from ..graph.trace import build, capture
from .config import Config, as_data, check_matches, defaults_of, matches, rules_of


def quantize(model: Any, config: Config | None = None, *, example: Any) -> GraphModel:
    """Trace a model, fold its BatchNorms, and put quantizers where an integer runtime has them.

    The result is a new model in the same mode, with copies of the weights. Quantizers written into
    `model` are kept, and those that an earlier config made are replaced.

    Args:
        example: An input array, or a tuple of them, batch first. Only shapes and dtypes matter.
    """
    config = Config() if config is None else config
    if not isinstance(config, Config):
        raise InvalidType(f"quantize takes an mq.Config, but got {config!r:.80}. Write mq.Config(weights=...).")
    parts = placement.without_config(capture(model, example))
    defaults, rules = defaults_of(config), rules_of(config)
    names = sorted({name for group in placement.names_of(parts.graph).values() for name in group})
    for pattern, _ in rules:
        check_matches(pattern, names, "The override")

    def choose(names: Sequence[str]) -> placement.Choice:
        settings: dict[str, Any] = {}
        for pattern, changes in rules:
            if matches(pattern, names):
                settings |= changes
        return placement.Choice(**(defaults | settings), named="activations" in settings)

    parts = placement.place(parts, choose)
    data = as_data(config)
    graph = dataclasses.replace(parts.graph, freeze_bn_delay=data["freeze_bn_delay"])
    return build(dataclasses.replace(parts, graph=graph, config=data), like=model)
