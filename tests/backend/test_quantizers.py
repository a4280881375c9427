import tracemalloc

import numpy as np
import pytest
from helpers import array, assert_same_state, calibrated, few_digits, model, random, refused, rows, small_net, span
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import multiquant as mq
from multiquant import nn, ops

RULES = ["last", "ema", "minmax", "percentile(90)", "mse", "learned", "dynamic", "fixed(-2,3)"]
values = arrays(np.float32, (6, 3), elements=st.floats(-100, 100, width=32, allow_subnormal=False))
affine_specs = st.builds(
    "{0[0]}{1}{0[1]}/{2}{3}".format,
    st.sampled_from([("int", ""), ("int", "/full"), ("uint", ""), ("uint", "/narrow")]),
    st.integers(2, 16),
    st.sampled_from(RULES),
    st.sampled_from(["", "/pow2", "/channel"]),
)


@given(spec=affine_specs, x=values)
def test_affine_quantizers_keep_zero_stay_within_half_a_step_and_are_idempotent(spec, x):
    x[0] = 0
    quantizer = nn.Quantizer(spec, channels=3)
    y = mq.to_numpy(quantizer(x))
    scale, zero_point, scheme = quantizer.scale, quantizer.zero_point, quantizer._scheme
    assert not y[0].any()
    inside = (x >= (scheme.qmin - zero_point) * scale) & (x <= (scheme.qmax - zero_point) * scale)
    # At 16 bits, float32 itself is good to only 1/128 of a step.
    assert (np.abs(y - x) <= scale / 2 + 3 * np.spacing(np.abs(x)))[inside].all()
    twice = mq.quant.fake_quant(mq.tensor(y), scale, zero_point, scheme.qmin, scheme.qmax, axis=-1)
    np.testing.assert_array_equal(mq.to_numpy(twice), y)


LEVELS = {"int2": 3, "int2/full": 4, "uint2": 4, "uint3/narrow/mse": 7, "int3/stochastic": 7, "binary": 2}
LEVELS |= {"binary/stochastic": 2, "ternary": 3, "dorefa1": 2, "dorefa2": 4}


@pytest.mark.parametrize(("spec", "levels"), LEVELS.items())
@given(seed=st.integers(0, 1000), spread=st.floats(0.01, 100))
def test_there_are_no_more_levels_than_the_format_has(spec, levels, seed, spread):
    x = random(100, seed=seed) * np.float32(spread)
    x[0] = 0
    y = mq.to_numpy(nn.Quantizer(spec, role="weights")(x))
    assert 2 <= len(np.unique(y)) <= levels
    assert (y[0] == 0) == (not spec.startswith(("binary", "dorefa")))


DEGENERATE = {
    "constant": np.full((4, 2), 3.0),
    "zeros": np.zeros((4, 2)),
    "empty": np.zeros((0, 2)),
    "one row": np.array([[-2.0, 1.0]]),
    "huge": np.array([[-3e38, 3e38], [3e38, 1.0]]),
    "tiny": np.array([[-1e-42, 1e-37], [1e-45, 0.0]]),
    "not finite": np.array([[np.nan, np.inf], [np.nan, -np.inf]]),
    "partly finite": np.array([[np.nan, np.inf], [1.0, -2.0]]),
    "dead channel": np.array([[0.0, 1.0], [0.0, -2.0]]),
}
SPECS = [(f"uint8/channel/{rule}", "activations") for rule in RULES] + [("int8/pow2", "activations")]
SPECS += [(spec, "weights") for spec in ("int4", "int8/group3/mse", "binary/channel", "ternary/group3", "dorefa2")]


@pytest.mark.parametrize(("spec", "role"), SPECS)
def test_degenerate_tensors_never_poison_a_range(spec, role):
    for name, x in DEGENERATE.items():
        x = x.astype(np.float32)
        quantizer = nn.Quantizer(spec, role=role, channels=2)
        y = mq.to_numpy(quantizer(x))
        np.testing.assert_array_equal(np.isnan(y), np.isnan(x), name)
        assert np.isfinite(y[np.isfinite(x)]).all(), name
        assert all(np.isfinite(value).all() for value in mq.state_dict(quantizer).values()), name
        if "group" not in spec:
            assert ((quantizer.scale > 0) & (quantizer.scale < np.inf)).all(), name
        if name in ("zeros", "empty", "not finite", "dead channel") and spec[:3] in ("int", "uin"):
            assert np.abs(mq.to_numpy(quantizer(np.ones((4, 2), np.float32)))).min() > 0.3, name


def test_half_precision_is_quantized_in_float32():
    y = mq.to_numpy(nn.Quantizer("int16")(mq.tensor([-60000, 1.9, 60000], "float16")))
    np.testing.assert_array_equal(y, np.float16([-60000, 60000 / 32767, 60000]), strict=True)


