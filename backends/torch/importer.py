"""Imports a torch model by watching the dispatcher, at the ATen operations that `torch.export` records."""

import contextlib
import functools
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from multiquant._base import quote_names, trees
from multiquant.backend_api import Array, Function, Shape, Tensor, contract
from multiquant.frontends.native import elementwise, layers
from multiquant.frontends.native.arguments import knowing, no_effect
from multiquant.frontends.native.session import CUSTOM_GRADIENT, RANDOM_DRAWS, Session, patched

from .importer_gradients import are_custom, are_switched_off, watching_gradients
from .importer_rules import rule_for
from .importer_sizes import watching_sizes
from .importer_views import Views

_READS = ("item", "_local_scalar_dense", "is_nonzero", "equal", "allclose")
_CASTS = ("to", "_to_copy", "type_as")
# Their results depend on their operand's shape and dtype at most.
_MAKERS = ("new_zeros", "new_ones", "new_full", "new_empty", "_assert_tensor_metadata")
_MAY_COPY = ("contiguous", *_CASTS)
_DRAWS = ("rand", "randn", "randint", "randperm", "bernoulli", "bernoulli_", "uniform_", "normal_")
_WITHOUT_GRADIENTS = (
    "torch.no_grad(), set_grad_enabled(False) or inference_mode() inside forward, for which there is mq.freeze"
)
_HOOKS = {
    "later calls of a forward hook": ("_forward_hooks", "_forward_pre_hooks"),
    "a backward hook": ("_backward_hooks", "_backward_pre_hooks"),
}


def _gradient_stop() -> str | None:
    return _WITHOUT_GRADIENTS if are_switched_off() else CUSTOM_GRADIENT if are_custom() else None


def _is_tiny(session: Session, bound: Any) -> bool:
    return not session.is_live(bound) and torch.as_tensor(bound).numel() == 1 and 0 < float(bound) <= 1e-5


