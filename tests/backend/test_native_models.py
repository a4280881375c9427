"""Each framework's own models, through trace, quantize, training, saving and export."""

import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import array, assert_same_state, calibrated, random, refused, rows, span

import multiquant as mq

pytestmark = pytest.mark.only("torch", "tensorflow", "mindspore")


def torch_kit():
    import torch
    from torch import nn

    def with_hook(layer):
        layer.register_forward_hook(lambda module, inputs, output: None)
        return layer

    return SimpleNamespace(
        base=nn.Module,
        method="forward",
        channels=1,
        kernel="weight",
        statistic="running_mean",
        sequence=nn.Sequential,
        dense=nn.Linear,
        conv=lambda inputs, outputs, stride=1: nn.Conv2d(inputs, outputs, 3, stride, 1),
        norm=nn.BatchNorm2d,
        relu=nn.ReLU,
        dropout=nn.Dropout,
        pool=lambda: nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        embedding=nn.Embedding,
        atan=torch.atan,
        cumprod=lambda x: x.cumprod(1),
        ones=torch.ones,
        freeze=lambda layer: layer.requires_grad_(False),
        tie=lambda a, b: setattr(b, "weight", a.weight),
        dropped=(lambda: with_hook(nn.Linear(2, 2)), "forward hook"),
    )


def tensorflow_kit():
    import keras
    import tensorflow as tf

    def built(layer, *shape):
        layer.build((None, *shape))
        return layer

    def tie(a, b):
        b._tracker.untrack(b._kernel)
        b._tracker.unlock()
        b._kernel = a._kernel

    layers = keras.layers
    return SimpleNamespace(
        base=keras.Model,
        method="call",
        channels=-1,
        kernel="kernel",
        statistic="moving_mean",
        sequence=lambda *members: keras.Sequential(members),
        dense=lambda inputs, outputs: built(layers.Dense(outputs), inputs),
        conv=lambda inputs, outputs, stride=1: built(layers.Conv2D(outputs, 3, stride, "same"), 8, 8, inputs),
        norm=lambda size: built(layers.BatchNormalization(momentum=0.9), 8, 8, size),
        relu=layers.ReLU,
        dropout=layers.Dropout,
        pool=layers.GlobalAveragePooling2D,
        embedding=layers.Embedding,
        atan=tf.atan,
        cumprod=lambda x: tf.math.cumprod(x, 1),
        ones=tf.ones,
        freeze=lambda layer: setattr(layer, "trainable", False),
        tie=tie,
        dropped=(lambda: layers.Dense(2, kernel_regularizer="l2"), "regularizer"),
    )


def mindspore_kit():
    from mindspore import nn, ops

    def with_hook(layer):
        layer.register_forward_hook(lambda cell, inputs, output: None)
        return layer

    return SimpleNamespace(
        base=nn.Cell,
        method="construct",
        channels=1,
        kernel="weight",
        statistic="moving_mean",
        sequence=lambda *members: nn.SequentialCell(list(members)),
        dense=nn.Dense,
        conv=lambda inputs, outputs, stride=1: nn.Conv2d(inputs, outputs, 3, stride, has_bias=True),
        norm=nn.BatchNorm2d,
        relu=nn.ReLU,
        dropout=lambda p: nn.Dropout(p=p),
        pool=lambda: nn.SequentialCell([nn.AdaptiveAvgPool2d(1), nn.Flatten()]),
        embedding=nn.Embedding,
        atan=ops.atan,
        cumprod=lambda x: x.cumprod(1),
        ones=ops.ones,
        freeze=lambda layer: [setattr(item, "requires_grad", False) for item in layer.trainable_params()],
        tie=lambda a, b: setattr(b, "weight", a.weight),
        dropped=(lambda: with_hook(nn.Dense(2, 2)), "forward hook"),
    )


@pytest.fixture
def kit():
    mq.tensor(0)  # loads the framework quietly
    return globals()[f"{mq.backend()}_kit"]()


def native(kit, function, **members):
    made = type("Net", (kit.base,), {kit.method: function})()
    for name, member in members.items():
        setattr(made, name, member)
    return made


