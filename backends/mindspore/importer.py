"""Imports a MindSpore cell by watching the dispatcher, in PyNative mode."""

import contextlib
import functools
import inspect
import math
import mmap
import os
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import numpy as np

from multiquant import ops
from multiquant._base import trees
from multiquant.backend_api import Function, Shape, Tensor, Variable, contract
from multiquant.frontends.native import elementwise, layers, picking, recurrent, shapes
from multiquant.frontends.native.arguments import knowing, no_effect
from multiquant.frontends.native.assignment import assigned
from multiquant.frontends.native.recorder import Missing
from multiquant.frontends.native.session import ACTIVATION_HOOK, Session, patched

from ..scoped import temporarily
from . import runtime
from .framework import in_this_thread, ms, nn
from .importer_rules import attrs_of, changed_attrs, rule_for

_SMALL = 2**14
_READS = ("asnumpy", "numpy", "item", "tolist", "__bool__", "__float__", "__int__")
_HOOKS = {
    "later calls of a forward hook": ("_forward_hook", "_forward_pre_hook"),
    "a backward hook": ("_backward_hook", "_backward_pre_hook"),
    "a gradient from bprop": ("has_bprop",),
}


class _Watcher(ms.MsDispatchMode):
    """The dispatcher shows a tensor in a new Python object each time, so tensors are known by their memory."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._marks: dict[Any, tuple[Any, Tensor]] = {}  # holding a tensor keeps its address from being reused
        self._bases: dict[Any, Tensor] = {}  # of each slice, which shares its memory
        self._nodes_at_entry: list[int] = []  # of each `_no_grad` block that is open

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(in_this_thread())
            for name in _READS:
                stack.enter_context(patched(ms.Tensor, name, self._session.guard))
            # Indexing bypasses the dispatcher.
            stack.enter_context(patched(ms.Tensor, "__getitem__", self._reading))
            stack.enter_context(patched(ms.Tensor, "__setitem__", self._writing))
            stack.enter_context(patched(ms.ops, "gelu", self._as_one))  # it is built from several
            stack.enter_context(patched(ms.Tensor, "register_hook", self._hooking))
            stack.enter_context(self._watching_data())
            for name in ("__enter__", "__exit__"):
                stack.enter_context(patched(ms._no_grad, name, functools.partial(self._no_grad, name)))
            if (watch := self._session.recorder.watch) is not None:
                stack.enter_context(watch.reading(ms.Tensor, self.mark_of))
            yield stack.enter_context(self)

    def mark(self, tensor: Tensor, mark: Any) -> None:
        self._marks[_key(tensor)] = mark, tensor

    def mark_of(self, tensor: Tensor) -> Any:
        return self._marks.get(_key(tensor), (None,))[0]

    def stand_in(self, shape: Shape, like: Tensor) -> Tensor:
        size = math.prod(shape)  # mapped pages take no memory until they are written, and these never are
        zeros = np.frombuffer(mmap.mmap(-1, 4 * size), np.float32) if size > _SMALL else np.zeros(size, np.float32)
        made = ms.Tensor.from_numpy(zeros.reshape(shape))
        return made if like.dtype == ms.float32 else made.astype(like.dtype)

    def _no_grad(self, name: str, original: Function) -> Function:
        def watched(*args: Any) -> Any:
            nodes = len(self._session.recorder.nodes)
            if name == "__enter__":
                self._nodes_at_entry.append(nodes)
            elif nodes > self._nodes_at_entry.pop():
                self._session.dropped["_no_grad() inside construct, for which there is mq.freeze"] = None
            return original(*args)

        return watched

    @contextlib.contextmanager
    def _watching_data(self) -> Iterator[None]:
        """`.data` has no gradient, but has the tensor's memory, so nothing else tells the two apart."""
        original: Any = inspect.getattr_static(ms.Tensor, "data", None)
        thread = threading.get_ident()

        def read(x: Tensor) -> Any:
            data = original.__get__(x)
            # MindSpore's own code reads it only to learn a dtype.
            is_users = not sys._getframe(1).f_globals.get("__name__", "").startswith("mindspore.")
            if is_users and threading.get_ident() == thread and data is not x and self._session.is_live(x):
                self._session.dropped["the stop of a gradient by .data, for which there is ops.stop_gradient"] = None
            return data

        with contextlib.ExitStack() as stack:
            if original is not None:  # older versions lack it
                stack.enter_context(mock.patch.object(ms.Tensor, "data", property(read, original.__set__)))
            yield

    def _hooking(self, original: Function) -> Function:
        def register(*args: Any, **kwargs: Any) -> Any:
            self._session.dropped[ACTIVATION_HOOK] = None
            return original(*args, **kwargs)

        return register

    def _as_one(self, gelu: Function) -> Function:
        return lambda input, approximate="none": self._session.operation(
            "gelu", elementwise.gelu, (input, approximate == "tanh"), {}, lambda: gelu(input, approximate)
        )

    def _reading(self, original: Function) -> Function:
        def read(x: Tensor, index: Any) -> Tensor:
            if not self._session.is_live((x, index)):
                return original(x, index)
            part = self._session.operation(
                "indexing", picking.indexed, (x, index), {}, lambda: _with_own_memory(original(x, index))
            )
            if self._session.is_live(x) and not any(
                isinstance(item, (list, ms.Tensor)) for item in trees.leaves(index)
            ):
                self._bases[_key(part)] = x
            return part

        return read

    def _writing(self, original: Function) -> Function:
        def write(x: Tensor, index: Any, value: Any) -> Any:
            self._session.check_write(x)
            if not self._session.is_live((x, index, value)):
                return original(x, index, value)
            view = self._session.operation("item assignment", assigned, (x, index, value), {}, lambda: x, False)
            while (base := self._bases.get(_key(view))) is not None and _key(base) != _key(view):
                self._session.outdate(base, view)
                view = base
            return x

        return write

    def __ms_dispatch__(self, func: Any, args: Sequence[Any], kwargs: Any = None) -> Any:
        session, run = self._session, functools.partial(func, *args, **(kwargs or {}))
        is_primitive = len(args) == 3 and isinstance(args[0], ms.ops.Primitive)
        attrs, operands = (attrs_of(args[0]), args[2]) if is_primitive else ({}, args)
        in_place = func.name.startswith(("Inplace", "Assign"))
        if in_place:
            session.check_write(operands[0])
        if not session.is_live(list(operands)):
            return run()
        if func.name == "Cast":
            return session.cast("Cast", operands[0], run())
        known = rule_for(func.name.removeprefix("Inplace"), attrs, changed_attrs(args[0]) if is_primitive else ())
        compute = (lambda: operands[0]) if in_place else (lambda: _with_own_memory(run()))
        return session.operation(func.name, known, operands, kwargs or {}, compute, not in_place)


