"""Cutting arrays into batches for a model whose samples depend on each other."""

import warnings

import numpy as np
import pytest
from helpers import model, random
from native_twins import framework

import multiquant as mq
from multiquant import nn, ops

X = random(6, 3, 4)
ACROSS = {
    "lstm": lambda self, x: ops.transpose(self.lstm(ops.transpose(x, (1, 0, 2)))[0], (1, 0, 2)),
    "mean": lambda self, x: x - ops.mean(x),
    "softmax": lambda self, x: ops.softmax(x, axis=0),
    "matmul": lambda self, x: x[:, 0] @ ops.transpose(x[:, 0], (1, 0)) @ x[:, 1],
}
APART = [
    lambda self, x: self.lstm(x)[1][0],
    lambda self, x: ops.mean(ops.transpose(x, (1, 0, 2)), axis=0),
    lambda self, x: ops.softmax(ops.reshape(x, (-1, 4))),
    lambda self, x: ops.sum(ops.stack([x, -2 * x]), axis=0),
]


@pytest.mark.only("numpy")
@pytest.mark.parametrize("name", ACROSS)
def test_cutting_warns_and_names_the_node(name):
    graph = mq.trace(model(ACROSS[name], lstm=nn.LSTM(4, 4)), X)
    with pytest.warns(UserWarning, match=f"batches of 4, but '{name}' computes across.*batch_size=6"):
        cut = mq.predict(graph, X, batch_size=4)
    with pytest.warns(UserWarning, match="computes across"):
        mq.evaluate(graph, (X, cut), loss=ops.mse, batch_size=4)
    with warnings.catch_warnings(action="error"):
        assert not np.allclose(mq.predict(graph, X, batch_size=6), cut)
        np.testing.assert_array_equal(mq.predict(graph, [X[:4], X[4:]]), cut)


@pytest.mark.only("numpy")
@pytest.mark.parametrize("forward", APART)
def test_moving_the_batch_axis_is_no_reason_to_warn(forward):
    graph = mq.trace(model(forward, lstm=nn.LSTM(4, 4)), X)
    with warnings.catch_warnings(action="error"):
        np.testing.assert_allclose(mq.predict(graph, X, batch_size=4), mq.predict(graph, X), atol=1e-6)


@pytest.mark.only("torch")
def test_pytorchs_default_of_time_first_is_warned_of():
    layer = framework().nn.TransformerEncoderLayer
    with pytest.warns(UserWarning, match="batch_first=True"):
        mq.predict(mq.trace(layer(4, 2, 4), X), X, batch_size=4)
    graph = mq.trace(layer(4, 2, 4, batch_first=True), X)
    with warnings.catch_warnings(action="error", category=UserWarning):
        mq.predict(graph, X, batch_size=4)
