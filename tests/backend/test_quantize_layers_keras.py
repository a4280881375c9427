import copy
import warnings

import numpy as np
import pytest
from helpers import assert_same_state, model, random, refused, rows, span
from native_layers import check_layer, dense, framework, is_keras_before, matrix, rounded, subclassed

import multiquant as mq

pytestmark = pytest.mark.only("tensorflow")
DYNAMIC = mq.Config("int4/channel/last", "int4/token/dynamic")


@pytest.fixture
def keras():
    framework().utils.set_random_seed(0)
    return framework()


@pytest.mark.parametrize(
    ("name", "arguments", "shape", "weights", "inputs"),
    [
        ("Conv1D", (2, 2), (2, 5, 3), {"kernel": matrix()}, matrix()),
        ("Conv2D", (2, 2, 1, "valid", "channels_first"), (2, 3, 4, 5), {"kernel": matrix()}, matrix(0, 2, 3, 1)),
        ("Conv2DTranspose", (4, 2), (2, 3, 4, 3), {"kernel": matrix(0, 1, 3, 2)}, matrix()),
        ("DepthwiseConv2D", (2, 1, "valid", 2), (2, 3, 4, 3), {"kernel": matrix(columns=2)}, matrix()),
        (
            "SeparableConv1D",
            (2, 3),
            (2, 5, 3),
            {"depthwise_kernel": matrix(columns=2), "pointwise_kernel": matrix()},
            matrix(),
        ),
        ("EinsumDense", ("abc,cde->abde", (None, 2, 3)), (2, 3, 5), {"kernel": matrix(columns=2)}, matrix()),
        ("EinsumDense", ("...cd,ecd->...e", 4), (2, 2, 3), {"kernel": matrix(1, 2, 0)}, matrix(columns=2)),
        ("EinsumDense", ("ab...,bc->ac...", 4), (2, 3, 5), {"kernel": matrix()}, matrix(0, 2, 1)),
        ("Embedding", (5, 3), None, {"embeddings": matrix()}, None),
    ],
)
def test_each_kind_of_layer_computes_with_rounded_weights_and_inputs(keras, name, arguments, shape, weights, inputs):
    x = np.array([[0, 3], [4, 1]]) if shape is None else random(*shape)
    check_layer(getattr(keras.layers, name)(*arguments), x, weights, inputs)


def test_attention_rounds_the_operands_of_each_projection(keras):
    layer, x = keras.layers.MultiHeadAttention(2, 3, use_bias=False), random(2, 5, 4)
    layer(x, x)
    state = mq.state_dict(layer)
    q, k, v = (
        (rounded(x, 7, -1) @ rounded(state[f"{name}.kernel"].reshape(4, 6), 7, 0)).reshape(2, 5, 2, 3).swapaxes(1, 2)
        for name in ("query", "key", "value")
    )
    scores = np.exp(q @ k.swapaxes(-1, -2) / np.float32(3**0.5))
    attended = (scores / scores.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(2, 5, 6)
    expected = rounded(attended, 7, -1) @ rounded(state["attention_output.kernel"].reshape(6, 4), 7, 0)
    np.testing.assert_allclose(mq.predict(mq.quantize_layers(layer, DYNAMIC), (x, x)), expected, atol=1e-5)


def functional(keras):
    left, right = keras.Input((4,), name="left"), keras.Input((4,), name="right")
    inner = keras.Sequential([keras.layers.Dense(4, kernel_regularizer="l2"), keras.layers.Dropout(0.1)], name="inner")
    return keras.Model([left, right], keras.layers.Dense(1, name="head")(inner(left) * 2 + inner(right)))


@pytest.mark.slow
def test_a_functional_model_trains_and_saves_by_keras_s_own_methods(keras):
    original, x = functional(keras), [span(0, 1, 4), span(0, 1, 4)]
    original.compile("sgd", "mse")
    before, q = mq.state_dict(original), mq.quantize_layers(original)
    assert not q.compiled and original.compiled
    assert [(type(item), item.name) for item in q.layers] == [(type(item), item.name) for item in original.layers]
    assert q.layers[-1].get_config() == original.layers[-1].get_config()
    assert float(q.losses[0]) == float(original.losses[0])
    q.compile(keras.optimizers.Adam(0.05), "mse", jit_compile=False)
    losses = q.fit(x, x[0][:, 0], epochs=5, batch_size=64, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    assert q.get_layer("inner").layers[0].input_quant.range == (0, 1)
    assert_same_state(mq.state_dict(original), before)

    state, expected = mq.state_dict(q), mq.predict(q, tuple(x))
    q([item * 100 for item in x])  # a plain call is inference
    assert_same_state(mq.state_dict(q), state)
    q.save_weights("net.weights.h5")
    with warnings.catch_warnings(action="ignore"):  # of the optimizer's state
        (fresh := mq.quantize_layers(functional(keras))).load_weights("net.weights.h5")
    for twin in (fresh, copy.deepcopy(q)):
        np.testing.assert_array_equal(mq.predict(twin, {"right": x[1], "left": x[0]}), expected)


def test_tensorflow_checkpoints_and_keras_archives_restore_the_ranges(keras):
    import tensorflow as tf

    def build():
        return mq.quantize_layers(keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]))

    x, fresh = random(8, 4), [build(), build()]
    q = mq.calibrate(build(), x)
    tf.train.Checkpoint(model=fresh[0]).read(tf.train.Checkpoint(model=q).write("checkpoint"))
    q.save("net.keras")
    fresh[1].load_weights("net.keras")
    for twin in fresh:
        np.testing.assert_array_equal(mq.predict(twin, x), mq.predict(q, x))


