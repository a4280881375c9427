"""Inputs of another kind than the example's: fractions for whole numbers, or scores for a mask."""

import warnings

import numpy as np
import pytest
from helpers import calibrated, model, random
from native_layers import subclassed

import multiquant as mq


# Only a native model's integers go without a scale.
@pytest.mark.parametrize(
    ("dtype", "kind"), [("bool", "booleans"), pytest.param("int64", "whole numbers", marks=pytest.mark.only("torch"))]
)
def test_fractions_for_an_input_without_a_scale_are_simulated_or_refused(dtype, kind):
    x, mask = random(16, 4), (random(16, 4, seed=1) > 0).astype(dtype)
    q = calibrated((model if dtype == "bool" else subclassed)(lambda self, x, mask: x * mask), (x, mask))
    halves = mask.astype(np.float32) / 2
    np.testing.assert_allclose(mq.predict(q, (x, halves)), x * halves, atol=0.04)
    np.testing.assert_array_equal(mq.convert(q)(x, 2 * halves), mq.predict(q, (x, mask)))
    with pytest.raises(mq.Error, match=f"traced as {kind}, but holds other values"):
        mq.convert(q)(x, halves)


def test_fractions_for_a_mask_that_the_model_converts_give_a_warning():
    x, mask = random(16, 4), random(16, 4, seed=1) > 0
    graph = mq.trace(model(lambda self, x, mask: mq.ops.where(mask, x, 0.0)), example=(x, mask))
    with pytest.warns(UserWarning, match="'input_1' was traced as booleans, but holds fractions"):
        mq.predict(graph, (x, mask / 2))
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(mq.predict(graph, (x, np.where(mask, np.inf, 0))), x * mask)


@pytest.mark.only("mindspore")
@pytest.mark.parametrize("dtype", ["int64", "int32"])
@pytest.mark.parametrize(
    "function",
    [
        lambda t: t[:, 1:] != 0,
        lambda t: (t != 0)[:, 1:],
        lambda t: (t + 1)[:, ::2],
        lambda t: t[:, :] + t[...].copy(),
        lambda t: t[:, 0:1] * 1 + t[:, 3:6],
        lambda t: t[:, 1:][:, 1:] > t[:, :-2],
        lambda t: t.split(3, 1)[1] > 1,
        lambda t: t.chunk(2, 1)[1] * 2,
        lambda t: t.reshape(-1, 2, 3).swapaxes(1, 2) > 1,
        lambda t: t.reshape(-1, 2, 3).unbind(1)[1] > 1,
        lambda t: t[:, :, None].broadcast_to((-1, -1, 2)) == 1,
    ],
)
def test_a_view_of_whole_numbers_is_no_constant(function, dtype):
    net, tokens = subclassed(lambda self, t: function(t).float()), np.arange(24, dtype=dtype).reshape(4, 6) % 5
    graph = mq.trace(net, example=np.zeros_like(tokens))
    np.testing.assert_array_equal(mq.predict(graph, tokens), mq.to_numpy(net(mq.tensor(tokens))))


@pytest.mark.only("torch")
def test_a_mask_of_the_other_kind_is_refused():
    import torch

    class Net(torch.nn.Module):
        def forward(self, x, mask):
            return torch.nn.functional.scaled_dot_product_attention(x, x, x, attn_mask=mask[:, None])

    net = Net()
    x, seen = random(8, 6, 4), np.tile(np.arange(6) < 4, (8, 1))
    scores = np.where(seen, 0, -1e9).astype(np.float32)
    q = calibrated(net, (x, seen))
    for call in (lambda: mq.predict(q, (x, scores)), lambda: mq.convert(q)(x, scores * 0)):
        with pytest.raises(mq.Error, match="'input_1' was traced as a mask of booleans, but holds scores"):
            call()
    with pytest.raises(mq.Error, match="'input_1' was traced as scores"):
        mq.predict(mq.trace(net, (x, scores)), (x, seen))


@pytest.mark.parametrize("true", [255, -1])
def test_a_mask_of_other_whole_numbers_is_read_as_booleans(true):
    x, mask = random(16, 4), random(16, 4, seed=1) > 0
    q = calibrated(model(lambda self, x, mask: mq.ops.where(mask, x, 0.0)), (x, mask))
    np.testing.assert_array_equal(mq.convert(q)(x, mask * true), mq.predict(q, (x, mask)))
    np.testing.assert_allclose(mq.predict(q, (x, mask * true)), x * mask, atol=0.02)
