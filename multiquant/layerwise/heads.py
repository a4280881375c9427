"""Output heads and the embeddings that belong to them."""

import dataclasses
import glob
from collections.abc import Iterator, Mapping
from typing import Any

from ..backend_api import QuantizerSite
from ..nn import layer_adapters, state, tied_tables
from ..nn.quantizer import Quantizer
from . import coverage

# With fewer outputs, a layer's size is likely to equal a table's by chance.
_LEAST_VOCABULARY = 1000


@dataclasses.dataclass(frozen=True)
class Matrix:
    path: str
    layer: Any
    site: QuantizerSite

    @property
    def weight(self) -> Any:
        return getattr(self.layer, self.site.name)

    @property
    def quantizer(self) -> Quantizer | None:
        """The one that `quantize_layers` made from a spec."""
        is_placed = any(site.slot == self.site.slot for site in layer_adapters.sites_in_use(self.layer) or ())
        return found if is_placed and type(found := getattr(self.layer, self.site.slot)) is Quantizer else None


def _pairs(modules: Mapping[str, Any]) -> Iterator[tuple[Matrix, Matrix]]:
    """Each embedding, with each dense layer that has one output for each of its rows."""
    tables, dense = list[Matrix](), list[Matrix]()
    for path, module in modules.items():
        if (layer := coverage.describe(module)) is not None and layer.sites and len(layer.sites[0].shape) == 2:
            if len(layer.sites) == 1:
                tables.append(Matrix(path, module, layer.sites[0]))
            elif len(layer.sites) == 2:
                dense.append(Matrix(path, module, layer.sites[0]))
    yield from ((table, head) for table in tables for head in dense if head.site.shape[1] == table.weight.shape[0])


def share_quantizers(modules: Mapping[str, Any]) -> None:
    """Let each embedding borrow the quantizer of a head that is tied to it, if the two have the same spec."""
    for table, head in _pairs(modules):
        own, lent = table.quantizer, head.quantizer
        if table.weight is not head.weight or table.site.layout == head.site.layout or own is None or lent is None:
            continue
        # A delay counts calls, and the optimizers' state of earlier releases has a learned step size for each layer.
        if own._scheme == lent._scheme and not (own.delay or lent.delay or state.parameters(own)):
            tied_tables.give_back(table.layer)
            tied_tables.borrow(table.layer, table.site, lent, head.site)


def vocabulary_layers(modules: Mapping[str, Any]) -> list[Matrix]:
    """A language model's head, followed by its embeddings. The list is empty for any other model."""
    pairs = [(table, head) for table, head in _pairs(modules) if head.site.shape[1] >= _LEAST_VOCABULARY]
    pairs = [
        (table, head)
        for table, head in pairs
        if head.site.shape[1] > 2 * head.site.shape[0] or table.weight is head.weight
    ]
    last = pairs[-1][1] if pairs else None
    return [last, *(table for table, head in pairs if head is last)] if last else []


def overrides_for(layers: list[Matrix], spec: str) -> str:
    return "overrides=" + repr({glob.escape(layer.path): {"weights": spec} for layer in layers})
