"""Calibration depends on the samples alone."""

import numpy as np
import pytest
from helpers import assert_same_state, random
from hypothesis import given
from hypothesis import strategies as st

import multiquant as mq
from multiquant import nn
from multiquant.compat import contrib_quantize as contrib
from multiquant.ptq.calibrate import calibrate_unchecked

SPECS = ["uint8", "int8/last", "uint8/ema(0.5)/channel", "uint8/percentile(90)", "uint4", "int6/mse/channel"]


def test_one_more_sample_does_not_shrink_a_range():
    x = random(129, 4)
    x[-1] /= 10
    q = mq.calibrate(mq.quantize(nn.Linear(4, 2), example=x), x)
    assert q.input.output_quant.range == (x.min(), x.max())


@pytest.mark.only("numpy")
@given(st.sampled_from([*SPECS, "contrib"]), st.integers(1, 40), st.integers(0, 99))
def test_ranges_do_not_depend_on_batches_or_order(spec, batch_size, seed):
    def state_after(x, size):
        made = contrib.MovingAvgQuantize(symmetric=True) if spec == "contrib" else nn.Quantizer(spec, channels=3)
        return mq.state_dict(mq.calibrate(made, x, batch_size=size))

    x = random(37, 3, seed=seed) * np.exp(random(37, 1, seed=seed + 1))
    assert_same_state(state_after(np.random.default_rng(seed).permutation(x), batch_size), state_after(x, 37))


def test_a_binary_scale_is_the_mean_magnitude_of_all_samples():
    x = random(33, 3) * np.arange(33, dtype=np.float32)[:, None]
    quantizer = mq.calibrate(nn.Quantizer("binary/ema"), x, batch_size=32)
    assert quantizer.scale == pytest.approx(np.abs(x).mean(dtype=np.float64), rel=1e-6)


@pytest.mark.only("numpy")
def test_training_goes_on_with_a_moving_average():
    quantizer = mq.calibrate(nn.Quantizer("uint8/ema(0.75)"), np.array([[0, 4], [0, 8]], np.float32), batch_size=1)
    quantizer(np.array([[0, 4]], np.float32))
    assert quantizer.range[1] == 0.75 * 8 + 0.25 * 4


@pytest.mark.parametrize("spec", ["uint4/dynamic", "uint4/channel/dynamic"])
def test_a_range_after_a_dynamic_quantizer_does_not_depend_on_batches(spec):
    net, x = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)), random(64, 8)
    q = mq.quantize(net, mq.Config("float", spec, overrides={"2": {"activations": "uint8"}}), example=x)
    y = mq.predict(net, x)
    for size in (64, 5):
        found = calibrate_unchecked(q, [x[start : start + size] for start in range(0, 64, size)])[2].output_quant.range
        np.testing.assert_allclose(np.ravel(found), [y.min(), y.max()], rtol=1e-5)