def test_ranges_start_at_six():
    quantizer = nn.Quantizer("uint8/channel", channels=2)
    assert np.array(quantizer.range).tolist() == [[-6, -6], [6, 6]]
    assert (quantizer.scale.tolist(), quantizer.zero_point.tolist()) == ([np.float32(12 / 255)] * 2, [128] * 2)


@pytest.mark.parametrize("rule", ["percentile(99)", "mse"])
def test_calibration_over_batches_matches_the_rule_on_all_data(rule):
    x = random(20000, 2) * [1, 5] + [1, 0]
    streamed = mq.calibrate(nn.Quantizer(f"uint4/channel/{rule}", channels=2), x, batch_size=1000)
    whole = nn.Quantizer(f"uint4/channel/{rule}", channels=2)
    whole(x)
    np.testing.assert_allclose(streamed.range, whole.range, rtol=1e-3 if rule != "mse" else 0.05)


def test_training_goes_on_from_calibrated_ranges():
    quantizer = mq.calibrate(nn.Quantizer("uint8"), np.float32([0, 2]))
    quantizer(np.float32([0, 12]))
    assert quantizer.range[1] == pytest.approx(2 + 0.001 * 10)


def test_random_rounding_continues_after_a_checkpoint():
    x = random(50, 4)
    q = mq.quantize(nn.Linear(4, 4), mq.Config("int4/stochastic", "uint8/stochastic"), example=x)
    first = mq.to_numpy(q(x))
    mq.save(q, "q")
    second = mq.to_numpy(q(x))
    assert (second != first).any()
    np.testing.assert_array_equal(mq.to_numpy(mq.load("q").train()(x)), second)


WORKING = [
    ("binary", "dorefa2"),
    ("binary/channel/stochastic/pow2", "uint4/channel/percentile"),
    ("ternary/group8", "int8/token/dynamic"),
    ("dorefa3", "uint8/dynamic"),
    ("uint4/group16/narrow", "int6/full/mse/pow2"),
    ("int4/pow2/stochastic", "uint3/channel/stochastic"),
    ("int2/fixed(-0.2,0.2)", "uint8/fixed(-4,4)"),
    ("uint8/channel/percentile", "int8/minmax"),
]


@pytest.mark.trains
@pytest.mark.parametrize(("weights", "activations"), WORKING)
def test_specs_train_and_survive_a_checkpoint(weights, activations):
    x, y = few_digits()
    q = mq.quantize(small_net(), mq.Config(weights, activations), example=x)
    losses = mq.fit(q, (x, y), epochs=4, batch_size=32, lr=0.01)["loss"]
    assert losses[-1] < 0.9 * losses[0]
    mq.save(q, "q")
    assert_same_state(mq.state_dict(mq.load("q")), mq.state_dict(q))
    np.testing.assert_array_equal(mq.predict(mq.load("q"), x), mq.predict(q, x))


def test_a_spec_that_does_not_suit_its_place_is_refused():
    with refused(ValueError, "weight_quant", "no tokens"):
        nn.Linear(2, 2, weight_quant="int8/token/dynamic")
    with refused(ValueError, "input_quant", "int2/fixed(-1,1)"):
        nn.Linear(2, 2, input_quant="ternary")
    with refused(ValueError, "channels="):
        nn.Quantizer("uint8/channel")
    with refused(ValueError, "'2'", "ReLU", "dorefa1"):
        mq.quantize(small_net(), mq.Config(activations="binary"), example=few_digits()[0])


class Clipped(nn.Module):
    def __init__(self, channels=1):
        super().__init__()
        self.level = nn.Parameter(np.ones(channels))

    def forward(self, x):
        x = ops.clip(x, -self.level, self.level)
        return ops.straight_through(ops.round(x * 2) / 2, x)


@pytest.mark.trains
@pytest.mark.parametrize("source", [lambda: Clipped(), lambda: Clipped])
def test_ones_own_quantizer_works_in_a_slot_and_through_a_config(source):
    x = np.float32([[3, 0.3], [-4, 5]])
    slotted = nn.Linear(2, 1, bias=False, input_quant=source())
    config = mq.Config("float", "float", overrides={"input": {"activations": source()}})
    configured = mq.quantize(nn.Linear(2, 1, bias=False), config, example=x)
    for net in (slotted, mq.trace(slotted, x), configured):
        w = mq.state_dict(net)["weight"]
        value, grads = mq.value_and_grad(lambda net=net: ops.sum(net(x)), net)()
        assert mq.to_numpy(value) == pytest.approx(1.5 * w[1, 0], rel=1e-5)
        (level,) = (grad for name, grad in grads.items() if name.endswith("level"))
        assert mq.to_numpy(level).sum() == pytest.approx(w[1, 0], rel=1e-5)


