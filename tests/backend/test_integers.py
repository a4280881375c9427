"""The integer program: what it computes, what it refuses, and that eval mode is it."""

import copy
import pickle
import threading
import tracemalloc
import warnings
from fractions import Fraction

import numpy as np
import plain_integers
import pytest
from helpers import array, calibrated, few_digits, model, random, refused, simulated, small_net, span, with_state
from hypothesis import given
from hypothesis import strategies as st

import multiquant as mq
from multiquant import nn, ops
from multiquant._base import trees
from multiquant.conformance import graphs
from multiquant.integer.multipliers import fixed_point
from multiquant.quant.recording import recording
from multiquant.simulate import integer_eval

# The program is NumPy's whatever the backend, and conformance holds each backend's eval mode to it.
host = pytest.mark.only("numpy")

CONFIGS = [
    mq.Config(),
    mq.Config("uint8/channel", "int8"),
    mq.Config("int2/channel", "uint3"),
    mq.Config("int16/full", "uint16"),
    mq.Config("int5/pow2", "int11/pow2"),
    mq.Config("binary/channel", "uint8/narrow"),
    mq.Config("ternary", "int16"),
    mq.Config("dorefa3", "dorefa4"),
]


def codes_of(program, inputs):
    pairs = zip(program.inputs, inputs, strict=True)
    return [
        x if v.scale is None else np.clip(np.rint(x / v.scale) + v.zero_point, v.qmin, v.qmax).astype(v.dtype)
        for v, x in pairs
    ]


def assert_plain_integers_agree(q, inputs):
    program = mq.convert(q)
    codes = codes_of(program, inputs)
    expected = plain_integers.run(program, *codes)
    with recording(True):
        outputs = trees.leaves(program.run(*codes))
    for step in program.steps:
        assert not any(isinstance(leaf, float) for leaf in trees.leaves(step.attrs))
        for index, name in enumerate(step.outputs):
            value, actual = program.values[name], program.records[step.name][f"output_{index}"]
            assert actual.tolist() == expected[name].tolist(), name
            assert value.qmin <= actual.min() <= actual.max() <= value.qmax
    assert [y.dtype for y in outputs] == [value.dtype for value in program.outputs]


