"""A Keras model's constraints, penalties and logits take part in training as they do in Keras."""

import importlib

import numpy as np
import pytest
from helpers import random
from native_twins import framework

import multiquant as mq
from multiquant import nn, ops

pytestmark = pytest.mark.only("tensorflow")
X, Y = random(16, 4), random(16, 3, seed=1)


@pytest.fixture
def keras():
    framework()
    return importlib.import_module("keras")


def penalized(keras):
    class Restless(keras.layers.Dense):
        def call(self, x):
            y = super().call(x)
            self.add_loss(0.3 * keras.ops.mean(keras.ops.abs(y)))
            return y

    options = {"kernel_regularizer": keras.regularizers.L2(0.2), "activity_regularizer": keras.regularizers.L1(0.1)}
    net = keras.Sequential([keras.Input((4,)), Restless(3, kernel_constraint="non_neg", **options)])
    net.set_weights([random(4, 3, seed=2), random(3, seed=3)])
    return net


@pytest.mark.parametrize("how", ["native", "layers", "inside a module"])
def test_fit_takes_the_steps_of_keras_with_penalties_and_constraints(keras, how):
    ours, theirs = penalized(keras), penalized(keras)
    if how == "layers":
        ours, theirs = (mq.calibrate(mq.quantize_layers(net), X) for net in (ours, theirs))
    theirs.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=True)
    losses = [float(theirs.test_on_batch(X, Y))]
    theirs.fit(X, Y, batch_size=16, epochs=2, shuffle=False, verbose=0)
    trained = nn.Sequential(ours) if how == "inside a module" else ours
    history = mq.fit(trained, [(X, Y)], epochs=2, optimizer="sgd", lr=0.1, schedule="constant", loss=ops.mse)
    assert history["loss"][:1] == pytest.approx(losses, rel=1e-5)
    assert ours.get_weights()[0].min() == 0
    for actual, expected in zip(ours.get_weights(), theirs.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def test_adam_constrains_only_what_it_updates(keras):
    layer = keras.layers.Dense(2, kernel_constraint="non_neg", bias_constraint="non_neg")
    layer.build((None, 1))
    layer.set_weights([np.array([[0.25, 2.0]]), np.array([-1.0, -1.0])])
    mq.optim.Adam(layer, 0.5).step({name: np.ones((1, 2)) for name in mq.parameters(layer) if "kernel" in name})
    np.testing.assert_allclose(layer.get_weights()[0], [[0, 1.5]], rtol=1e-5)
    assert layer.get_weights()[1].tolist() == [-1, -1]


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_cross_entropy_of_a_graph_models_probabilities_trains_on_the_logits(keras, activation):
    tf, is_softmax = framework(), activation == "softmax"
    net, bare = (keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, f, name="d")]) for f in (activation, None))
    for each in (net, bare):
        each.set_weights([12 * random(4, 3, seed=2), np.zeros(3)])
    q, logits = (mq.calibrate(mq.quantize(each, example=X), X) for each in (net, bare))
    mq.freeze(q, weights=False)
    mq.freeze(logits, weights=False)
    kind = keras.losses.CategoricalCrossentropy if is_softmax else keras.losses.BinaryCrossentropy
    labels, x = np.eye(3, dtype="float32")[Y.argmax(-1)], tf.constant(X)

    def loss_and_gradient(model, from_logits=False, **mode):
        with tf.GradientTape() as tape:
            value = kind(from_logits=from_logits)(labels, model(x, **mode))
        return value, tape.gradient(value, next(w for w in model.trainable_weights if w.shape == (4, 3)))

    inputs = keras.Input((4,))
    outer, following_the_mode = keras.Model(inputs, q(inputs)), tf.function(lambda: loss_and_gradient(q))
    q.train()
    expected = loss_and_gradient(logits, True, training=True)
    assert float(expected[0]) == pytest.approx(float(loss_and_gradient(net)[0]), rel=0.02)
    compiled = tf.function(lambda: loss_and_gradient(outer, training=True))
    for found in (loss_and_gradient(outer, training=True), compiled(), following_the_mode()):
        for actual, wanted in zip(found, expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-6)
    q.eval()
    shipped = float(kind()(labels, mq.predict(q, X)))
    assert float(following_the_mode()[0]) == pytest.approx(shipped, rel=1e-2)
    assert float(loss_and_gradient(q)[0]) == pytest.approx(shipped, rel=1e-6)
