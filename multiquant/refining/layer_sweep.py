"""Refining the layers of a model without a graph, such as one from `quantize_layers`, in the order of their calls."""

import collections
import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import numpy as np

from ..backend_api import Array, Description, Product, QuantizerSite, Tensor
from ..inference.batches import Inputs
from ..inference.predict import observed, run
from ..ir.weights import SeenWeight
from ..layerwise import coverage
from ..nn import layer_adapters, placeholder_scope, state
from ..nn.module import RUNTIME
from ..nn.quantizer import Quantizer
from ..nn.taps import Tap, shadowed
from ..ptq.layers_check import approximating_quantizers
from ..ptq.ranges import Unobserved
from .gathering import Gathered, settle, weight_of
from .lockstep import PausedCall, pause, paused_calls
from .rows import by_group, on_host, patches, ungrouped
from .samples import Split

_ONE = np.ones((), np.float32)


@dataclasses.dataclass(frozen=True, eq=False)
class _Slot:
    """A weight quantizer, with its layer."""

    name: str
    layer: Any
    quantizer: Quantizer
    site: QuantizerSite
    description: Description

    @property
    def product(self) -> Product | None:
        return self.description.products.get(self.site.slot)

    def values(self, slot: str | None = None) -> Array:
        """This weight or another of the layer's, as its quantizer sees it."""
        site = next(site for site in self.description.sites if site.slot == (slot or self.site.slot))
        weight = getattr(self.layer, site.name)
        weight = on_host(RUNTIME.read(weight) if RUNTIME.is_variable(weight) else weight)
        return np.array(layer_adapters.native_layout(site, weight.shape).to_graph(weight, site.shape), order="C")

    def multiplies(self, inputs: Sequence[Tensor]) -> bool:
        """False if a subclass must be rearranging its inputs, since they have another number of channels."""
        channels = {site.name: site.shape[-1] for site in self.description.sites}
        names = self.product.inputs if self.product else ()
        return all(x.shape[-1] == channels[name] for name, x in zip(names, inputs, strict=True))

    def patches(self, inputs: Sequence[Array], count: int, seed: Any) -> Array:
        product = self.product
        assert product is not None
        if product.after is not None:
            rows = patches(inputs[0], self.description.products[product.after].window, count, seed)
            outputs = rows @ by_group(self.values(product.after), len(rows))
            return ungrouped(outputs, (1, rows.shape[1], -1))
        count = min(count, *(x.size // x.shape[-1] for x in inputs)) if len(inputs) > 1 else count
        parts = [patches(x, product.window, count, seed) for x in inputs]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


class LayerSweep:
    def __init__(self, model: Any, split: Split) -> None:
        self._model, self._split = model, split
        self._in_float = dict.fromkeys(approximating_quantizers(model), Unobserved())
        slots, self._borrowers = list[_Slot](), list[tuple[Any, QuantizerSite]]()
        for path, layer in state.modules(model).items():
            description = coverage.describe(layer) or Description()
            for site in description.sites:
                quantizer = getattr(layer, site.slot, None)
                if site.is_borrowed:
                    self._borrowers.append((layer, site))
                elif site.position is None and isinstance(quantizer, Quantizer) and quantizer in self._in_float:
                    slots.append(_Slot(path or state.kind_name(layer), layer, quantizer, site, description))
        owners = collections.Counter(slot.quantizer for slot in slots)
        self._slots = [slot for slot in slots if owners[slot.quantizer] == 1 and _can_refine(slot.quantizer)]
        self._latest = threading.local()  # `inputs`, of the layer that a call has reached
        self._on_weight: Callable[[_Slot, list[Array]], None] = lambda slot, inputs: None
        self._calls: dict[_Slot, int] = {}
        self._gathered: dict[_Slot, Gathered] = {}

    def __len__(self) -> int:
        return len(self._slots)

    def refine(self) -> Generator[str, None, None]:
        """Refine the weights one by one, and yield the name of each one's layer."""
        with self._tapped():
            self._count_calls()
            self._gather_later_calls()
            yield from self._sweep()

    @contextlib.contextmanager
    def _tapped(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for slot in self._slots:
                tap = Tap(slot.quantizer, functools.partial(self._reach, slot), None)
                stack.enter_context(shadowed(slot.layer, slot.site.slot, tap))
            lenders = {slot.quantizer: slot for slot in self._slots}
            for layer, site in self._borrowers:  # an embedding's call has no rows to offer
                if lender := lenders.get(getattr(layer, site.slot)):
                    tap = Tap(lender.quantizer, lambda lender=lender: self._on_weight(lender, []), None)  # type: ignore[misc]
                    stack.enter_context(shadowed(layer, site.slot, tap))
            for slot in {id(slot.layer): slot for slot in self._slots}.values():
                sites = slot.description.sites
                for site in sites:
                    if site.position is not None:
                        tap = Tap(getattr(slot.layer, site.slot, None), None, functools.partial(self._see, site.name))
                        stack.enter_context(shadowed(slot.layer, site.slot, tap))
                used = tuple(site for site in sites if getattr(slot.layer, site.slot, None) is not None)
                stack.enter_context(shadowed(slot.layer, "_sites", used))
            yield

    def _see(self, name: str, x: Tensor) -> None:
        vars(self._latest).setdefault("inputs", {})[name] = x

    def _reach(self, slot: _Slot) -> None:
        seen, names = vars(self._latest).get("inputs", {}), slot.product.inputs if slot.product else ()
        self._on_weight(slot, [seen[name] for name in names] if seen.keys() >= set(names) else [])

    def _run(self, inputs: Inputs) -> None:
        with RUNTIME.no_gradients(), placeholder_scope.allowed(True), np.errstate(all="ignore"):
            run(self._model, inputs)

    def _count_calls(self) -> None:
        calls = collections.Counter[_Slot]()
        self._on_weight = lambda slot, inputs: calls.update([slot])
        with observed(self._in_float):
            self._run(self._split.held_out[0])
        self._calls = dict(calls)

    def _gather_later_calls(self) -> None:
        """A shared weight is rounded at its first call, so the rows of its other calls come from the float model."""
        if all(count == 1 for count in self._calls.values()):
            return
        called: set[tuple[int, _Slot]] = set()

        def gather(batch: int, slot: _Slot, inputs: list[Array]) -> None:
            if (batch, slot) in called and self._calls.get(slot, 1) > 1:
                self._gather(slot, slot.values(), batch, inputs, inputs)
            called.add((batch, slot))

        with observed(self._in_float):
            for batch, inputs in enumerate(self._split.batches):
                self._on_weight = functools.partial(gather, batch)
                self._run(inputs)

    def _gather(self, slot: _Slot, values: Array, batch: int, exact: list[Tensor], rounded: list[Tensor]) -> None:
        if slot.product is None or not exact or not slot.multiplies(exact):
            return
        if slot not in self._gathered:
            groups, calls = slot.product.window.groups if slot.product.window else len(exact), self._calls.get(slot, 1)
            sharing = sum(count > 1 for count in self._calls.values()) if calls > 1 else 0
            self._gathered[slot] = Gathered(self._split, values.shape, groups, slot.product.window, calls, sharing)
        x = list(map(on_host, exact))
        is_paired = rounded is not exact and [tuple(z.shape) for z in rounded] == [z.shape for z in x]
        self._gathered[slot].add(batch, slot.patches, x, list(map(on_host, rounded)) if is_paired else x, values)

    def _sweep(self) -> Iterator[str]:
        waiting, like = set(self._slots), state.first_variable(self._model)
        self._on_weight = lambda slot, inputs: pause((slot, inputs)) if slot in waiting else None
        rank = collections.defaultdict(lambda: len(self._slots), {slot: at for at, slot in enumerate(self._calls)})
        functions = [functools.partial(self._run, inputs) for inputs in self._split.batches]
        with paused_calls(functions * 2) as both:
            exact, rounded = both[: len(functions)], both[len(functions) :]
            self._resume(exact, rounded)
            while places := [call.waits_at[0] for call in (*exact, *rounded) if call.waits_at]:
                slot = min(places, key=rank.__getitem__)
                self._settle(slot, exact, rounded, like)
                waiting.remove(slot)
                yield slot.name
                if not waiting:
                    break
                self._resume(
                    *([call for call in calls if _inputs_at(call, slot) is not None] for calls in (exact, rounded))
                )

    def _resume(self, exact: Sequence[PausedCall], rounded: Sequence[PausedCall]) -> None:
        with observed(self._in_float):
            for call in exact:
                call.resume()
        for call in rounded:
            call.resume()

    def _settle(self, slot: _Slot, exact: Sequence[PausedCall], rounded: Sequence[PausedCall], like: Any) -> None:
        values = slot.values()
        for batch, calls in enumerate(zip(exact, rounded, strict=True)):
            # If the path depends on the data, only one of the two models may have come here.
            x, z = (_inputs_at(call, slot) for call in calls)
            self._gather(slot, values, batch, x or z or [], z or x or [])
        rows = self._gathered.pop(slot).take() if slot in self._gathered else (None, None)
        weight = weight_of(
            slot.quantizer, SeenWeight(values, _ONE, _ONE), slot.product is not None and slot.product.has_bias
        )
        settle(slot.quantizer, weight, rows, like)


def _inputs_at(call: PausedCall, slot: _Slot) -> list[Tensor] | None:
    return call.waits_at[1] if call.waits_at and call.waits_at[0] is slot else None


def _can_refine(quantizer: Quantizer) -> bool:
    return quantizer._scheme.for_weights and quantizer._keeps_grid