def filled(model, value=None):
    """With this value in every weight and 0 in every bias, or else with seeded random state."""
    state = mq.state_dict(model)
    for seed, (name, old) in enumerate(state.items()):
        if value is not None:
            state[name] = np.full_like(old, value if old.ndim > 1 else 0)
        elif old.dtype.kind == "f":
            state[name] = (
                abs(random(*old.shape, seed=seed)) + 0.5 if "var" in name else random(*old.shape, seed=seed) / 2
            )
    mq.load_state_dict(model, state)
    return model


def images(kit, count, height=8, width=8):
    return np.moveaxis(random(count, height, width, 3), -1, kit.channels)


def residual_net(kit):
    def forward(self, x):
        h = self.act(self.norm(self.stem(x)))
        return self.head(self.drop(self.pool(self.act(self.norm2(self.conv(h)) + h))))

    members = {"stem": kit.conv(3, 4, 2), "norm": kit.norm(4), "conv": kit.conv(4, 4), "norm2": kit.norm(4)}
    members |= {"act": kit.relu(), "pool": kit.pool(), "drop": kit.dropout(0.25), "head": kit.dense(4, 3)}
    return filled(native(kit, forward, **members))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max(), strict=True)


def test_a_residual_net_keeps_its_outputs_names_and_layout(kit):
    net = residual_net(kit)
    before = mq.state_dict(net)
    with warnings.catch_warnings(action="error", category=UserWarning):
        graph = mq.trace(net, images(kit, 1))
    assert_same_state(mq.state_dict(net), before)
    for x in (images(kit, 5), images(kit, 1, height=13), images(kit, 1, width=11)):
        assert_close(mq.predict(graph, x), mq.predict(net, x))

    state, kernel = mq.state_dict(graph), f"stem.{kit.kernel}"
    assert {name for name in before if "num_batches" not in name} == state.keys() - {"drop.draws"}
    np.testing.assert_array_equal(
        state[kernel], before[kernel].transpose(2, 3, 1, 0) if kit.channels == 1 else before[kernel]
    )
    assert graph.training == (mq.backend() == "torch")

    table = rows(mq.quantize(net, example=images(kit, 1)))
    assert [tuple(table[name]["fused"]) for name in ("stem", "conv", "add")] == [
        ("norm", "act"),
        ("norm2",),
        ("act_1",),
    ]
    assert [name for name, row in table.items() if row["op"] == "transpose"] == ["transpose"] * (kit.channels == 1)


def test_a_residual_net_trains_saves_and_exports(kit):
    x, y = images(kit, 16), np.arange(16) % 3
    q = mq.quantize(residual_net(kit), example=x)
    before = mq.state_dict(q)
    mq.fit(q, (x, y), epochs=2, lr=0.01, progress=False)
    after = mq.state_dict(q)
    for name in (f"stem.{kit.kernel}", f"head.{kit.kernel}", f"norm.{kit.statistic}", "drop.draws"):
        assert (before[name] != after[name]).any(), name
    mq.save(q, "net.safetensors")
    np.testing.assert_array_equal(mq.predict(mq.load("net.safetensors"), x), mq.convert(q)(x))
    for path in ("net.onnx", "net.tflite"):
        assert mq.export(q, path, check=x).max_lsb <= 2


def test_gradients_and_statistics_are_those_of_the_original(kit):
    net = filled(native(kit, lambda self, x: self.norm(self.conv(x)), conv=kit.conv(3, 2), norm=kit.norm(2)))
    x, name = mq.tensor(images(kit, 4)), f"conv.{kit.kernel}"
    graph, upstream = mq.trace(net, x).train(), mq.tensor(random(*mq.predict(net, x).shape, seed=5))
    options = {"training": True} if mq.backend() == "tensorflow" else {}
    if mq.backend() == "mindspore":
        net.set_train()
    ours = mq.value_and_grad(lambda: mq.ops.sum(graph(x) * upstream), wrt=graph)()[1]
    theirs = mq.value_and_grad(lambda: mq.ops.sum(net(x, **options) * upstream), wrt=net)()[1]
    expected = mq.to_numpy(theirs[name])
    assert_close(mq.to_numpy(ours[name]), expected.transpose(2, 3, 1, 0) if kit.channels == 1 else expected)
    assert_close(*(mq.state_dict(item)[f"norm.{kit.statistic}"] for item in (graph, net)))


