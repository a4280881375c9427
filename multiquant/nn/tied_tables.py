"""An embedding whose table is also a dense layer's weight borrows that layer's quantizer.

So the two read the same codes, which a packed file holds once. The quantizer is no child of the embedding, because
some of the frameworks' tools refuse to save a variable under two names.
"""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..backend_api import Layout, QuantizerSite, selection
from ..ir.names import join, scopes_of
from .layer_adapters import backend_layers, sites_in_use, weight_site


def borrow(embedding: Any, own: QuantizerSite, quantizer: Any, lent: QuantizerSite) -> None:
    backend_layers().attach(embedding, {own.slot: None})
    site = dataclasses.replace(own, shape=lent.shape, layout=lent.layout, is_borrowed=True)
    vars(embedding).update({own.slot: quantizer, "_sites": (site,)})


def give_back(layer: Any) -> None:
    """Leave an embedding that borrows without any quantizer."""
    for site in sites_in_use(layer) or ():
        if site.is_borrowed:
            del vars(layer)[site.slot]
            vars(layer)["_sites"] = ()


@contextlib.contextmanager
def as_saved(modules: Mapping[str, Any], names: Iterable[str]) -> Iterator[None]:
    """Give an embedding its own quantizer if saved state has one under these names, as that of earlier releases does.

    If the block raises, the embedding borrows again.
    """
    borrowers = [(path, x, site) for path, x in modules.items() for site in sites_in_use(x) or () if site.is_borrowed]
    scopes = {scope for name in names for scope in scopes_of(str(name))} if borrowers else set()
    changed = []
    try:
        for path, layer, site in borrowers:
            if join(path, site.slot) in scopes:
                changed.append((layer, site, getattr(layer, site.slot)))
                _separate(layer, site)
        if changed:
            backend_layers().finish(modules[""], modules)
        yield
    except BaseException:
        for layer, site, quantizer in changed:
            borrow(layer, site, quantizer, site)
        raise


def _separate(layer: Any, borrowed: QuantizerSite) -> None:
    lent, site, runtime = (
        getattr(layer, borrowed.slot),
        weight_site(layer, borrowed.name, Layout()),
        selection.runtime(),
    )
    own = type(lent)(lent.spec, role="weights", channels=site.shape)
    runtime.move(own, getattr(layer, site.name))
    runtime.set_training(own, lent.training)
    give_back(layer)
    backend_layers().attach(layer, {site.slot: own})
    vars(layer)["_sites"] = (site,)
