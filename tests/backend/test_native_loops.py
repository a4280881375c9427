"""A quantized model in each framework's own loop, with its own optimizer and data pipeline."""

import numpy as np
import pytest
from helpers import assert_same_state, few_digits, model, random, small_net

import multiquant as mq
from multiquant import nn

X, Y = few_digits()
RANGE = "input.output_quant.max"


def quantized(**config):
    return mq.quantize(small_net(), mq.Config(**config), example=X)


def check_loop(q, step, infer):
    """`step` trains on a batch and returns the loss. `infer` is made once and has to follow the mode."""
    losses = [float(step(X, Y)) for _ in range(15)]
    assert losses[-1] < losses[0] / 2
    trained = mq.state_dict(q)
    assert trained[RANGE] == 1
    infer(2 * X)
    assert mq.state_dict(q)[RANGE] > 1
    mq.load_state_dict(q, trained)
    q.eval()
    infer(100 * X)
    assert_same_state(mq.state_dict(q), trained)


@pytest.mark.only("torch")
def test_a_model_trains_with_torch_optim_and_a_data_loader():
    import torch

    q = quantized()
    assert isinstance(q, torch.nn.Module)
    assert q.state_dict().keys() == mq.state_dict(q).keys()
    optimizer = torch.optim.Adam(q.parameters(), 0.02)

    def step(x, y):
        optimizer.zero_grad()
        # Two passes before one backward pass: the second must not spoil what the first saved.
        loss = sum(torch.nn.functional.cross_entropy(q(torch.tensor(x)), torch.tensor(y)) for _ in range(2))
        loss.backward()
        optimizer.step()
        return loss.item()

    check_loop(q, step, q)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y)), 50)
    assert mq.evaluate(q, loader) == pytest.approx(mq.evaluate(q, (X, Y), batch_size=50))
    assert len(mq.fit(q, loader, epochs=2)["loss"]) == 2


@pytest.mark.only("torch")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_torch_autocast_leaves_the_state_in_float32(dtype):
    import torch

    q = quantized()
    with torch.autocast("cpu", getattr(torch, dtype)):
        y = q(torch.tensor(X))
    y.float().square().mean().backward()
    assert y.dtype == getattr(torch, dtype)
    assert all(p.grad.isfinite().all() and p.grad.any() for p in q.parameters())
    assert {value.dtype for value in q.state_dict().values()} == {torch.float32}


@pytest.mark.only("torch")
@pytest.mark.compiles
def test_torch_compiles_a_model_once():
    import torch

    graphs = []
    q = quantized(weights="int4/channel", activations="uint4", delay=2, freeze_bn_delay=3)
    compiled = torch.compile(q, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    for _ in range(4):
        compiled(torch.tensor(X)).sum().backward()
    assert (len(graphs), mq.state_dict(q)["training_calls"]) == (1, 4)


@pytest.mark.only("tensorflow")
@pytest.mark.slow
def test_a_model_trains_with_a_gradient_tape_under_tf_function():
    q = quantized()
    import keras
    import tensorflow as tf

    assert isinstance(q, keras.layers.Layer)
    optimizer = keras.optimizers.Adam(0.02)

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(y, q(x), from_logits=True))
        optimizer.apply(tape.gradient(loss, q.trainable_variables), q.trainable_variables)
        return loss

    check_loop(q, step, tf.function(lambda x: q(x)))
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).filter(lambda x, y: True).batch(50)
    assert mq.evaluate(q, dataset) == pytest.approx(mq.evaluate(q, (X, Y), batch_size=50))
    assert len(mq.fit(q, dataset, epochs=2)["loss"]) == 2


