"""Small models written in the selected framework's own layers, and an oracle for rounding."""

import dataclasses
import importlib

import numpy as np
import pytest
from packaging.version import Version

import multiquant as mq
from multiquant import nn
from multiquant.inference.predict import evaluating
from multiquant.refining import gathering
from multiquant.refining.layer_sweep import LayerSweep
from multiquant.refining.rounding import as_calibrated
from multiquant.refining.rows import by_group
from multiquant.refining.samples import Split


def framework():
    nn.Module  # noqa: B018 (imports the framework as the backend does, without its banners)
    return importlib.import_module("keras" if mq.backend() == "tensorflow" else mq.backend())


def dense(inputs, outputs, **options):
    f = framework()
    if mq.backend() == "tensorflow":
        layer = f.layers.Dense(outputs, **options)
        layer.build((None, inputs))
        return layer
    return f.nn.Linear(inputs, outputs) if mq.backend() == "torch" else f.nn.Dense(inputs, outputs)


def sequential(*layers):
    f = framework()
    if mq.backend() == "tensorflow":
        return f.Sequential(list(layers))
    return f.nn.Sequential(*layers) if mq.backend() == "torch" else f.nn.SequentialCell(*layers)


def subclassed(function, **members):
    """A native model whose forward function is `function(self, ...)`. It has no config, as users' often lack."""
    f = framework()
    if mq.backend() == "tensorflow":
        made = type("Net", (f.Model,), {"call": function})()
    elif mq.backend() == "torch":
        made = type("Net", (f.nn.Module,), {"forward": function})()
    else:
        made = type("Net", (f.nn.Cell,), {"construct": function})()
    for name, member in members.items():
        setattr(made, name, member)
    return made


def weight_of(layer):
    return layer.kernel if hasattr(layer, "kernel") else layer.weight


def outputs_last(layer, values):
    """An array in the layout of a dense layer's weight, as (in, out)."""
    return values if isinstance(layer, nn.Module) or mq.backend() == "tensorflow" else values.T


def tie(layer, other):
    if mq.backend() == "tensorflow" and not isinstance(layer, nn.Module):
        layer._tracker.replace_tracked_value("trainable_variables", layer._kernel, other._kernel)
        layer._kernel = other._kernel
    else:
        layer.weight = other.weight


def in_training(model, *inputs):
    """One call in training mode, as the framework's own loop makes it."""
    if mq.backend() == "tensorflow":
        return model(*inputs, training=True)
    (model.set_train if mq.backend() == "mindspore" else model.train)(True)
    return model(*inputs)


def in_eval(model, *inputs):
    if mq.backend() == "tensorflow":
        return model(*inputs, training=False)
    (model.set_train if mq.backend() == "mindspore" else model.train)(False)
    return model(*inputs)


def rounded(x, qmax, axis=None):
    """Symmetric rounding to the largest magnitude along `axis`."""
    scale = np.abs(x).max(axis, keepdims=True) / np.float32(qmax)
    return np.rint(x * (1 / scale)) * scale


def rounded_in_groups(matrix, qmax, size):
    return np.concatenate([rounded(matrix[start : start + size], qmax, 0) for start in range(0, len(matrix), size)])


def check_layer(layer, x, weights, input_rows):
    """Hold a native layer to its float self on operands that were rounded by hand.

    Args:
        weights: For each weight's name, a function that lays an array of its shape out as (inputs, outputs).
        input_rows: The same for the input, as (tokens, channels), or None if it is indices.
    """

    def by_hand(values, lay_out, rounding):
        places, result = lay_out(np.arange(values.size).reshape(values.shape)), np.empty(values.size, np.float32)
        result[places] = rounding(values.ravel()[places])
        return result.reshape(values.shape)

    plain = mq.predict(layer, x)
    check_refined(layer, x, plain, is_lookup=input_rows is None)
    q = mq.quantize_layers(layer, mq.Config("int3/group2/last", "int3/token/dynamic"))
    state = mq.state_dict(layer)
    for name, lay_out in weights.items():
        state[name] = by_hand(state[name], lay_out, lambda matrix: rounded_in_groups(matrix, 3, 2))
    mq.load_state_dict(layer, state)
    expected = mq.predict(layer, x if input_rows is None else by_hand(x, input_rows, lambda rows: rounded(rows, 3, 1)))
    assert type(q) is type(layer)
    assert np.abs(expected - plain).max() > 1e-3
    np.testing.assert_allclose(mq.predict(q, x), expected, atol=1e-5)