def test_ones_own_quantizer_is_copied_for_each_place_and_loads_only_into_a_model():
    def build():
        net = model(lambda self, x: self.b(self.a(x)), a=nn.Linear(2, 3), b=nn.Linear(3, 2))
        return calibrated(net, random(8, 2), mq.Config(Clipped(), Clipped))

    q = build()
    assert {name: tuple(p.shape) for name, p in mq.parameters(q).items() if "level" in name} == {
        "a.weight_quant.level": (1,),
        "a.output_quant.level": (3,),
        "b.weight_quant.level": (1,),
    }
    assert rows(q)["a"]["weights"] == "own"
    mq.save(q, "q")
    with refused(ValueError, "'a.weight_quant'", "into="):
        mq.load("q")
    assert_same_state(mq.state_dict(mq.load("q", into=build())), mq.state_dict(q))


@pytest.mark.parametrize("rule", ["learned", "percentile"])
def test_a_range_that_is_measured_once_is_measured_again_when_its_delay_ends(rule):
    quantizer = nn.Quantizer(f"uint8/{rule}", delay=3)
    for top in (1, 2, 4, 8):
        quantizer(np.linspace(0, top, 100))
    assert quantizer.range[1] == pytest.approx(4, rel=0.01)


def test_calibrating_leaves_a_quantizer_that_it_does_not_reach():
    net = model(lambda self, x: self.used(x), used=nn.Quantizer("uint8"), spare=nn.Quantizer("uint8"))
    net.spare(np.float32([0, 2]))
    assert mq.calibrate(net, random(4)).spare.range == (0, 2)


@pytest.mark.parametrize("rule", ["ema", "percentile", "mse"])
def test_the_memory_of_calibration_does_not_grow_with_the_data(rule):
    def peak(batches):
        quantizer = nn.Quantizer(f"uint8/{rule}")
        tracemalloc.start()
        mq.calibrate(quantizer, (random(100, 1000, seed=seed) for seed in range(batches)))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    # Growth would show in each run, whereas a table of the process that happens to be reallocated shows in one.
    assert min(peak(40), peak(40)) < 1.5 * peak(4)


@pytest.mark.parametrize("rule", ["minmax", "ema", "percentile", "mse", "learned"])
def test_all_zero_calibration_does_not_collapse_a_range(rule):
    quantizer, zeros = nn.Quantizer(f"uint8/{rule}"), np.zeros((8, 4), np.float32)
    mq.calibrate(quantizer, [zeros, zeros])
    assert not mq.predict(quantizer, zeros).any()
    assert 0 < quantizer.scale < np.inf
    mq.calibrate(quantizer, [zeros, zeros, span(0, 3, 4)])
    assert quantizer.range == (0, 3) if rule == "minmax" else quantizer.range[1] > 0.9


@pytest.mark.parametrize("rule", ["minmax", "ema", "percentile", "mse", "learned"])
def test_calibration_ignores_what_is_not_finite(rule):
    with pytest.warns(mq.AccuracyWarning, match="NaN or infinite"):
        dirty = mq.calibrate(nn.Quantizer(f"uint8/{rule}"), array([-np.inf, -1, 2, np.inf, np.nan]))
    assert dirty.range == mq.calibrate(nn.Quantizer(f"uint8/{rule}"), array([-1, 2])).range
    np.testing.assert_allclose(dirty.range, (-1, 2), atol=0 if rule in ("minmax", "ema") else 1e-3)


@pytest.mark.trains
def test_a_learned_step_stays_positive():
    quantizer, x = nn.Quantizer("int4"), np.linspace(-0.01, 0.01, 41, dtype=np.float32)[None]
    optimizer = mq.optim.SGD(quantizer, lr=1)
    for _ in range(100):
        optimizer.step(mq.value_and_grad(lambda: ops.sum(ops.abs(quantizer(x))), quantizer)()[1])
        assert 0 < quantizer.scale < np.inf
        assert (mq.to_numpy(quantizer(x)) * x >= 0).all()


@pytest.mark.trains
@pytest.mark.parametrize("spec", ["binary", "ternary", "dorefa2"])
def test_low_bit_layers_get_gradients(spec):
    layer = nn.Conv2d(1, 2, 2, weight_quant=spec)
    before = mq.state_dict(layer)["weight"]
    _, grads = mq.value_and_grad(lambda: ops.mse(layer(random(4, 3, 3, 1)), random(4, 2, 2, 2)), layer)()
    assert sorted(grads) == ["bias", "weight"]
    assert all(np.isfinite(grad).all() and grad.all() for grad in map(mq.to_numpy, grads.values()))
    mq.optim.SGD(layer, 0.1).step(grads)
    assert (mq.state_dict(layer)["weight"] != before).all()
