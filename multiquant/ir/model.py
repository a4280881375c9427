"""A graph with its state: the plain value that passes take and return."""

import dataclasses
from typing import Any

from ..backend_api import Array
from .graph import Graph


@dataclasses.dataclass(frozen=True)
class Model:
    """A whole model as data. It needs no backend; `simulate.GraphModel` makes a module of it.

    Attributes:
        values: Every variable as a NumPy array, by dotted name. A quantizer without an entry gets its initial state.
        custom_quantizers: The modules of quantizers that users wrote, by path. Passes leave them unchanged.
        config: The `Config` that placed the quantizers, as JSON data.
    """

    graph: Graph
    values: dict[str, Array]
    custom_quantizers: dict[str, Any] = dataclasses.field(default_factory=dict)
    config: dict[str, Any] | None = None

    def with_graph(self, **changes: Any) -> "Model":
        return dataclasses.replace(self, graph=dataclasses.replace(self.graph, **changes))