@pytest.mark.parametrize("shares", ["the layer", "the weight"])
def test_tied_weights_stay_tied(kit, shares):
    first = kit.dense(2, 2)
    second = first if shares == "the layer" else kit.dense(2, 2)
    if second is not first:
        kit.tie(first, second)
    net = filled(native(kit, lambda self, x: self.second(self.first(x)), first=first, second=second), 0.5)
    name, x = f"first.{kit.kernel}", array([[1, 2]])
    q = mq.quantize(net, mq.Config(activations="float"), example=x).train()
    assert [key for key in mq.parameters(q) if "bias" not in key] == [name]
    grads = mq.value_and_grad(lambda: mq.ops.sum(q(x)), wrt=q)()[1]
    # Through the first use, x[i] times a row's sum of 1; through the second, the hidden value of 1.5.
    np.testing.assert_allclose(mq.to_numpy(grads[name]), [[2.5, 2.5], [3.5, 3.5]], rtol=1e-5)
    mq.optim.SGD(q, 0.1).step(grads)
    mq.save(q, "tied.safetensors")
    loaded = mq.load("tied.safetensors")
    assert getattr(loaded.first, kit.kernel) is getattr(loaded.second, kit.kernel)
    np.testing.assert_allclose(mq.state_dict(loaded)[name], [[0.25, 0.25], [0.15, 0.15]], rtol=1e-5)


def test_overrides_reach_into_a_nested_model(kit):
    net = native(kit, lambda self, x: self.body(x), body=kit.sequence(kit.dense(2, 3), kit.dense(3, 2)))
    for overrides, spec in ((None, "int8/channel"), ({"body.*": "float"}, "float")):
        table = rows(mq.quantize(net, mq.Config(overrides=overrides), example=random(1, 2)))
        assert [row["weights"] for name, row in table.items() if name.startswith("body.")] == [spec, spec]


def test_a_skip_connection_written_in_place_becomes_an_add(kit):
    def forward(self, x):
        h = self.fc(x)
        h += x
        return h

    q = calibrated(filled(native(kit, forward, fc=kit.dense(1, 1)), 2), span(0, 1, 1))
    x, program = array([[0.5]]), mq.convert(q)
    for y in (mq.predict(q, x), program(x)):
        assert y.item() == pytest.approx(1.5, abs=2 * 3 / 255)
    assert "add" in [step.name for step in program.steps]
    for path in ("skip.onnx", "skip.tflite"):
        assert mq.export(q, path, check=x).max_lsb <= 1


def test_frozen_layers_stay_frozen_until_released(kit):
    net = native(kit, lambda self, x: self.b(self.a(x)), a=kit.dense(2, 2), b=kit.dense(2, 2))
    kit.freeze(net.a)
    graph = mq.trace(net, random(1, 2))
    assert set(mq.parameters(graph)) == {f"b.{kit.kernel}", "b.bias"}
    mq.unfreeze(graph)
    assert len(mq.parameters(graph)) == 4


@pytest.mark.only("tensorflow")
def test_a_frozen_keras_batch_norm_keeps_its_statistics(kit):
    net = native(kit, lambda self, x: self.live(self.still(x)), still=kit.norm(3), live=kit.norm(3))
    kit.freeze(net.still)
    graph = mq.trace(net, images(kit, 1)).train()
    graph(images(kit, 2))
    assert [mq.state_dict(graph)[f"{name}.moving_mean"].any() for name in ("still", "live")] == [False, True]


def test_nested_outputs_are_kept_and_a_reserved_name_gets_an_underscore(kit):
    def forward(self, tokens, x):
        h = self.table(tokens) + x
        return {"sum": h, "both": (getattr(self, name)(h), x * kit.ones(tuple(x.shape)))}

    name = "path" if mq.backend() == "mindspore" else "phase"  # one of Keras's, and one of MindSpore's
    net = native(kit, forward, table=kit.embedding(7, 2), **{name: kit.dense(2, 3)})
    inputs = np.arange(20).reshape(5, 4) % 7, random(5, 4, 2)
    graph = mq.trace(net, inputs)
    ours, theirs = mq.predict(graph, inputs), mq.predict(net, inputs)
    assert list(ours) == ["sum", "both"]
    for a, b in zip((ours["sum"], *ours["both"]), (theirs["sum"], *theirs["both"]), strict=True):
        assert_close(a, b)
    assert f"{name}_.{kit.kernel}" in mq.parameters(graph)


