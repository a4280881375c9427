"""Ranges and step sizes that no longer suit the weights, the bits or the values."""

import io
import warnings

import numpy as np
import pytest
from helpers import model, random, with_state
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


@pytest.mark.trains
@pytest.mark.parametrize(("factor", "words"), [(10, "'input' spanned 9."), (1.5, None)])
def test_fit_warns_if_the_values_have_left_a_range_behind(factor, words):
    """In 2 steps, the range grows by under 2%."""
    q = mq.calibrate(mq.quantize(model(lambda self, x: ops.tanh(self.fc(x)), fc=signs()), example=X), X)
    mq.freeze(q, "fc", weights=False)
    with warnings.catch_warnings(record=True, action="always") as caught:
        mq.fit(q, (np.concatenate([X, X]) * factor, np.zeros(128, np.int64)), batch_size=64, lr=0, seed=0)
    found = [str(item.message) for item in caught if item.category is mq.AccuracyWarning]
    assert len(found) == (words is not None)
    assert words is None or words in found[0]


@pytest.mark.only("torch", "mindspore")
def test_step_sizes_that_were_loaded_before_their_weights_stay():
    source, q = (mq.quantize_layers(sequential(dense(8, 4)), mq.Config("int4/channel", "float")) for _ in range(2))
    mq.load_state_dict(source, {name: x * (1 + ("step" in name)) for name, x in mq.state_dict(source).items()})
    for is_range in (True, False):
        q.load_state_dict({k: x for k, x in source.state_dict().items() if ("quant" in k) == is_range}, strict=False)
    np.testing.assert_array_equal(mq.predict(q, X), mq.predict(source, X))