class _Watcher(TorchDispatchMode):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session, self._marks = session, torch.utils.weak.WeakTensorKeyDictionary()
        self._outer: list[str] = []
        self._views = Views(session, self._marks)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping dynamo would import it, which takes seconds

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            # Below autograd, operations such as `linear` and `lstm` arrive whole.
            stack.enter_context(torch._C._AutoDispatchBelowAutograd())
            stack.enter_context(torch.autocast("cpu", enabled=False))
            for name in ("numpy", "tolist"):
                stack.enter_context(patched(torch.Tensor, name, self._session.guard))
            stack.enter_context(patched(torch.Tensor, "contiguous", self._copying))
            stack.enter_context(patched(torch.backends.mha, "get_fastpath_enabled", lambda _: lambda: False))
            # Libraries leave out their checks of tensors' values when this is true, as it is under torch.export.
            stack.enter_context(patched(torch.compiler, "is_compiling", lambda _: lambda: True))
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if self._session.recorder.watch is not None:
                stack.enter_context(watching_sizes(self._session.recorder.watch, self.mark_of))
            yield stack.enter_context(self)

    def _copying(self, contiguous: Function) -> Function:
        """A stand-in is always contiguous, and would be returned itself where the model gets a copy."""
        return lambda x, *args, **kwargs: contiguous(x.clone() if self._views.is_strided(x) else x, *args, **kwargs)

    def mark(self, tensor: Tensor, mark: Any) -> None:
        self._marks[tensor] = mark

    def mark_of(self, tensor: Tensor) -> Any:
        self._views.refresh(tensor)
        return self._marks.get(tensor)

    def stand_in(self, shape: Shape, like: Tensor) -> Tensor:
        return torch.empty(shape, dtype=like.dtype, device=like.device)

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        in_place = name.endswith("_") and func._schema.is_mutable
        written = trees.leaves(args[0] if in_place else (kwargs or {}).get("out", ()))
        for tensor in written:
            for base in self._views.bases(tensor):
                self._session.check_write(base)
        result = self._translate(func, name, in_place, args, kwargs or {})
        for tensor in written:
            self._views.wrote(tensor)
        if func.is_view and not in_place and name not in _MAY_COPY:
            for view in trees.leaves(result):
                self._views.add(view, name, args, functools.partial(self._translate, func, name, False, args, {}))
            if self._session.is_live(args[0]):
                self._views.follow_strides(result, args[0], lambda x: func(x, *args[1:], **(kwargs or {})))
        return result

    def _translate(self, func: Any, name: str, in_place: bool, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        session, run = self._session, functools.partial(func, *args, **kwargs)
        if name in _DRAWS and session.recorder.training:
            session.dropped[RANDOM_DRAWS] = None
            if name == "rand" and session.forced_draw is not None:
                return run().fill_(session.forced_draw)
        if name in _MAKERS or not session.is_live((args, kwargs)):
            return run()
        # cosine_similarity keeps its norms above a floor without gradients, and so do copies of its code.
        is_floor = name == "clamp_min_" and ("cosine_similarity" in self._outer or _is_tiny(session, args[1]))
        if session.with_gradients and not is_floor and (what := _gradient_stop()):
            session.dropped[what] = None
        if name == "feature_dropout":
            session.dropped["dropout by whole channels"] = None
        if name == "embedding" and not session.recorder.stack[-1].is_layer and (args[2:3] or (-1,))[0] != -1:
            session.dropped["the zero gradient at padding_idx"] = None
        if name == "embedding" and any(args[3:4]):
            session.dropped["scale_grad_by_freq"] = None
        if name in _READS:
            session.refuse_reading()
        if name in _CASTS:
            return session.cast(f"aten.{name}", args[0], run())
        known = rule_for(name, args)
        if known is None:
            with self._inside(name):
                if (parts := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return parts
        label = f"aten.{(*self._outer, name)[0]}"
        return session.operation(label, known, args, kwargs, (lambda: args[0]) if in_place else run, not in_place)

    @contextlib.contextmanager
    def _inside(self, name: str) -> Iterator[None]:
        """Watch the operations that `name` decomposes into. An error names the outer one, which the user knows."""
        self._outer.append(name)
        try:
            with self:
                yield
        finally:
            self._outer.pop()


def _batch_norm(session: Session, layer: Any, x: Tensor) -> Tensor:
    state = session.lift((layer.weight, layer.bias, layer.running_mean, layer.running_var))
    return layers.batch_norm(x, state, layer.eps, 0.1 if layer.momentum is None else layer.momentum, 1)


def _dropout(session: Session, layer: Any, x: Tensor) -> Tensor:
    no_effect(session)
    return elementwise.dropout(x, layer.p)


_CHANNEL_DROPOUTS = (torch.nn.Dropout1d, torch.nn.Dropout2d, torch.nn.Dropout3d)
_NORM_OPTIONS = "num_features eps momentum affine bias track_running_stats process_group device dtype"


class Importer(contract.Importer):
    WATCHER = _Watcher
    METHOD = "forward"
    PACKAGE = "torch."
    LAYERS: Mapping[Function, Function] = {
        torch.nn.BatchNorm2d.forward: knowing(_NORM_OPTIONS, torch.nn.BatchNorm2d, _batch_norm),
        torch.nn.SyncBatchNorm.forward: knowing(_NORM_OPTIONS, torch.nn.SyncBatchNorm, _batch_norm),
        **{kind.forward: knowing("p inplace", kind, _dropout) for kind in (torch.nn.Dropout, *_CHANNEL_DROPOUTS)},
    }

    def tensor(self, model: Any, array: Array) -> Tensor:
        like = next((item for item in model.parameters() if item.is_floating_point()), None)
        made = torch.from_numpy(array) if like is None else torch.from_numpy(array).to(like.device)
        return made.to(like.dtype, copy=True) if like is not None and made.is_floating_point() else made.clone()

    def call(self, model: Any, inputs: Any, training: bool) -> Any:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):  # as when it is watched
            return model(**inputs) if isinstance(inputs, dict) else model(*inputs)

    def call_with_gradients(self, session: Session, model: Any, inputs: Any) -> Any:
        with watching_gradients(session):
            return model(**inputs) if isinstance(inputs, dict) else model(*inputs)

    def overwrite(self, variable: Tensor, array: Array) -> None:
        variable.data.copy_(torch.from_numpy(array))

    def gradient_stop(self) -> str | None:
        return _gradient_stop()

    def dropped_at_ends(self, model: Any, outputs: Sequence[Any], has_keys: bool) -> list[str]:
        owners = defaultdict(list)
        for name, parameter in model.named_parameters():
            owners[parameter.data_ptr()].append(name)
        shared = [names for address, names in owners.items() if address and len(names) > 1]
        return [f"the memory that {quote_names(names)} share (tie them as one Parameter)" for names in shared[:1]]

    def dropped(self, module: Any) -> list[str]:
        found = {what: any(getattr(module, name) for name in names) for what, names in _HOOKS.items()}
        found["a gradient hook"] = any(item._backward_hooks for item in module.parameters(recurse=False))
        found["dropout by whole channels"] = isinstance(module, _CHANNEL_DROPOUTS)
        if hasattr(module, "running_mean"):
            found["momentum=None, which becomes 0.1"] = getattr(module, "momentum", 0) is None
            tracks = getattr(module, "track_running_stats", True)
            found["track_running_stats=False"] = module.running_mean is not None and not tracks
        if isinstance(module, torch.nn.Embedding):
            found["the zero gradient at padding_idx"] = module.padding_idx is not None
        if isinstance(module, torch.nn.RNN):
            found["the dropout between stacked layers"] = module.num_layers > 1 and module.dropout > 0
        return [what for what, holds in found.items() if holds]