@host
@pytest.mark.parametrize("name", graphs.OPERATIONS)
def test_each_operation_is_integer_only_and_within_a_step_of_the_simulation(name):
    for seed, config in enumerate(CONFIGS):
        q, inputs = graphs.quantized(graphs.OPERATIONS[name], seed, config, samples=3)
        assert_plain_integers_agree(q, inputs)
        program = mq.convert(q)
        pairs = zip(program.outputs, trees.leaves(program(*inputs)), trees.leaves(simulated(q, *inputs)), strict=True)
        for value, y, near in pairs:
            # A recurrent layer rounds many times, and feeds back a tie that float32 has tipped.
            steps = 1 if name not in ("lstm", "gru") else 2 * -(-(value.qmax - value.qmin) // 255)
            assert np.abs(np.rint((y - near) / (value.scale or 0.5))).max() <= steps, config


@host
@pytest.mark.parametrize("seed", range(len(CONFIGS)))
def test_random_graphs_are_integer_only(seed):
    assert_plain_integers_agree(*graphs.quantized(graphs.net, seed, CONFIGS[seed], samples=2))


@host
@given(st.floats(2.0**-40, 2.0**19), st.integers(1, 2**52), st.sampled_from([44, 61]))
def test_a_multiplier_is_as_close_as_64_bits_allow(factor, bound, most):
    (m,), _, n = fixed_point([factor], [bound], most_shift=most)
    m, n = int(m), int(n)
    assert 0 <= m < 2**31 and 0 <= n <= most and m * bound < 2**62
    if factor * bound < 2**59:
        assert abs(Fraction(m, 2**n) - Fraction(factor)) <= max(factor * 2**-30, 2.0**-most, factor * bound * 2**-60)


@host
def test_pow2_scales_need_only_shifts():
    q, _ = graphs.quantized(graphs.net, 0, mq.Config("int8/channel/pow2", "uint8/pow2", overrides={"*.2": {}}))
    checked = set()
    for step in mq.convert(q).steps:
        for name, values in step.arrays.items():
            if name.endswith("multiplier") and not (step.op == "affine" and step.arrays["offset"].any()):
                assert not (values & (values - 1)).any(), step
                checked.add(step.op)
    assert {"conv2d", "linear", "affine", "multiply", "mean", "lstm"} <= checked


def test_ties_go_to_even():
    layer = with_state(nn.Linear(1, 1), {"weight": 0.5})
    q = calibrated(layer, span(0, 1, 1), mq.Config("int8/pow2", "int8/fixed(-127,127)"))
    x = array([[-3], [-1], [1], [3], [5], [7]])
    assert mq.predict(q, x).ravel().tolist() == [-2, 0, 0, 2, 2, 4]
    assert mq.convert(q).run(x.astype(int)).ravel().tolist() == [-2, 0, 0, 2, 2, 4]


@pytest.mark.parametrize(("spec", "size"), [("int8", 70_000), ("int16", 3000)])
def test_sums_beyond_int32_do_not_wrap(spec, size):
    q = calibrated(with_state(nn.Linear(size, 1), {"weight": 1}), span(0, 1, size)[::63], mq.Config(spec, f"u{spec}"))
    program, top = mq.convert(q), 2 ** int(spec[3:]) - 1
    with recording(True):
        assert program.run(np.full((1, size), top)).item() == top
    assert program.records["linear"]["accumulator"].item() == size * top * (top // 2)
    assert program.steps[0].attrs["accumulator_bits"] == 64
    assert mq.predict(q, np.ones((1, size))).item() == pytest.approx(size)


def test_a_large_bias_fits_int32():
    q = calibrated(with_state(nn.Linear(1, 2), {"weight": 1e-7, "bias": [3, -2]}), span(0, 1, 1))
    (step,) = mq.convert(q).steps
    assert step.arrays["bias"].dtype == np.int32
    np.testing.assert_allclose(step.arrays["bias"], [2**30, -(2**30)], rtol=1e-6)


def test_a_collapsed_range_gives_zeros():
    net = model(lambda self, x: ops.relu(self.fc(x)) + x, fc=with_state(nn.Linear(2, 2), {"weight": -1}))
    q = calibrated(
        net, span(0, 1, 2), mq.Config(activations="uint8/minmax", overrides={"input": {"activations": "int8"}})
    )
    x = array([[-1, -1], [0.5, 1]])
    np.testing.assert_allclose(mq.predict(q, x), [[0, 0], [0.5, 1]], atol=2 / 127)
    assert_plain_integers_agree(q, [x])


def test_binary_activations_convert_to_integers():
    net = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm(16), nn.Linear(16, 8), nn.BatchNorm(8), nn.Linear(8, 3))
    q = calibrated(with_state(net, {"3.bias": 0.01}), random(32, 4), mq.Config("binary", "binary"))
    assert_plain_integers_agree(q, [random(32, 4)])
    program = mq.convert(q)
    np.testing.assert_array_equal(mq.predict(q, random(32, 4)), program(random(32, 4)))
    assert (np.abs(program(random(32, 4)) - simulated(q, random(32, 4))) <= program.outputs[0].scale).mean() > 0.95


def test_quantizers_written_into_the_model_convert_to_integers():
    def layer(inputs, spec):
        return nn.Linear(inputs, 4, weight_quant="int4/last", input_quant=spec)

    def forward(self, x):
        h = ops.relu(self.a(x))[:, None]
        return self.b(h) + self.lstm(self.c(h))[0]

    members = {"a": layer(3, "uint8"), "b": layer(4, "uint4"), "c": layer(4, "int6")}
    x = random(32, 3)
    q = calibrated(model(forward, **members, lstm=nn.LSTM(4, 4, weight_quant="int8")), x)
    assert_plain_integers_agree(q, [x])
    np.testing.assert_array_equal(mq.predict(q, x), mq.convert(q)(x))
    np.testing.assert_allclose(mq.predict(q, x), simulated(q, x), atol=2.1 * mq.convert(q).outputs[0].scale)


@pytest.mark.trains
def test_eval_mode_follows_a_native_optimizer():
    x, y = few_digits(64)
    q = calibrated(small_net(), x, mq.Config("int4/channel", "uint4"))
    earlier = mq.predict(q, x)
    for _ in range(2):
        _, grads = mq.value_and_grad(lambda: ops.cross_entropy(q.train()(x), y), q)()
        native_step(mq.parameters(q), grads)
        now = mq.to_numpy(q.eval()(x))
        assert now.tobytes() == mq.convert(q)(x).tobytes() == mq.predict(q, x).tobytes() != earlier.tobytes()
        earlier = now
    assert mq.evaluate(q, (x, y))["accuracy"] == np.mean(now.argmax(1) == y)


def native_step(parameters, grads):
    if mq.backend() == "torch":
        import torch

        for name, parameter in parameters.items():
            parameter.grad = grads[name]
        torch.optim.Adam(parameters.values(), 0.01, fused=True).step()
    elif mq.backend() == "tensorflow":
        import keras

        keras.optimizers.Adam(0.01).apply(list(grads.values()), list(parameters.values()))
    else:
        import mindspore

        mindspore.nn.Adam(list(parameters.values()), 0.01)(tuple(grads.values()))


@pytest.mark.trains
def test_gradients_flow_through_exact_outputs():
    q = calibrated(with_state(nn.Linear(2, 1), {"weight": [[1], [-1]]}), random(64, 2)).eval()
    x, outputs = array([[0.5, 0.25]]), []

    def total(x):
        outputs.append(q(x))
        return ops.sum(outputs[-1])

    np.testing.assert_allclose(mq.to_numpy(mq.value_and_grad(total)(x)[1][0]), [[1, -1]], rtol=1e-6)
    grads = mq.value_and_grad(total, q)(x)[1]
    np.testing.assert_allclose(mq.to_numpy(grads["weight"]), x.T, atol=mq.convert(q).inputs[0].scale / 2)
    np.testing.assert_array_equal(mq.to_numpy(outputs[0]), mq.convert(q)(x))


def test_nan_passes_through_eval_mode_but_is_no_integer():
    q, x = calibrated(nn.Linear(1, 1), span(0, 1, 1)), array([[np.nan], [np.inf]])
    assert np.isnan(mq.predict(q, x)).ravel().tolist() == [True, False]
    with refused(ValueError, "'input'", "NaN"):
        mq.convert(q)(x)


@host
def test_inputs_are_checked():
    program = mq.convert(
        calibrated(nn.Linear(2, 1), random(8, 2), mq.Config(overrides={"input": {"activations": "uint4"}}))
    )
    with refused(TypeError, "integer codes", "float32"):
        program.run(random(1, 2))
    with refused(ValueError, "'input'", "0 to 15", "16"):
        program.run(np.array([[0, 16]]))
    with refused(ValueError, "'linear'", "2 features", "(1, 3)"):
        program(random(1, 3))
    with refused(TypeError, "1 input(s)"):
        program(random(1, 2), random(1, 2))
    assert program(np.zeros((0, 2))).shape == (0, 1)


@host
@pytest.mark.parametrize(
    ("net", "overrides", "phrases"),
    [
        (lambda: model(lambda self, x: mq.quant.binary(x)), {}, ["is a binary", "nn.Quantizer"]),
        (lambda: nn.Linear(4, 2), {"linear": "float"}, ["'linear' has float weights", '{"weights": "int8/channel"}']),
        (lambda: nn.Linear(4, 2), {"linear": {"weights": "int4/group2"}}, ["'linear'", "each group"]),
        (lambda: nn.Linear(4, 2), {"input": {"activations": "uint8/dynamic"}}, ["'input'", "at each call"]),
        (lambda: nn.Linear(4, 2), {"linear": {"activations": "uint8/channel"}}, ["'linear'", "by channel"]),
        (lambda: nn.Linear(4, 2, weight_quant=nn.ReLU()), {}, ["'weight_quant'", "own module"]),
        (lambda: nn.Linear(4, 2, weight_quant="int4/group2"), {}, ["for the model's own quantizer 'weight_quant'"]),
        (lambda: model(lambda self, x: ops.log(x)), {}, ["'log'", "not defined", "ops.relu"]),
    ],
)
def test_what_has_no_integer_form_is_refused_by_name(net, overrides, phrases):
    q = calibrated(net(), random(8, 4), mq.Config(overrides=overrides))
    with refused(ValueError, *phrases):
        mq.convert(q)
    np.testing.assert_array_equal(mq.predict(q, random(8, 4)), simulated(q, random(8, 4)))


@host
def test_models_that_are_not_ready_are_refused():
    with refused(TypeError, "Linear", "mq.quantize"):
        mq.convert(nn.Linear(2, 2))
    with refused(TypeError, "mq.load"):
        mq.convert("net.safetensors")
    with refused(TypeError, "that mq.convert was given"):
        mq.export(mq.convert(calibrated(nn.Linear(2, 2), random(8, 2))), "net.onnx")
    q = mq.quantize(nn.Linear(2, 2), example=random(1, 2))
    with refused(ValueError, "'input.output_quant'", "mq.calibrate"):
        mq.convert(q)
    with refused(ValueError, "'linear'", "NaN"):
        mq.convert(with_state(mq.calibrate(q, random(8, 2)), {"weight": np.nan}))


def test_a_delay_that_has_not_passed_gets_a_warning():
    q = calibrated(nn.Linear(2, 2), random(8, 2), mq.Config(delay=2))
    q(random(8, 2))
    with pytest.warns(UserWarning, match="delay of 'linear.weight_quant'"):
        mq.convert(q)
    q(random(8, 2))
    with warnings.catch_warnings(action="error"):
        mq.convert(q)


@host
def test_records_are_kept_only_while_recording():
    q = calibrated(with_state(nn.Linear(2, 1), {"weight": [[127], [-2]], "bias": 5}), span(0, 255, 2))
    program = mq.convert(q)
    program.run(np.array([[1, 2]]))
    with recording(True):
        elsewhere = threading.Thread(target=program.run, args=(np.array([[1, 2]]),))
        elsewhere.start()
        elsewhere.join()
        assert program.records == {}
        program.run(np.array([[200, 3]]))
    program.run(np.array([[1, 2]]))
    record = {name: value.tolist() for name, value in program.records["linear"].items()}
    assert record == {"input_0": [[200, 3]], "accumulator": [[25399]], "output_0": [[round(25399 / 31880 * 255)]]}


@host
def test_memory_does_not_grow_with_the_samples():
    net = nn.Sequential(nn.Conv2d(1, 32, 3, padding="same"), nn.GlobalAvgPool())
    program, peaks = mq.convert(calibrated(net, random(8, 16, 16, 1))), []
    for count in (100, 1001):
        x = random(count, 16, 16, 1)
        tracemalloc.start()
        y = program(x)
        peaks.append(tracemalloc.get_traced_memory()[1] - y.nbytes)
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]
    with recording(True):  # which runs them all at once
        np.testing.assert_array_equal(y, program(x))


