"""quantize_layers, on models of mq.nn and on the same models in the framework's own layers."""

import copy
import inspect
import types

import native_layers as native
import numpy as np
import pytest
from helpers import FRAMEWORKS, assert_same_state, model, random, refused, rows, span
from hypothesis import given, settings
from hypothesis import strategies as st
from native_layers import in_eval, in_training, outputs_last, rounded, rounded_in_groups, weight_of

import multiquant as mq
from multiquant import nn, ops

OURS = types.SimpleNamespace(dense=nn.Linear, sequential=nn.Sequential, subclassed=model)
DYNAMIC = mq.Config("int4/channel/last", "int4/token/dynamic")


@pytest.fixture(params=[OURS, pytest.param(native, marks=pytest.mark.only(*FRAMEWORKS))], ids=["nn", "native"])
def kit(request):
    return request.param


def net(kit):
    def forward(self, x):
        return self.head(self.body(x))

    made = kit.subclassed(forward, body=kit.sequential(kit.dense(4, 5), kit.dense(5, 5)), head=kit.dense(5, 3))
    made(mq.tensor(random(1, 4)))
    return made


def operands(layer):
    return outputs_last(layer, mq.to_numpy(weight_of(layer))), mq.to_numpy(layer.bias)


def layer_rows(q):
    return [row for row in mq.summary(q).rows if row["weights"]]


@settings(max_examples=4)
@given(st.integers(1, 7), st.integers(1, 4), st.integers(1, 8))
def test_groups_run_along_the_inputs_of_each_output(kit, inputs, outputs, size):
    layer, x = kit.dense(inputs, outputs), random(3, inputs)
    weight, bias = operands(layer)
    q = mq.quantize_layers(layer, mq.Config(f"int3/group{size}/last", "int4/token/dynamic"))
    expected = rounded(x, 7, 1) @ rounded_in_groups(weight, 3, size) + bias
    np.testing.assert_allclose(mq.predict(q, x), expected, atol=1e-5)


def test_our_convolutions_and_embeddings_are_covered():
    conv, table, x = nn.Conv1d(3, 2, 1), nn.Embedding(5, 3), np.array([[4, 0, 2]])
    q = mq.quantize_layers(nn.Sequential(table, conv), DYNAMIC)
    looked_up = rounded(mq.to_numpy(table.weight), 7, 0)[x]
    expected = rounded(looked_up, 7, -1) @ rounded(mq.to_numpy(conv.weight)[0], 7, 0)
    np.testing.assert_allclose(mq.predict(q, x), expected, atol=1e-6)


def test_the_copy_keeps_class_signature_and_names_and_the_original_is_untouched(kit):
    original, x = net(kit), random(6, 4)
    before, plain = mq.state_dict(original), mq.predict(original, x)
    q = mq.calibrate(mq.quantize_layers(original), x)
    assert (type(q), type(q.head)) == (type(original), type(original.head))
    method = next(name for name in ("forward", "call", "construct") if hasattr(q.head, name))
    assert inspect.signature(getattr(q.head, method)) == inspect.signature(getattr(original.head, method))
    state = mq.state_dict(q)
    assert_same_state({name: value for name, value in state.items() if "_quant." not in name}, before)
    assert 0 < np.abs(mq.predict(q, x) - plain).max() < 0.05 * np.abs(plain).max()
    mq.load_state_dict(q, {name: value * 0 for name, value in state.items()})
    assert_same_state(mq.state_dict(original), before)
    np.testing.assert_array_equal(mq.predict(original, x), plain)


@pytest.mark.trains
@pytest.mark.parametrize("shared", ["layer", "weight"])
def test_tied_weights_stay_tied_after_save_and_load(kit, shared):
    def build():
        first = kit.dense(2, 2)
        second = first if shared == "layer" else kit.dense(2, 2)
        if shared == "weight":
            native.tie(second, first)
        return kit.subclassed(lambda self, x: self.b(self.a(x)), a=first, b=second)

    config, x = mq.Config("int4/channel/last", "float"), random(5, 2)
    q = mq.quantize_layers(build(), config)
    (name,) = [name for name, value in mq.parameters(q).items() if len(value.shape) == 2]
    weight, bias = operands(q.a)
    weight, ones = rounded(weight, 7, 0), np.ones((5, 2))
    grads = mq.value_and_grad(lambda: ops.sum(q(mq.tensor(x))), wrt=q)()[1]
    both_uses = (x @ weight + bias).T @ ones + x.T @ ones @ weight.T
    np.testing.assert_allclose(outputs_last(q.a, mq.to_numpy(grads[name])), both_uses, atol=1e-5)
    mq.optim.SGD(q, 0.1).step(grads)
    mq.save(q, "tied.safetensors")
    loaded = mq.load("tied.safetensors", into=mq.quantize_layers(build(), config))
    for item in (q, loaded, copy.deepcopy(q)):
        assert weight_of(item.a) is weight_of(item.b)
        np.testing.assert_array_equal(mq.predict(item, x), mq.predict(q, x))
    assert sum(row["bytes"] for row in mq.summary(q).rows) == 2 + 2 * 4


