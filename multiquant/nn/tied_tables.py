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

_Borrower = tuple[str, Any, QuantizerSite]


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


def as_saved(modules: Mapping[str, Any], names: Iterable[str]) -> contextlib.AbstractContextManager[list[str]]:
    """Give an embedding its own quantizer if saved state has one under these names, as that of earlier releases does.

    If the block raises, the embedding borrows again.
    """
    borrowers = _borrowers(modules)
    scopes = {scope for name in names for scope in scopes_of(str(name))} if borrowers else set()
    return _separated(modules, [x for x in borrowers if join(x[0], x[2].slot) in scopes], lasts=True)


def apart_from_absent_heads(modules: Mapping[str, Any]) -> contextlib.AbstractContextManager[list[str]]:
    """A block in which each embedding without its head has its own quantizer. It gives their paths."""
    return _separated(modules, _without_head(modules), lasts=False)


def end_broken_ties(modules: Mapping[str, Any]) -> None:
    with _separated(modules, _without_head(modules), lasts=True):
        pass


def _borrowers(modules: Mapping[str, Any]) -> list[_Borrower]:
    return [(path, x, site) for path, x in modules.items() for site in sites_in_use(x) or () if site.is_borrowed]


def _without_head(modules: Mapping[str, Any]) -> list[_Borrower]:
    """The embeddings whose head was replaced or untied, or is no part of these modules."""

    def tie(layer: Any, site: QuantizerSite) -> tuple[int, int]:
        return id(getattr(layer, site.slot, None)), id(getattr(layer, site.name, None))

    borrowers = _borrowers(modules)
    layers = modules.values() if borrowers else ()
    heads = {tie(x, site) for x in layers for site in sites_in_use(x) or () if not site.is_borrowed}
    return [(path, layer, site) for path, layer, site in borrowers if tie(layer, site) not in heads]


@contextlib.contextmanager
def _separated(modules: Mapping[str, Any], borrowers: list[_Borrower], lasts: bool) -> Iterator[list[str]]:
    with contextlib.ExitStack() as undo:
        for _, layer, site in borrowers:
            undo.callback(borrow, layer, site, getattr(layer, site.slot), site)
            _separate(layer, site)
        if borrowers:
            backend_layers().finish(modules[""], modules)
        yield [path for path, _, _ in borrowers]
        if lasts:
            undo.pop_all()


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