def _with_own_memory(result: Any) -> Any:
    """Some operations copy a view before the dispatcher shows it, and the copy would have no mark."""
    return trees.map_leaves(lambda x: x.copy() if isinstance(x, ms.Tensor) else x, result)


def _key(tensor: Tensor) -> Any:
    return tensor.data_ptr(), tensor.shape, tuple(tensor.stride())


def _dense(session: Session, layer: Any, x: Tensor) -> Tensor:
    weight, bias = session.lift((layer.weight, layer.bias if layer.has_bias else None))
    y = layers.linear(x, layers.outputs_last(weight), bias)
    return session.lift(layer.activation(session.lower(y, layer.weight))) if layer.activation_flag else y


def _conv1d(session: Session, layer: Any, x: Tensor) -> Tensor:
    weight, bias = session.lift((layer.weight, layer.bias if layer.has_bias else None))
    padding = (layer.padding[2:],) if layer.pad_mode == "pad" else layer.pad_mode
    weight = layers.outputs_last(shapes.squeeze(weight, 2))
    return layers.conv(x, weight, bias, layer.stride, padding, layer.dilation, layer.group, 1)


def _conv1d_transpose(session: Session, layer: Any, x: Tensor) -> Tensor:
    if layer.pad_mode != "pad":
        step, extent = layer.stride[1], (layer.kernel_size[1] - 1) * layer.dilation[1] + 1
        excess = extent - step if layer.pad_mode == "same" else min(extent - step, 0)
        crops = (max(excess, 0) // 2, excess - max(excess, 0) // 2)
    else:
        crops = layer.padding[2:]
    weight, bias = session.lift((layer.weight, layer.bias if layer.has_bias else None))
    weight = layers.transposed_weight(shapes.squeeze(weight, 2), layer.group)
    return layers.conv_transpose(x, weight, bias, layer.stride, (crops,), layer.dilation, layer.group, 1)


def _channel_shuffle(session: Session, layer: Any, x: Tensor) -> Tensor:
    no_effect(session)
    return layers.with_channels_last(lambda x: ops.channel_shuffle(x, layer.groups), x, 1)


def _batch_norm(session: Session, layer: Any, x: Tensor) -> Tensor:
    if layer.use_batch_statistics:
        raise Missing
    channels, held = -1 if layer.format == "NHWC" else 1, layer.use_batch_statistics is not None
    state = session.lift((layer.gamma, layer.beta, layer.moving_mean, layer.moving_variance))
    return layers.batch_norm(x, state, layer.eps, layer.bn_train.momentum, channels, held)


def _dropout(session: Session, layer: Any, x: Tensor) -> Tensor:
    no_effect(session)
    return elementwise.dropout(x, 1 - layer.keep_prob if layer.p is None else layer.p)


def _embedding(session: Session, layer: Any, x: Tensor) -> Tensor:
    return picking.gather(session.lift(layer.embedding_table), x)


def _recurrent(session: Session, layer: Any, x: Tensor, hx: Any = None, seq_length: Any = None) -> Any:
    if not isinstance(layer, (nn.LSTM, nn.GRU)):
        raise Missing
    if seq_length is not None:
        session.refuse(
            "it is given seq_length, but a graph runs all steps of every sample. Leave seq_length out and mask "
            "the outputs, or use mq.quantize_layers, which needs no graph"
        )
    lists = (layer.w_ih_list, layer.w_hh_list, *((layer.b_ih_list, layer.b_hh_list) if layer.has_bias else ()))
    weights, directions = session.lift(list(zip(*lists, strict=True))), 1 + layer.bidirectional
    state = (hx or (None, None)) if isinstance(layer, nn.LSTM) else (hx,)
    outputs, *last = recurrent.stacked(x, state, weights, directions, layer.dropout, layer.batch_first)
    return outputs, tuple(last) if len(last) > 1 else last[0]


_OF_WEIGHTS = "in_channels out_channels has_bias weight_init bias_init"
_OF_STATE = "gamma_init beta_init moving_mean_init moving_var_init"


class Importer(contract.Importer):
    WATCHER = _Watcher
    METHOD = "construct"
    PACKAGE = "mindspore."
    LAYERS: Mapping[Function, Function] = {
        kind.construct: knowing(f"{options} dtype", kind, rule)
        for kind, rule, options in (
            (nn.Dense, _dense, f"{_OF_WEIGHTS} activation"),
            (nn.Conv1d, _conv1d, f"{_OF_WEIGHTS} kernel_size stride pad_mode padding dilation group"),
            (
                nn.BatchNorm2d,
                _batch_norm,
                f"{_OF_STATE} num_features eps momentum affine use_batch_statistics data_format",
            ),
            (
                nn.Conv1dTranspose,
                _conv1d_transpose,
                f"{_OF_WEIGHTS} kernel_size stride pad_mode padding dilation group",
            ),
            (nn.ChannelShuffle, _channel_shuffle, "groups"),
            (nn.Dropout, _dropout, "keep_prob p"),
            (nn.Embedding, _embedding, "vocab_size embedding_size use_one_hot embedding_table padding_idx"),
            (
                nn.LSTM.__base__,
                _recurrent,
                "mode input_size hidden_size num_layers has_bias batch_first dropout bidirectional",
            ),
        )
    }

    def call(self, model: Any, inputs: Any, training: bool) -> Any:
        with temporarily(os.environ, MS_JIT="0"):  # graph mode and `jit` then run the Python
            return model(**inputs) if isinstance(inputs, dict) else model(*inputs)

    def is_buffer(self, module: Any, variable: Variable) -> bool:
        """MindSpore treats frozen parameters and statistics alike, so its own layers' statistics go by name."""
        if type(module).construct.__module__.startswith(self.PACKAGE):
            return any(variable is getattr(module, name, None) for name in ("moving_mean", "moving_variance"))
        return runtime.is_buffer(variable)

    def builds_in(self, variable: Variable) -> bool:
        return not runtime.is_variable(variable)  # a tensor from register_buffer

    def dropped(self, module: Any) -> list[str]:
        found = {what: any(getattr(module, name, None) for name in names) for what, names in _HOOKS.items()}
        found["a gradient hook"] = any(item.hooks() for item in module.get_parameters(expand=False))
        found["a layer that drops whole channels"] = isinstance(module, (nn.Dropout1d, nn.Dropout2d, nn.Dropout3d))
        return [what for what, holds in found.items() if holds]
