"""Keras's automatic layer names differ between equal models, and their numbers may be in another order."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from helpers import refused
from native_layers import framework

import multiquant as mq
from multiquant.ir import checkpoint

pytestmark = pytest.mark.only("tensorflow")
X = np.random.default_rng(0).standard_normal((16, 4)).astype(np.float32)
NUMBERS = pytest.mark.parametrize(("saved", "own"), [((5, 9), (5, 0)), ((0, 1), (1, 0)), ((3, 2), (9, 10))])


def name(stem, number):
    return f"{stem}_{number}" if number else stem


def net(numbers, stem="dense", norms=True):
    """Two equal blocks, whose layers have the names that Keras would give them at these counts."""
    keras = framework()
    x = first = keras.Input((4,))
    for number in numbers:
        x = keras.layers.Dense(4, "tanh", name=name(stem, number))(x)
        if norms:
            x = keras.layers.BatchNormalization(gamma_initializer="uniform", name=name("batch_normalization", number))(
                x
            )
    return keras.Model(first, x)


def quantized(numbers, **options):
    return mq.calibrate(mq.quantize_layers(net(numbers, **options)), X)


def assert_same_weights(actual, expected):
    for a, b in zip(actual.get_weights(), expected.get_weights(), strict=True):
        np.testing.assert_array_equal(a, b)


def save_without_order(model):
    mq.save(model, "file")
    checkpoint.write(dataclasses.replace(checkpoint.read(Path("file")), order=None), Path("file"))


@NUMBERS
def test_copy_weights_pairs_layers_by_their_place(saved, own):
    source = net(saved)
    mq.save(mq.quantize(source, example=X), "file")
    assert_same_weights(mq.copy_weights(mq.load("file"), net(own)), source)
    graph = mq.copy_weights(source, mq.trace(net(own), X))
    np.testing.assert_allclose(mq.predict(graph, X), source(X), atol=1e-6)


def test_copy_weights_takes_ranges_along():
    source = quantized((0, 1))
    assert_same_weights(mq.copy_weights(mq.trace(source, X), quantized((1, 0))), source)


def test_copy_weights_pairs_quantizers_that_are_layers():
    def build(numbers):
        keras, quantizers = framework(), [mq.nn.Quantizer("int8") for _ in numbers]
        for quantizer, number in zip(quantizers, numbers, strict=True):
            vars(quantizer)["name"] = name("quantizer", number)
        return keras.Sequential([keras.Input((4,)), quantizers[0], keras.layers.Dense(4), quantizers[1]])

    source = mq.calibrate(build((5, 9)), X)
    assert_same_weights(mq.copy_weights(mq.trace(source, X), build((5, 0))), source)


@NUMBERS
def test_load_pairs_layers_by_their_place(saved, own):
    mq.save(source := quantized(saved), "file")
    assert_same_weights(mq.load("file", into=quantized(own)), source)


def test_a_graph_model_inside_a_keras_model_is_paired_by_place():
    source, other = (
        framework().Sequential([framework().Input((4,)), mq.trace(net(numbers), X)]) for numbers in ((5, 9), (5, 0))
    )
    mq.save(source, "file")
    np.testing.assert_array_equal(mq.load("file", into=other)(X), source(X))


def test_names_that_the_author_chose_are_paired_by_name():
    mq.save(source := net((1, 2), "head", norms=False), "file")
    loaded = mq.load("file", into=net((2, 1), "head", norms=False))
    assert_same_weights(loaded.get_layer("head_1"), source.get_layer("head_1"))


def test_a_file_without_an_order_is_paired_by_its_quantizers_or_else_by_numbers():
    save_without_order(source := quantized((5, 9), norms=False))
    assert_same_weights(mq.load("file", into=quantized((5, 0), norms=False)), source)
    save_without_order(source := net((1, 0)))
    assert_same_weights(mq.load("file", into=net((10, 9))), source)
    with pytest.warns(UserWarning, match="may be swapped"):
        mq.load("file", into=net((5, 9)))


def test_loaders_that_go_by_name_do_not_swap_silently():
    source, other = net((1, 0), norms=False), net((0, 1), norms=False)
    with refused(ValueError, "another order"):
        mq.load_state_dict(other, mq.state_dict(source))
    with pytest.warns(UserWarning, match="another order"):
        mq.load_state_dict(source, dict(sorted(mq.state_dict(source).items())))
    mq.save(mq.trace(source, X), "file")
    for model in (other, net((5, 0), norms=False)):
        with refused(ValueError, "names of your own"):
            mq.load("file", into=mq.trace(model, X))


@pytest.mark.trains
def test_a_run_resumes_with_each_layers_own_optimizer_state():
    whole, stopped, resumed = (net(numbers, norms=False) for numbers in ((0, 1), (0, 1), (1, 0)))
    stopped.set_weights(whole.get_weights())
    for model, epochs, path in ((whole, 2, None), (stopped, 1, "run"), (resumed, 2, "run")):
        mq.fit(model, (X, X), loss=mq.ops.mse, epochs=epochs, seed=0, checkpoint=path)
    assert_same_weights(resumed, whole)


def test_copies_of_a_branched_model_keep_their_pairs():
    keras = framework()

    class Listed(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.blocks = [keras.layers.Dense(4) for _ in range(2)][::-1]
            self.dense_2, self.dense_1 = keras.layers.Dense(4), keras.layers.Dense(4)

        def call(self, x):
            return self.dense_2(self.blocks[1](self.dense_1(self.blocks[0](x))))

    def build():
        x, (last, left, shared, right) = keras.Input((4,)), (keras.layers.Dense(4) for _ in range(4))
        return keras.Model(x, last(Listed()(shared(left(x))) - right(shared(x))))

    source = build()
    graph = mq.trace(source, X)
    for twin in (build(), keras.models.clone_model(source, clone_function=lambda layer: layer)):
        np.testing.assert_array_equal(mq.copy_weights(graph, twin)(X), source(X))
    layered = mq.calibrate(mq.quantize_layers(source), X)
    np.testing.assert_allclose(mq.copy_weights(layered, mq.trace(build(), X))(X), source(X), atol=1e-5)
    mq.save(layered, "file")
    np.testing.assert_array_equal(mq.load("file", into=mq.quantize_layers(build()))(X), layered(X))
