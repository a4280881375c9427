"""Inputs on another scale than the calibration's give a warning, and ordinary inputs give none."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import calibrated, few_digits, model, random, small_net, span
from hypothesis import given
from hypothesis import strategies as st
from native_layers import dense, sequential

import multiquant as mq
from multiquant import nn, ops
from multiquant.simulate import graph_model

host = pytest.mark.only("numpy")
FORMS = {"graph": lambda net, x: mq.quantize(net, example=x), "layers": lambda net, x: mq.quantize_layers(net)}


def warnings_of(function, *args, **kwargs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*args, **kwargs)
    return [item for item in caught if item.category is mq.AccuracyWarning]


def warning_of(function, *args, **kwargs):
    (warning,) = warnings_of(function, *args, **kwargs)
    assert warning.filename == __file__
    return str(warning.message)


def images():
    """Most pixels are 0, which is never clipped."""
    x, labels = few_digits(128)
    x = np.where(x > 0.6, x, 0).astype(np.float32)
    return x, (255 * x).astype(np.uint8), labels


@pytest.mark.parametrize(("form", "name"), [("graph", "'input'"), ("layers", "the input of '0'")])
def test_bytes_for_fractions_are_noticed_and_the_reverse(form, name):
    x, pixels, labels = images()
    q = mq.calibrate(FORMS[form](small_net(), x), x)
    message = warning_of(mq.predict, q, pixels, batch_size=64)
    assert (
        f"100% of the nonzero values of {name} are clipped: they span 0..255, and its quantizer covers 0..1" in message
    )
    assert warning_of(mq.evaluate, q, [(pixels, labels)]) == message
    assert not warnings_of(mq.predict, q, x) and not warnings_of(mq.evaluate, q, (x, labels))
    assert "less than 1% of its range" in warning_of(mq.predict, mq.calibrate(q, pixels), x)


@host
def test_an_integer_model_notices_them_too():
    x, pixels, _ = images()
    q = calibrated(small_net(), x)
    assert warning_of(mq.convert(q), pixels) == warning_of(mq.predict, q, pixels)
    assert not warnings_of(mq.convert(q), x)
    assert "less than 1%" in warning_of(mq.convert(mq.calibrate(q, pixels)), x)


@pytest.mark.only("torch", "tensorflow", "mindspore")
@pytest.mark.parametrize("form", FORMS)
def test_a_native_model_notices_one_sample(form):
    x = span(0, 1, 3)
    q = mq.calibrate(FORMS[form](sequential(dense(3, 2)), x), x)
    assert "span 255..255" in warning_of(mq.predict, q, 255 * x[-1:])


@pytest.mark.parametrize(("form", "name"), [("graph", "'input_1'"), ("layers", "the input of 'right'")])
def test_the_input_that_is_clipped_is_named(form, name):
    net = model(lambda self, a, b: self.left(a) + self.right(b), left=nn.Linear(2, 1), right=nn.Linear(2, 1))
    x = span(0, 1, 2)
    q = mq.calibrate(FORMS[form](net, (x, x)), (x, x))
    assert name in warning_of(mq.predict, q, (x, 255 * x))
    assert not warnings_of(mq.predict, q, (x, x))


@host
@pytest.mark.parametrize("spec", ["uint8", "int8", "uint4", "uint8/mse", "uint8/channel", "uint8/fixed(0,1)"])
@pytest.mark.parametrize("wrap", [lambda net: net, lambda net: mq.trace(net, span(0, 1, 2))], ids=["eager", "traced"])
def test_a_quantizer_that_the_user_placed_is_watched(spec, wrap):
    x = span(0, 1, 2)
    q = nn.Sequential(mq.calibrate(wrap(nn.Sequential(nn.Quantizer(spec, channels=2), nn.Linear(2, 1))), x), nn.ReLU())
    assert "are clipped" in warning_of(mq.predict, q, 255 * x)
    assert not warnings_of(mq.predict, q, x)


@host
@pytest.mark.parametrize("activations", ["uint8", "int8", "uint2", "uint8/percentile(90)", "binary", "int8/dynamic"])
def test_fresh_samples_of_the_same_kind_are_quiet_even_one_at_a_time(activations):
    q = calibrated(nn.Linear(1, 2), random(64, 1), mq.Config(activations=activations))
    fresh = np.concatenate([random(100, 1, seed=1), [[3.5], [-3.5], [0], [np.nan]]])
    assert not any(warnings_of(mq.predict, q, x) for x in [fresh, *fresh[:, None]])


@host
@given(st.integers(0, 100), st.integers(1, 600), st.sampled_from([1, 7, 128, 1000]))
def test_it_warns_if_more_than_a_third_is_clipped_whatever_the_batches(share, width, batch_size):
    quantizer = mq.calibrate(nn.Quantizer("uint8"), span(0, 1))
    x = np.repeat(np.where(np.arange(100) < share, 1.5, 0.5)[:, None], width, 1)
    if abs(share - 33) > 1:  # large batches are sampled
        assert bool(warnings_of(mq.predict, quantizer, x, batch_size=batch_size)) == (share > 33)


@host
def test_sampling_a_large_batch_does_not_favour_a_channel():
    quantizer = mq.calibrate(nn.Quantizer("uint8"), span(0, 1))
    assert not warnings_of(mq.predict, quantizer, np.tile([1.5, 0.5, 0.5, 0.5, 0.5, 0.5], (1, 2**12)))
    assert "67%" in warning_of(mq.predict, quantizer, np.tile([0.5, 9, 9], (1, 2**13)))


@pytest.mark.parametrize("form", FORMS)
def test_each_thread_is_told_of_its_own_inputs(form):
    x = span(0, 1, 2)
    q = mq.calibrate(FORMS[form](nn.Linear(2, 2), x), x).eval()

    def is_warned(factor):
        try:
            mq.predict(q, factor * x, batch_size=16)
        except mq.AccuracyWarning:
            return True
        return False

    with warnings.catch_warnings(), ThreadPoolExecutor(4) as pool:
        warnings.simplefilter("error", mq.AccuracyWarning)
        assert list(pool.map(is_warned, [1, 255] * 6)) == [False, True] * 6


def summing(form):
    """Sums 8 features over a length that is free."""
    net = model(lambda self, x: self.head(ops.sum(self.inner(x), 1)), inner=nn.Linear(8, 8), head=nn.Linear(8, 2))
    x = np.abs(random(32, 4, 8))
    return mq.calibrate(FORMS[form](net, x), x), x


@pytest.mark.parametrize(("form", "name"), [("graph", "'sum'"), ("layers", "the input of 'head'")])
def test_a_sum_over_a_longer_sequence_is_noticed_in_any_batch(form, name):
    q, x = summing(form)
    longer = np.tile(x, (1, 16, 1))
    assert f"of the nonzero values of {name} are clipped" in warning_of(mq.predict, q, longer)
    assert "another kind or length" in warning_of(mq.predict, q, [x, longer])
    assert not warnings_of(mq.predict, q, x)
    assert not warnings_of(mq.predict, mq.calibrate(q, longer), longer)


@pytest.mark.parametrize("form", FORMS)
def test_ranges_of_other_weights_are_noticed(form):
    x = random(64, 8)
    q = mq.calibrate(FORMS[form](nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2)), x), x)
    mq.load_state_dict(q, mq.state_dict(q) | {"0.weight": 20 * mq.state_dict(q)["0.weight"]})
    assert "other weights" in warning_of(mq.evaluate, q, (x, np.zeros(64, np.int64)))


def test_values_that_belong_at_the_ends_are_quiet_and_are_simulated_once(monkeypatch):
    x = 100 * random(64, 8)
    q = calibrated(nn.Sequential(nn.Linear(8, 8), nn.ReLU6(), nn.Linear(8, 2)), x)
    runs, simulate = [], graph_model.simulate
    monkeypatch.setattr(graph_model, "simulate", lambda *args: runs.append(args) or simulate(*args))
    assert not warnings_of(mq.predict, q, x) and not warnings_of(mq.predict, q, x)
    assert len(runs) == 1


@host
def test_images_from_minus_one_for_a_model_of_images_from_zero():
    assert "are clipped" in warning_of(mq.predict, mq.calibrate(nn.Quantizer("uint8"), span(0, 1)), span(-1, 1, 8))


@host
def test_one_feature_in_another_unit():
    quantizer = mq.calibrate(nn.Quantizer("uint8"), span(0, 1))
    assert "12% of" in warning_of(mq.predict, quantizer, np.tile([50] + [0.5] * 7, (64, 1)))
