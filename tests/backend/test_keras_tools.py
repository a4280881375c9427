"""What Keras's guide to fine-tuning uses: `trainable`, callbacks and `.keras` files."""

import copy
import importlib
import pickle
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same_state, python, random, refused, succeeded
from native_layers import subclassed
from native_twins import framework

import multiquant as mq
from multiquant import nn

pytestmark = pytest.mark.only("tensorflow")
X, Y = random(16, 4), random(16, 2, seed=1)
LEARNED = mq.Config(weights="int4/channel/learned")


@pytest.fixture
def keras():
    framework()
    return importlib.import_module("keras")


def backbone(keras, how, config=None):
    layers = [keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.ReLU()]
    net = keras.Sequential([keras.Input((4,)), *layers])
    return mq.calibrate(mq.quantize(net, config, example=X) if how == "graph" else mq.quantize_layers(net, config), X)


def with_head(keras, q):
    inputs = keras.Input((4,))
    outer = keras.Model(inputs, keras.layers.Dense(2)(q(inputs)))
    outer.compile(keras.optimizers.SGD(0.01, momentum=0.5), "mse", run_eagerly=True)
    return outer


def assert_same_weights(first, second):
    for a, b in zip(first.get_weights(), second.get_weights(), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


@pytest.mark.parametrize("how", ["graph", "layers"])
def test_trainable_false_holds_statistics_and_ranges_until_it_is_true_again(keras, how):
    q = backbone(keras, how, LEARNED if how == "graph" else None)
    before, features = mq.state_dict(q), mq.predict(q, X)
    q.trainable = False
    with_head(keras, q).fit(5 * X + 3, Y, verbose=0)
    assert_same_state(mq.state_dict(q), before)
    np.testing.assert_array_equal(mq.predict(q, X), features)

    q = copy.deepcopy(q)
    q.trainable = True
    with_head(keras, q).fit(5 * X + 3, Y, verbose=0)
    moved = [name for name, value in mq.state_dict(q).items() if not np.array_equal(value, before[name])]
    assert {"kernel", "gamma", "moving_mean", "max"} <= {name.rpartition(".")[2] for name in moved}


@pytest.mark.parametrize("frozen_by", ["keras", "mq.freeze"])
@pytest.mark.parametrize("is_whole", [False, True])
def test_trainable_true_releases_what_a_graph_model_holds(keras, frozen_by, is_whole):
    base = keras.Sequential([keras.layers.Dense(4), keras.layers.BatchNormalization(name="norm")], name="base")
    net = keras.Sequential([keras.Input((4,)), base, keras.layers.Dense(2)])
    base.trainable = frozen_by != "keras"
    q = mq.calibrate(mq.quantize(net, example=X), X)
    if frozen_by == "mq.freeze":
        mq.freeze(q, "base")
    assert len(q.trainable_weights) == 2
    (q if is_whole else q.base).trainable = True
    assert len(q.trainable_weights) == 6
    q(X + 1, training=True)
    assert mq.state_dict(q)["base.norm.moving_mean"].any()


def test_one_layer_of_a_graph_model_can_be_frozen():
    q = mq.calibrate(mq.quantize(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm(4), nn.Linear(4, 2)), example=X), X)
    getattr(q, "1").trainable, before = False, mq.state_dict(q)
    q(5 * X, training=True)
    moved = {name for name, value in mq.state_dict(q).items() if not np.array_equal(value, before[name])}
    assert "2.output_quant.max" in moved and not any(name.startswith("1.") for name in moved)
    assert len(q.trainable_weights) == 4


@pytest.mark.parametrize("how", ["graph", "layers"])
def test_callbacks_save_and_restore_a_model_that_goes_on_training_alike(keras, how):
    outer = with_head(keras, backbone(keras, how, LEARNED))
    stopping = keras.callbacks.EarlyStopping("loss", restore_best_weights=True)
    outer.fit(X, Y, verbose=0, callbacks=[keras.callbacks.ModelCheckpoint("best.keras"), stopping])
    twins = [keras.saving.load_model("best.keras"), pickle.loads(pickle.dumps(outer))]
    for twin in twins:
        np.testing.assert_array_equal(twin(X), outer(X))
    for item in (outer, twins[0]):
        item.fit(2 * X, Y, verbose=0, shuffle=False)
    assert_same_weights(twins[0], outer)
    assert mq.summary(twins[0].layers[1]).rows == mq.summary(outer.layers[1]).rows