def test_labels_are_not_taken_for_the_training_argument(keras):
    q = mq.quantize_layers(keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]))
    assert mq.calibrate(q, [(span(0, 2, 4), np.zeros(64))]).layers[0].input_quant.range == (0, 2)


def test_masks_pass_without_a_warning(keras):
    layers = [keras.layers.Embedding(5, 3, mask_zero=True), keras.layers.Dense(2), keras.layers.GlobalAvgPool1D()]
    q = mq.quantize_layers(keras.Sequential([keras.Input((None,), dtype="int64"), *layers]), DYNAMIC)
    with warnings.catch_warnings(action="error"):
        np.testing.assert_allclose(mq.predict(q, [[1, 2, 0, 0]]), mq.predict(q, [[1, 2]]), atol=1e-7)


def test_layers_in_lists_and_in_our_modules_are_quantized(keras):
    x = random(3, 4)
    listed = subclassed(lambda self, x: self.blocks[0]["fc"](x), blocks=[{"fc": dense(4, 2)}])
    for original in (listed, model(lambda self, x: self.fc(x), fc=dense(4, 2))):
        q = copy.deepcopy(mq.quantize_layers(original, DYNAMIC))
        expected = rounded(x, 7, 1) @ rounded(original.get_weights()[0], 7, 0)
        np.testing.assert_allclose(mq.predict(q, x), expected, atol=1e-6)


def test_a_long_chain_meets_no_recursion_limit(keras):
    y = x = keras.Input((2,))
    for _ in range(300):
        y = y + 1
    q = mq.quantize_layers(keras.Model(x, keras.layers.Dense(1, name="fc")(y)))
    assert rows(q)["fc"]["weights"] == "int8/channel"


def test_a_layer_without_weights_is_refused_unless_it_is_to_stay_float(keras):
    net = subclassed(lambda self, x: self.fc(x), fc=dense(2, 2), spare=keras.layers.Dense(2))
    with refused(ValueError, "Dense at 'spare'", "Call the model once", "{'spare': 'float'}"):
        mq.quantize_layers(net)
    assert rows(mq.quantize_layers(net, mq.Config(overrides={"spare": "float"})))["spare"]["weights"] == "float"


def test_kerass_own_quantization_cannot_bypass_the_quantizers(keras):
    net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, name="head")])
    q, x = copy.deepcopy(mq.quantize_layers(net, DYNAMIC)), random(3, 4)
    before = mq.predict(q, x)
    with refused(ValueError, "'head'", "on the float model"):
        q.quantize("int8")
        assert is_keras_before("3.16")  # which may leave out a layer that has children
        q.get_layer("head").quantize("int8")
    np.testing.assert_array_equal(mq.predict(q, x), before)