def test_an_override_reaches_a_shared_layer_by_either_name(kit):
    layer = kit.dense(2, 2)
    twice = kit.subclassed(lambda self, x: self.b(self.a(x)), a=layer, b=layer)
    assert rows(mq.quantize_layers(twice, mq.Config(overrides={"b": "float"})))["a"]["weights"] == "float"


def test_nested_layers_are_quantized_and_can_be_overridden(kit):
    found = layer_rows(mq.quantize_layers(net(kit)))
    assert [row["name"].partition(".")[0] for row in found] == ["body", "body", "head"]
    assert {(row["weights"], row["activations"], row["note"]) for row in found} == {
        ("int8/channel", "uint8", "has seen no data")
    }
    assert [row["bytes"] for row in found] == [20 + 20, 25 + 20, 15 + 12]
    overrides = {"body.*": "float", "head": {"weights": "int6"}, "h*": {"activations": "int8/dynamic"}}
    found = layer_rows(mq.quantize_layers(net(kit), mq.Config(overrides=overrides)))
    assert [(row["weights"], row["activations"], row["note"]) for row in found] == [
        *[("float", "float", "float by the config")] * 2,
        ("int6", "int8/dynamic", ""),
    ]


def test_a_fresh_model_takes_the_saved_state(kit):
    x, config = random(8, 4), mq.Config(overrides={"head": {"weights": "int4/group2", "activations": "uint4"}})
    q = mq.calibrate(mq.quantize_layers(net(kit), config), x)
    mq.save(q, "net.safetensors")
    loaded = mq.load("net.safetensors", into=mq.quantize_layers(net(kit), config))
    np.testing.assert_array_equal(mq.predict(loaded, x), mq.predict(q, x))
    with refused(ValueError, "'int6'"):
        mq.load("net.safetensors", into=mq.quantize_layers(net(kit), mq.Config("int6")))

    layer = mq.calibrate(mq.quantize_layers(kit.dense(4, 3)), x)
    fresh = mq.quantize_layers(kit.dense(4, 3))
    mq.load_state_dict(fresh, mq.state_dict(layer))
    np.testing.assert_array_equal(mq.predict(fresh, x), mq.predict(layer, x))


def test_ranges_move_only_in_training(kit):
    q, large, labels = mq.quantize_layers(kit.dense(4, 3)), span(0, 100, 4), np.zeros(64, int)
    with refused(ValueError, "'input_quant'", "mq.calibrate"):
        mq.predict(q, large)
    in_training(q, mq.tensor(span(0, 1, 4)))
    assert q.input_quant.range == (0, 1)
    before = mq.state_dict(q)
    mq.predict(q, large)
    mq.evaluate(q, (large, labels))
    in_eval(q, mq.tensor(large))
    assert_same_state(mq.state_dict(q), before)


@pytest.mark.trains
def test_fit_trains_the_copy_and_validation_leaves_no_trace():
    x, labels = span(0, 1, 4), np.arange(64) // 32
    q = mq.quantize_layers(native.dense(4, 2))
    twin = copy.deepcopy(q)
    losses = mq.fit(q, (x, labels), epochs=3, lr=0.05, seed=0)["loss"]
    mq.fit(twin, (x, labels), epochs=3, lr=0.05, seed=0, validation=(x * 100, labels))
    assert losses[-1] < losses[0]
    assert_same_state(mq.state_dict(twin), mq.state_dict(q))


def test_a_deep_copy_is_quantized_and_has_its_own_state(kit):
    x = random(8, 4)
    q = mq.calibrate(mq.quantize_layers(net(kit), mq.Config("int3/channel/last")), x)
    twin, expected = copy.deepcopy(q), mq.predict(q, x)
    mq.load_state_dict(q, {name: value * 0 for name, value in mq.state_dict(q).items()})
    np.testing.assert_array_equal(mq.predict(twin, x), expected)
    assert [row["weights"] for row in layer_rows(twin)] == ["int3/channel/last"] * 3


def test_quantizing_again_replaces_what_a_config_made(kit):
    original, x = net(kit), random(8, 4)
    config = mq.Config("int6/channel", "float")
    once, again = (mq.quantize_layers(item, config) for item in (original, mq.quantize_layers(original, DYNAMIC)))
    assert_same_state(mq.state_dict(again), mq.state_dict(once))
    np.testing.assert_array_equal(mq.predict(again, x), mq.predict(once, x))


def test_written_quantizers_are_kept_and_other_layers_are_explained():
    layers = nn.Sequential(nn.Linear(2, 2, weight_quant="binary"), nn.LayerNorm(2), nn.LSTM(2, 2))
    found = rows(mq.quantize_layers(mq.quantize_layers(layers)))
    assert (found["0"]["weights"], found["0"]["activations"]) == ("binary", "uint8")
    for name in "12":
        assert (found[name]["weights"], found[name]["note"]) == ("float", "no dense, convolution or embedding layer")