@pytest.mark.filterwarnings("ignore:Skipping variable loading for optimizer")  # it has made no step
def test_a_file_keeps_what_was_frozen_and_a_clone_starts_afresh(keras):
    q = backbone(keras, "graph")
    q.trainable = False
    with_head(keras, q).save("frozen.keras")
    loaded = keras.saving.load_model("frozen.keras")
    loaded(5 * X, training=True)
    assert_same_state(mq.state_dict(loaded.layers[1]), mq.state_dict(q))
    assert len(loaded.trainable_weights) == 2
    fresh = mq.state_dict(keras.models.clone_model(loaded).layers[1])
    (kernel,) = (name for name in fresh if name.endswith("kernel"))
    assert 0 < np.abs(fresh[kernel]).max() <= 0.5 and not fresh["input.output_quant.seen"]


def test_a_file_holds_attention_subclasses_and_parts_of_a_layerwise_model(keras):
    class Net(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.attention, self.head = keras.layers.MultiHeadAttention(2, 2), keras.layers.Dense(2)

        def call(self, x):
            return self.head(self.attention(x, x))

    x, net = random(4, 3, 4), Net()
    net(x)
    q = mq.calibrate(mq.quantize_layers(net, mq.Config(weights="int3/channel", delay=2)), x)
    inputs = keras.Input((3, 4))
    for item in (q, keras.Model(inputs, q.attention(inputs, inputs))):
        item.save("net.keras")
        loaded = keras.saving.load_model("net.keras", custom_objects={"Net": Net})
        assert type(loaded) is type(item)
        np.testing.assert_array_equal(loaded(x), item(x))
    assert "multiquant" not in net.to_json()


def test_a_file_holds_our_layers_and_custom_quantizers(keras):
    class Halves(nn.Module):
        def forward(self, x):
            return mq.ops.round(2 * x) / 2

    layers = nn.Sequential(nn.Linear(4, 4, weight_quant="int3"), nn.BatchNorm(4, eps=0.5), nn.ReLU())
    q = mq.quantize(nn.Sequential(nn.Linear(4, 4)), mq.Config(weights=Halves(), activations="float"), example=X)
    outer = keras.Sequential([keras.Input((4,)), mq.quantize_layers(layers, mq.Config(activations="uint2")), q])
    outer(X, training=True)
    outer.save("net.keras")
    loaded = keras.saving.load_model("net.keras", custom_objects={"Halves": Halves})
    np.testing.assert_array_equal(loaded(X, training=False), outer(X, training=False))
    with refused(TypeError, "Model", "save_weights_only=True"):
        type("Model", (nn.ModuleList,), {})([nn.ReLU()]).get_config()


@pytest.mark.slow
def test_a_new_process_loads_a_file_after_one_import(keras):
    outer = keras.Sequential([keras.Input((4,)), backbone(keras, "graph"), backbone(keras, "layers")])
    outer.save("net.keras")
    np.save("x", X)
    program = "import keras, numpy\nfrom multiquant import quantize\n"
    program += "numpy.save('y', keras.saving.load_model('net.keras')(numpy.load('x.npy')))"
    succeeded(python("-c", program, MULTIQUANT_BACKEND="tensorflow"))
    np.testing.assert_array_equal(np.load("y.npy"), outer(X))


@pytest.mark.parametrize("what", [{"weights": False}, {"ranges": False}, {}])
def test_files_and_pickles_keep_what_freeze_holds_in_a_layerwise_model(keras, what):
    ours = mq.quantize_layers(nn.Sequential(nn.Linear(4, 4, weight_quant="int4/learned"), nn.BatchNorm(4)))
    q = keras.Sequential([keras.Input((4,)), backbone(keras, "layers", LEARNED), mq.calibrate(ours, X)])
    count = len(q.trainable_weights)
    mq.freeze(q, **what)
    q.save("q.keras")
    twins = [keras.saving.load_model("q.keras"), pickle.loads(pickle.dumps(q))]
    q(5 * X, training=True)
    for twin in twins:
        assert [item.trainable for item in twin.weights] == [item.trainable for item in q.weights]
        twin(5 * X, training=True)
        assert_same_weights(twin, q)
        mq.unfreeze(twin)
        assert len(twin.trainable_weights) == count


def test_a_legacy_file_of_a_layerwise_model_is_refused_before_it_is_written(keras):
    with refused(ValueError, ".h5", ".keras"):
        with_head(keras, backbone(keras, "layers")).save("q.h5")
    assert not Path("q.h5").exists()
    plain = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    plain.save("plain.h5")
    assert_same_weights(keras.saving.load_model("plain.h5"), plain)


@pytest.mark.parametrize("recursive", [False, True])
def test_a_clone_of_a_layerwise_model_has_its_quantizers(keras, recursive):
    q = backbone(keras, "layers")
    for item in (q, with_head(keras, q)):
        clone = keras.models.clone_model(item, recursive=recursive)
        assert not np.array_equal(clone.get_weights()[0], item.get_weights()[0])
        clone.set_weights(item.get_weights())
        np.testing.assert_array_equal(clone(X), item(X))
    with pytest.warns(UserWarning, match="without the quantizers"):
        keras.models.clone_model(q, clone_function=lambda layer: type(layer).from_config(layer.get_config()))


def test_a_normalization_layer_uses_the_statistics_that_are_loaded(keras):
    layers, x = keras.layers, random(64, 3) * 4 + 9
    source, *twins = (keras.Sequential([layers.Input((3,)), layers.Normalization(name="n")]) for _ in range(3))
    source.layers[0].adapt(x)
    twins[0].predict(x, verbose=0)
    mq.save(source, "net.safetensors")
    mq.load("net.safetensors", into=twins[0])
    mq.load_state_dict(twins[1], mq.state_dict(source))
    for twin in twins:
        np.testing.assert_allclose(twin.predict(x, verbose=0), (x - x.mean(0)) / x.std(0), atol=1e-5)


@pytest.mark.parametrize("how", ["graph", "copied graph", "layers"])
def test_optimizers_choose_variables_by_name(keras, how):
    q = backbone(keras, how.split()[-1], LEARNED)
    q = copy.deepcopy(q) if how == "copied graph" else q
    optimizer, before = keras.optimizers.AdamW(0.5, weight_decay=1), mq.state_dict(q)
    optimizer.exclude_from_weight_decay(var_names=["gamma", "step"])
    optimizer.apply([0 * variable for variable in q.trainable_variables], q.trainable_variables)
    after = mq.state_dict(q)
    factors = {"kernel": 0.5, "gamma": 1, "step": 1}
    for kind, factor in factors.items():
        name = next(name for name in before if name.endswith(kind))
        np.testing.assert_allclose(after[name], before[name] * factor, rtol=1e-6)
        assert kind == "step" or any(v.path.endswith(name.replace(".", "/")) for v in q.variables)
    assert len({variable.path for variable in q.variables}) == len(q.variables)


def test_a_graph_layer_warns_of_its_order_of_weights_and_of_another_activation(keras):
    net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax", name="head")])
    layer = mq.trace(net, X)["head"]
    with pytest.warns(UserWarning, match="bias before its kernel"):
        assert [x.shape for x in layer.get_weights()] == [(3,), (4, 3)]
    with pytest.warns(UserWarning, match="activation' to None does not change"):
        layer.activation = None


def test_a_batch_norm_with_a_mask_is_named_as_dropped(keras):
    layers = [keras.layers.Masking(), keras.layers.BatchNormalization(), keras.layers.GlobalAveragePooling1D()]
    with pytest.warns(UserWarning, match="BatchNormalization with a mask, which stays in eval mode"):
        mq.trace(keras.Sequential([keras.Input((5, 4)), *layers]), random(2, 5, 4))


@pytest.mark.parametrize("how", ["graph", "layers"])
def test_a_model_around_a_refined_one_traces_it_again(keras, how):
    q, x = backbone(keras, how, mq.Config("int2/channel")), random(128, 4)
    outer = subclassed(lambda self, x: self.q(x), q=q)
    before = outer.predict(x, verbose=0)
    mq.refine(q, x, progress=False)
    expected = mq.predict(q, x)
    assert np.abs(before - expected).max() > 0.1
    np.testing.assert_allclose(outer.predict(x, verbose=0), expected, atol=0.03)
