"""Ranges and step sizes that no longer suit the weights, the bits or the values."""

import io
import re
import warnings

import numpy as np
import pytest
from helpers import random, with_state
from native_layers import dense, framework, sequential

import multiquant as mq
from multiquant import nn, ops

X = random(64, 8)


@pytest.mark.only("torch", "mindspore")
@pytest.mark.parametrize("spec", ["int4/channel", "int3/group4"])
def test_weights_that_are_loaded_without_step_sizes_get_their_own(spec):
    trained, config = sequential(dense(8, 4)), mq.Config(spec, "float")
    mq.load_state_dict(trained, {name: 20 * x for name, x in mq.state_dict(trained).items()})
    q = mq.quantize_layers(sequential(dense(8, 4)), config)
    q.load_state_dict(trained.state_dict(), strict=False)
    np.testing.assert_array_equal(mq.predict(q, X), mq.predict(mq.quantize_layers(trained, config), X))


def test_a_refused_load_keeps_the_step_sizes():
    q = mq.quantize_layers(nn.Linear(8, 4), mq.Config("int4/channel", "float"))
    with pytest.raises(mq.Error, match="it lacks"):
        mq.load_state_dict(q, mq.state_dict(nn.Linear(8, 4)))
    assert mq.state_dict(q)["weight_quant.seen"] == 1


def with_bits(weights):
    return mq.calibrate(mq.quantize(signs(), mq.Config(weights), example=X), X)


def signs():
    return with_state(nn.Linear(8, 4, bias=False), {"weight": np.sign(random(8, 4))})


def test_step_sizes_for_other_bits_warn():
    four, two = with_bits("int4/channel"), with_bits("int2/channel")
    with pytest.warns(mq.AccuracyWarning, match="another number of bits at .*weight_quant.*mq.calibrate"):
        mq.load_state_dict(two, mq.state_dict(four))
    with warnings.catch_warnings(action="error"):
        mq.load_state_dict(with_bits("int4/channel/full"), mq.state_dict(four))


@pytest.mark.only("torch", "mindspore")
def test_step_sizes_for_other_bits_warn_in_the_frameworks_own_loader():
    state = with_bits("int4/channel").state_dict()
    if mq.backend() == "torch":
        framework().save(state, file := io.BytesIO())
        state = framework().load(io.BytesIO(file.getvalue()))
    with pytest.warns(mq.AccuracyWarning, match="another number of bits"):
        with_bits("int2/channel").load_state_dict(state)


def test_a_range_that_was_calibrated_on_zeros_follows_the_first_values():
    quantizer = mq.calibrate(nn.Quantizer("uint8"), np.zeros((4, 2), np.float32)).train()
    quantizer(mq.tensor(np.float32([[0, 5]])))
    assert 4.5 < quantizer.range[1] <= 5


def warnings_of_fit(q, x):
    with warnings.catch_warnings(record=True, action="always") as caught:
        mq.fit(q, (x, np.zeros(len(x), np.int64)), epochs=50, batch_size=len(x), lr=0)
    return " ".join(str(item.message) for item in caught if item.category is mq.AccuracyWarning)


@pytest.mark.trains
@pytest.mark.parametrize("has_graph", [True, False])
def test_fit_warns_if_the_values_have_left_a_range_behind_and_the_fix_works(has_graph):
    def calibrated(spec):
        config = mq.Config(activations=spec)
        return mq.calibrate(
            mq.quantize(signs(), config, example=X) if has_graph else mq.quantize_layers(signs(), config), X
        )

    # In 50 steps, the range grows from 3 to about 10 deviations, which is a fifth of a deviation of the new values.
    assert re.search(
        r"[789]\d% of the nonzero activations at .*'/minmax'", warnings_of_fit(calibrated("uint8"), 50 * X)
    )
    assert not warnings_of_fit(calibrated("uint8/minmax"), 50 * X)


@pytest.mark.trains
def test_fit_warns_of_weights_that_have_outgrown_their_step():
    q = mq.quantize_layers(signs(), mq.Config("int4/channel", "float"))
    mq.load_state_dict(q, mq.state_dict(q) | {"weight": 10 * mq.state_dict(q)["weight"]})
    assert re.search("100% of the nonzero weights.*'/last'", warnings_of_fit(q, X))


@pytest.mark.trains
def test_fit_warns_of_a_layer_that_tiny_weights_have_cut_off():
    first = with_state(nn.Linear(8, 8), {"weight": np.full((8, 8), 1e-12), "bias": np.zeros(8)})
    q = mq.quantize(nn.Sequential(first, with_state(nn.Linear(8, 4), {"bias": np.ones(4)})), example=X)
    assert "all weights of '1' round to 0" in warnings_of_fit(q, X)


@pytest.mark.trains
@pytest.mark.parametrize("weights", ["int8/channel", "int8/channel/percentile(100)"], ids=["fused", "composed"])
def test_a_layer_of_zeros_gets_its_gradient_through_a_layer_with_a_bias(weights):
    first = with_state(nn.Linear(8, 8), {"weight": np.zeros((8, 8)), "bias": np.zeros(8)})
    second = with_state(nn.Linear(8, 4), {"weight": np.ones((8, 4)), "bias": np.full(4, 0.5)})
    q = mq.quantize(nn.Sequential(first, second), mq.Config(weights), example=X).train()
    total, gradients = mq.value_and_grad(lambda x: ops.sum(q(x)), q)(mq.tensor(X))
    np.testing.assert_allclose(mq.to_numpy(total), 0.5 * 4 * len(X), rtol=1e-6)
    np.testing.assert_allclose(mq.to_numpy(gradients["0.bias"]), 4 * len(X), rtol=1e-6)


def test_refined_state_for_other_bits_asks_for_refine():
    with pytest.warns(mq.AccuracyWarning, match="another number of bits.*mq.refine"):
        mq.load_state_dict(with_bits("int3/channel"), mq.state_dict(mq.refine(with_bits("int4/channel"), X)))


@pytest.mark.only("torch", "mindspore")
def test_step_sizes_that_were_loaded_before_their_weights_stay():
    source, q = (mq.quantize_layers(sequential(dense(8, 4)), mq.Config("int4/channel", "float")) for _ in range(2))
    mq.load_state_dict(source, {name: x * (1 + ("step" in name)) for name, x in mq.state_dict(source).items()})
    for is_range in (True, False):
        q.load_state_dict({k: x for k, x in source.state_dict().items() if ("quant" in k) == is_range}, strict=False)
    np.testing.assert_array_equal(mq.predict(q, X), mq.predict(source, X))