@pytest.mark.parametrize("own", [False, True])
def test_a_delay_holds_back_built_in_and_custom_quantizers(kit, own):
    def doubled(channels):
        assert channels == 3
        return model(lambda self, x: x * mq.tensor([1.0, 2.0, 3.0]))

    layer, x = kit.dense(4, 3), random(2, 4)
    weight, bias = operands(layer)
    q = mq.quantize_layers(layer, mq.Config(doubled if own else "int3/channel/last", "float", delay=2))
    changed = weight * [1, 2, 3] if own else rounded(weight, 3, 0)
    for call, used in ((in_eval, changed), (in_training, weight), (in_training, changed)):
        np.testing.assert_allclose(mq.to_numpy(call(q, mq.tensor(x))), x @ used + bias, atol=1e-5)


def test_learned_steps_start_from_the_weights(kit):
    layer = kit.dense(16, 3)
    largest = np.abs(operands(layer)[0]).max(0)
    scale = mq.quantize_layers(layer, mq.Config("int4/channel")).weight_quant.scale
    assert ((largest / 14 < scale) & (scale < largest / 6.99)).all()


def test_frozen_layers_hold_their_weights_and_ranges_until_released(kit):
    q = mq.calibrate(mq.quantize_layers(net(kit), mq.Config(activations="uint8/last")), span(0, 1, 4))
    names, before = list(mq.parameters(q)), mq.state_dict(q)
    mq.freeze(q, "body")
    assert list(mq.parameters(q)) == [name for name in names if name.startswith("head")]
    in_training(q, mq.tensor(span(-9, 9, 4)))
    moved = {name for name, value in mq.state_dict(q).items() if (value != before[name]).any()}
    assert moved and all(name.startswith("head.input_quant") for name in moved)
    mq.unfreeze(q)
    assert list(mq.parameters(q)) == names


@pytest.mark.only(*FRAMEWORKS)
def test_freeze_holds_a_native_batch_norm():
    f, x = native.framework(), mq.tensor(random(8, 4))
    norm = f.layers.BatchNormalization() if mq.backend() == "tensorflow" else f.nn.BatchNorm1d(3)
    original = native.sequential(native.dense(4, 3), norm)
    original(x)
    q = mq.quantize_layers(original, mq.Config(activations="float"))
    mq.freeze(q)
    before = mq.state_dict(q)
    np.testing.assert_allclose(mq.to_numpy(in_training(q, x)), mq.predict(q, x), atol=1e-6)
    assert_same_state(mq.state_dict(q), before)
    mq.unfreeze(q)
    in_training(q, x)
    assert any((value != before[name]).any() for name, value in mq.state_dict(q).items() if "mean" in name)


def test_dicts_are_passed_as_keywords(kit):
    def forward(self, left, right, factor=1.0):
        return {"logits": self.fc(left - right) * factor}

    q = mq.quantize_layers(kit.subclassed(forward, fc=kit.dense(1, 2)), mq.Config(activations="uint8/minmax"))
    batch = {"right": span(0, 1, 1), "left": span(0, 3, 1)}
    mq.calibrate(q, [batch, types.MappingProxyType({"left": [[1.0]], "right": [[2.0]]})])
    assert q.fc.input_quant.range == (-1, 2)
    scores = mq.predict(q, (batch["left"], batch["right"]))["logits"]
    np.testing.assert_allclose(mq.predict(q, batch | {"factor": 2.0}, batch_size=40)["logits"], 2 * scores, atol=1e-6)
    assert mq.evaluate(q, (batch, scores.argmax(1)))["accuracy"] == 1
    with refused(TypeError, "'lfet'", "'left'"):
        mq.calibrate(q, [{"lfet": batch["left"], "right": batch["right"]}])
    with refused(ValueError, "unequal lengths"):
        mq.calibrate(q, batch | {"left": random(3, 1)})
    with refused(TypeError, "names to arrays"):
        mq.calibrate(q, [{"left": "text"}])


def test_bad_input_is_refused_or_gets_a_warning(kit):
    with refused(ValueError, "'haed'", "'head'"):
        mq.quantize_layers(net(kit), mq.Config(overrides={"haed": "float"}))
    with refused(TypeError, "mq.Config", "'int8'"):
        mq.quantize_layers(net(kit), "int8")
    with refused(TypeError, "Expected a model"):
        mq.quantize_layers(len)
    with refused(TypeError, "traced", "mq.quantize"):
        mq.quantize_layers(mq.trace(nn.Linear(2, 2), random(1, 2)))
    with pytest.warns(UserWarning, match="nothing is quantized"):
        mq.quantize_layers(nn.ReLU())
    with pytest.warns(UserWarning, match="freeze_bn_delay"):
        mq.quantize_layers(net(kit), mq.Config(freeze_bn_delay=3))


@pytest.mark.only("tensorflow")
def test_fit_puts_keras_layers_in_training_mode():
    import keras

    a, b = keras.Input((2,)), keras.Input((2,))
    norm = keras.layers.BatchNormalization(momentum=0.0)
    q = mq.quantize_layers(keras.Model([a, b], keras.layers.Dense(2)(norm(a) + b)))
    x = np.full((8, 2), 3, np.float32)
    mq.fit(q, ((x, x), np.zeros(8, int)), progress=False)
    assert q.get_layer(norm.name).moving_mean.numpy().tolist() == [3, 3]