def test_quantizers_and_layers_of_the_library_mix_with_native_ones(kit):
    def forward(self, x):
        return self.ours(self.rounder(self.theirs(x)))

    x = random(8, 2)
    for base in (kit, SimpleNamespace(base=mq.nn.Module, method="forward")):
        members = {"rounder": mq.nn.Quantizer("int4/fixed(-1,1)"), "ours": mq.nn.Linear(2, 2, weight_quant="ternary")}
        net = native(base, forward, theirs=filled(kit.dense(2, 2)), **members)
        assert_close(mq.predict(mq.trace(net, x), x), mq.predict(net, x))
        assert rows(mq.quantize(net, example=x))["ours"]["weights"] == "ternary"


def test_all_missing_operations_are_named_at_once(kit):
    wave, total = native(kit, lambda self, x: kit.atan(x)), native(kit, lambda self, x: kit.cumprod(x))
    net = native(kit, lambda self, x: self.total(self.wave(x)), wave=wave, total=total)
    with pytest.raises(mq.Error, match=r"(?is)atan, in 'wave \(Net\)'.*cumprod, in 'total \(Net\)'.*quantize_layers"):
        mq.trace(net, random(1, 3))
    mq.trace(native(kit, lambda self, x: (kit.atan(x), x * 2)[1]), random(1, 3))  # no output needs it


def test_what_no_graph_can_hold_is_refused(kit):
    def built(function):
        inner = native(kit, function)
        inner.built = True  # or Keras would first call it on symbols
        outer = native(kit, lambda self, x: self.inner(x), inner=inner)
        outer.built = True
        return outer

    with refused(ValueError, "'inner'", "reads a tensor's values", "quantize_layers"):
        mq.trace(built(lambda self, x: x if mq.ops.sum(x) > 0 else -x), random(1, 3))
    with refused(ValueError, "inner.multiply", "batch size"):
        mq.trace(built(lambda self, x: x / x.shape[0]), random(1, 3))
    with refused(ValueError, "itself fails", "(2, 5)"):
        mq.trace(kit.dense(2, 2), random(1, 5))
    with refused(TypeError, "'rows'", "tuple"):
        mq.trace(kit.dense(2, 2), {"rows": random(1, 2)})

    factors = iter([3.0])  # only the run on the example sees this one
    with refused(ValueError, "on the example", "'output' is off by"):
        mq.trace(built(lambda self, x: x * next(factors, 2.0)), np.zeros((1, 3), np.float32))


def test_what_is_dropped_gets_a_warning(kit):
    make, what = kit.dropped
    with pytest.warns(UserWarning, match=f"{what} .of 'fc'"):
        mq.trace(native(kit, lambda self, x: self.fc(x), fc=make()), random(1, 2))

    def forward(self, x, training=False):
        return x * 3 if training or getattr(self, "training", False) else x * 2

    with pytest.warns(UserWarning, match="only in training mode"):
        graph = mq.trace(native(kit, forward), random(1, 2))
    assert mq.to_numpy(graph.train()(array([[1, 2]]))).tolist() == [[2, 4]]


def test_a_chain_longer_than_the_recursion_limit_is_traced(kit):
    def forward(self, x):
        for _ in range(1100):
            x = -x
        return x

    assert (
        len(mq.quantize(native(kit, forward), mq.Config(activations="float"), example=random(1, 2))._graph.nodes)
        == 1101
    )


@pytest.mark.only("torch")
@pytest.mark.downloads
def test_resnet_50_from_hugging_face_is_traced_folded_and_exported():
    from transformers import AutoModelForImageClassification

    model, x = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"), random(2, 3, 64, 64)
    expected = mq.predict(model, x)["logits"]
    np.testing.assert_allclose(mq.predict(mq.trace(model, x), x)["logits"], expected, atol=1e-4 * abs(expected).max())
    q = calibrated(model, x)
    assert sum(row["op"] == "conv2d" and bool(row["fused"]) for row in rows(q).values()) == 53
    for path in ("resnet.onnx", "resnet.tflite"):
        assert mq.export(q, path, check=x).samples == 2


def test_the_quantizers_of_quantize_layers_are_traced(kit):
    x = random(16, 4)
    net = filled(kit.sequence(kit.dense(4, 3)), 0.3)  # without a bias, which a graph would round too
    q = mq.calibrate(mq.quantize_layers(net, mq.Config("int3/last", "uint3")), x)
    assert_close(mq.predict(mq.trace(q, x), x), mq.predict(q, x))