@pytest.mark.only("tensorflow")
@pytest.mark.slow
def test_a_model_trains_with_keras_fit_and_survives_its_weight_files():
    import keras

    def wrapped():
        net = model(lambda self, x: self.output(self.input(x)), input=small_net(), output=nn.Linear(10, 10))
        q, inputs = mq.quantize(net, mq.Config(delay=2), example=X), keras.Input((8, 8, 1))
        return q, keras.Model(inputs, q(inputs))

    q, outer = wrapped()
    assert mq.state_dict(q)["training_calls"] == 0
    outer.compile(keras.optimizers.Adam(0.02), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    losses = outer.fit(X, Y, batch_size=50, epochs=8, verbose=0, validation_data=(100 * X, Y)).history["loss"]
    assert losses[-1] < losses[0] / 2
    trained = mq.state_dict(q)
    assert (trained[RANGE], trained["training_calls"]) == (1, 24)
    outer.predict(100 * X, verbose=0)
    q(100 * X, training=False)
    assert_same_state(mq.state_dict(q), trained)

    outer.save_weights("q.weights.h5")
    fresh, fresh_outer = wrapped()
    fresh_outer.load_weights("q.weights.h5")
    assert_same_state(mq.state_dict(fresh), trained)


@pytest.mark.only("tensorflow")
@pytest.mark.slow
def test_a_backend_neutral_step_trains_under_tf_function(caplog):
    import tensorflow as tf

    q = quantized()
    optimizer, with_grads = mq.optim.Adam(q, 0.02), mq.value_and_grad(lambda x, y: mq.ops.cross_entropy(q(x), y), q)

    @tf.function
    def step(x, y):
        loss, grads = with_grads(x, y)
        optimizer.step(grads)
        return loss

    check_loop(q, step, q)
    assert "AutoGraph" not in caplog.text


@pytest.mark.only("tensorflow")
def test_keras_children_follow_the_mode():
    import keras

    net, x = model(lambda self, x: self.drop(x), drop=keras.layers.Dropout(0.5)), np.ones((4, 100), np.float32)
    assert not mq.to_numpy(net(x)).all()
    assert mq.to_numpy(net(x, training=False)).all()
    assert mq.to_numpy(net.eval()(x)).all()


@pytest.mark.only("tensorflow")
@pytest.mark.slow
def test_a_tensorflow_graph_takes_sizes_that_it_did_not_know():
    import tensorflow as tf

    net = nn.Sequential(
        nn.Conv2d(1, 4, 3, stride=2, padding="same"), nn.AvgPool2d(2, padding="same"), nn.GlobalAvgPool()
    )
    q = mq.calibrate(mq.quantize(net, example=X), X).eval()
    graph = tf.function(lambda x: q(x), input_signature=[tf.TensorSpec([None, None, None, 1])])
    for x in (X, np.abs(random(3, 5, 9, 1))):
        np.testing.assert_allclose(graph(x), mq.predict(q, x), atol=1.01 * getattr(q, "2").output_quant.scale)


@pytest.mark.only("mindspore")
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.compiles)])
def test_a_model_trains_with_mindspore_value_and_grad(compiled):
    q = quantized()
    import mindspore as ms

    assert isinstance(q, ms.nn.Cell)
    optimizer = ms.nn.Adam(q.trainable_params(), 0.02)

    def loss(x, y):
        return ms.ops.cross_entropy(q(x), y)

    with_gradients = ms.value_and_grad(loss, None, optimizer.parameters)

    def step(x, y):
        value, grads = with_gradients(x, y)
        optimizer(grads)
        return value

    def infer(x):
        return q(x)

    step, infer = (ms.jit(step), ms.jit(infer)) if compiled else (step, infer)
    check_loop(q, lambda x, y: step(ms.Tensor(x), ms.Tensor(y, ms.int32)), lambda x: infer(ms.Tensor(x)))
    assert q.set_train(True).training


@pytest.mark.only("mindspore")
def test_fit_and_evaluate_read_mindspore_datasets():
    q = mq.calibrate(quantized(), X)
    import mindspore.dataset

    dataset = mindspore.dataset.NumpySlicesDataset((X, Y[:, None]), shuffle=False, num_parallel_workers=1).batch(50)
    assert mq.evaluate(q, dataset) == pytest.approx(mq.evaluate(q, (X, Y), batch_size=50))
    assert len(mq.fit(q, dataset, epochs=2)["loss"]) == 2
