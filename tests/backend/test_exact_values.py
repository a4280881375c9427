"""Indices and markers, which rounding would spoil."""

import warnings

import numpy as np
import pytest
from helpers import model, random

import multiquant as mq
from multiquant import nn, ops
from multiquant.passes import value_uses

pytestmark = pytest.mark.only("numpy")
EXACT_INPUT = mq.Config(overrides={"input": {"activations": "float"}})


def quietly(net, x, config=None):
    with warnings.catch_warnings(action="error"):
        return mq.calibrate(mq.quantize(net, config, example=x), x)


def masking():
    def forward(self, x):
        return ops.where(x[:, :, None] != 0, self.table(x * 1.0), 0.0)

    return model(forward, table=nn.Embedding(511, 4))


def test_a_test_for_a_marker_is_warned_of_with_an_override_that_works():
    x = random(64, 4)
    x[::3, 1] = -1
    net = model(lambda self, x: ops.where(x[:, :2] == -1, 2.0, x[:, :2]))
    with pytest.warns(mq.AccuracyWarning, match="'input' are rounded.*equal -1.*'input': {'activations': 'float'}"):
        mq.quantize(net, example=x)
    np.testing.assert_allclose(mq.predict(quietly(net, x, EXACT_INPUT), x), mq.predict(net, x), atol=0.02)


@pytest.mark.parametrize("value", [0, 1])
def test_a_mask_is_exact(value):
    x, net = (random(16, 4) > 0).astype(np.float32), model(lambda self, x: ops.where(x == value, x + 1, 0.0))
    np.testing.assert_allclose(mq.predict(quietly(net, x), x), mq.predict(net, x), atol=0.01)


def test_a_column_of_indices_among_features_is_warned_of():
    x = np.stack([np.arange(511.0), np.ones(511)], 1)
    net = model(lambda self, x: self.table(x[:, 0]) + x[:, 1:], table=nn.Embedding(511, 4))
    with pytest.warns(mq.AccuracyWarning, match="'table' takes them as indices"):
        mq.quantize(net, example=x)
    np.testing.assert_allclose(mq.predict(quietly(net, x, EXACT_INPUT), x), mq.predict(net, x), atol=0.1)


def test_float_indices_that_also_make_a_mask_are_not_rounded():
    x, net = np.arange(511.0).reshape(73, 7), masking()
    np.testing.assert_allclose(mq.predict(quietly(net, x), x), mq.predict(net, x), atol=0.1)


def test_a_file_with_a_quantizer_on_such_indices_still_loads(monkeypatch):
    x, net, indices = np.arange(256.0).reshape(32, 8), masking(), value_uses.indices
    with monkeypatch.context() as patch, pytest.warns(mq.AccuracyWarning):
        patch.setattr(value_uses, "indices", lambda graph: indices(graph, may_be_compared=False))
        old = mq.calibrate(mq.quantize(net, example=x), x)
    mq.save(old, "old.safetensors")
    with warnings.catch_warnings(action="ignore"):
        loaded = mq.load("old.safetensors", into=mq.quantize(net, example=x))
        mq.load_state_dict(fresh := mq.quantize(net, example=x), mq.state_dict(old))
    for q in (loaded, fresh):
        np.testing.assert_array_equal(mq.predict(q, x), mq.predict(old, x))