def check_refined(layer, x, outputs, is_lookup):
    """`refine` has to see a layer as the product that it is, correct its bias, and keep its codes in a packed file."""
    config, rows = mq.Config("int3/channel", "float"), []
    q = mq.quantize_layers(layer, config)
    state = mq.state_dict(q)
    for name in state:
        state[name] = state[name] * (not name.endswith("bias"))
    mq.load_state_dict(q, state)
    unbiased = mq.predict(mq.quantize_layers(q, mq.Config("float", "float")), x)

    def choose(weight, fitted, held_out):
        rows.append(fitted and np.ravel(fitted.inputs @ by_group(weight.values, len(fitted.inputs))))
        return dataclasses.replace(as_calibrated(weight, 1), bias=np.float32(0.5 * weight.has_bias)).state(weight)

    before = mq.predict(q, x)
    with evaluating(q), pytest.MonkeyPatch.context() as patch:
        patch.setattr(gathering, "choose", choose)
        list(LayerSweep(q, Split([(x,)], [(x,)])).refine())
    if not is_lookup:  # a transposed convolution may crop some of the products
        assert any(np.abs(found[:, None] - unbiased.ravel()).min(0).max() < 1e-5 for found in rows)
    shift = 0.5 * any(name.endswith("bias_offset") for name in mq.state_dict(q))
    assert shift or np.allclose(outputs, unbiased)
    np.testing.assert_allclose(mq.predict(q, x), before + shift, atol=1e-5)
    mq.save(q, "packed", packed=True)
    np.testing.assert_array_equal(
        mq.predict(mq.load("packed", into=mq.quantize_layers(layer, config)), x), mq.predict(q, x)
    )


def matrix(*order, columns=1):
    """Lays an array out with its axes in `order`, the last `columns` of them merged and the others too."""

    def lay_out(values):
        moved = values.transpose(order) if order else values
        return moved.reshape(-1, np.prod(moved.shape[-columns:]))

    return lay_out


def grouped_transposed(values):
    """A weight (in, out / 2, ...) of two groups: each output reads only its own group's inputs."""
    halves = np.split(values, 2)
    return np.concatenate([np.moveaxis(half, (0, 1), (-2, -1)).reshape(-1, half.shape[1]) for half in halves], 1)


def attention_by_hand(state, query, memory, heads):
    """torch's and MindSpore's attention, batch first, with "int4/channel/last" and "int4/token/dynamic"."""

    def project(x, weight, bias):
        return rounded(x, 7, -1) @ rounded(weight.T, 7, 0) + bias

    def split(x):
        return x.reshape(*x.shape[:2], heads, -1).transpose(0, 2, 1, 3)

    packed = "in_proj_weight" in state
    weights = np.split(state["in_proj_weight"], 3) if packed else [state[f"{name}_proj_weight"] for name in "qkv"]
    operands = zip((query, memory, memory), weights, np.split(state["in_proj_bias"], 3), strict=True)
    q, k, v = (split(project(*items)) for items in operands)
    scores = np.exp(q @ k.swapaxes(-1, -2) / np.float32(q.shape[-1] ** 0.5))
    attended = (scores / scores.sum(-1, keepdims=True) @ v).transpose(0, 2, 1, 3).reshape(query.shape)
    return project(attended, state["out_proj.weight"], state["out_proj.bias"])


def is_keras_before(version):
    return mq.backend() == "tensorflow" and Version(framework().__version__) < Version(version)