@host
@pytest.mark.parametrize("function", [lambda x: x - ops.mean(x, 0), lambda x: ops.softmax(x, 0), lambda x: x[1:]])
def test_samples_that_meet_are_not_run_apart(function):
    x = random(5, 2**17)
    q = calibrated(graphs.Lambda(function), x)
    np.testing.assert_array_equal(mq.convert(q)(x), q.eval()(x))


def test_copies_compute_the_same():
    x = random(8, 2)
    q = calibrated(nn.Linear(2, 2), x)
    expected, twin, program = mq.predict(q, x), copy.deepcopy(q), mq.convert(q)
    with_state(q, {"weight": 0})
    assert not mq.predict(q, x).any()
    np.testing.assert_array_equal(mq.predict(twin, x), expected)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(program))(x), expected)


def test_eval_mode_becomes_exact_once_the_ranges_allow_it():
    x = span(0, 1, 2)
    q = calibrated(graphs.Lambda(ops.sqrt), x - 0.1)
    assert np.isnan(mq.predict(q, x - 0.1)).any()
    mq.calibrate(q, x)
    assert mq.predict(q, x).tobytes() == mq.convert(q)(x).tobytes()
    assert integer_eval._caches[q]._interpreter is not None


@pytest.mark.parametrize("bias", [False, True])
def test_the_simulation_gives_a_sum_of_zero_a_positive_sign(bias):
    layer, x = nn.Linear(64, 64, bias=bias, weight_quant="binary"), random(32, 64)
    q = mq.trace(nn.Sequential(nn.Quantizer("binary"), layer, nn.Flatten(), nn.Quantizer("binary")), x)
    sums = np.sign(x) @ np.sign(mq.state_dict(layer)["weight"])
    assert (sums == 0).mean() > 0.05
    for outputs in (mq.predict(q, x), mq.to_numpy(q(x))):
        np.testing.assert_array_equal(outputs, np.where(sums >= 0, 1, -1))


def test_the_simulation_rounds_a_pool_s_ties_to_even():
    codes, scale = np.random.default_rng(0).integers(0, 256, (64, 2, 2, 8)), np.float32(1.7) / np.float32(255)
    q = mq.quantize(nn.AvgPool2d(2), mq.Config(activations="uint8/fixed(0,1.7)"), example=codes)
    for outputs in (mq.predict(q, codes * scale), mq.to_numpy(q(codes * scale))):
        np.testing.assert_array_equal(np.rint(outputs / scale), np.rint(codes.mean((1, 2), keepdims=True)))


def test_each_written_quantizer_of_one_input_rounds_to_its_own_grid():
    a, b = (with_state(nn.Linear(1, 1, input_quant=spec), {"weight": 1}) for spec in ("uint8", "uint2/minmax"))
    q = calibrated(model(lambda self, x: self.a(x) + self.b(x), a=a, b=b), span(0, 3, 1))
    np.testing.assert_allclose(mq.convert(q)(array([[1.3], [2.6]])), [[2.3], [5.6]], atol=2 * 6 / 255)
