"""Random graphs with odd scales and dead channels give the same results everywhere.

ODD_GRAPHS=100:1000 checks those seeds in place of the usual few.
"""

import os

import numpy as np
import plain_integers
import pytest
from helpers import (
    FRAMEWORKS,
    ROOT,
    SLOW_BACKENDS,
    array,
    calibrated,
    from_file,
    model,
    python,
    random,
    span,
    succeeded,
    with_state,
)
from hypothesis import given
from hypothesis import strategies as st
from node_by_node import float_slack, in_file, in_simulation, steps_off
from odd_graphs import odd_graph

import multiquant as mq
from multiquant import nn, ops
from multiquant.integer.multipliers import capped, fixed_point

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
host = pytest.mark.only("numpy")


def seeds(count):
    return range(*map(int, os.environ.get("ODD_GRAPHS", f"0:{count}").split(":")))


def nodes_apart(program, values, slack):
    return {node: steps for node, steps in steps_off(program, values).items() if not steps <= 1 + slack.get(node, 0)}


def is_steep(step):
    """Whether one step of an input spans the output's range, so that TFLite's 8-bit weights are too coarse."""
    return step.op == "affine" and np.abs(step.arrays["multiplier"] / 2.0 ** step.arrays["shift"]).max() > 254


def is_tiny(value):
    """ONNX Runtime drops a ReLU or a clip that cuts off less than float32's epsilon, whatever the scale."""
    return value.scale * value._max_offset < np.finfo(np.float32).eps


@host
@pytest.mark.parametrize("seed", seeds(40))
def test_eval_mode_the_simulation_and_both_files_follow_the_integer_program(seed):
    graph = odd_graph(seed)
    q, inputs, program = graph.model, graph.inputs, mq.convert(graph.model)
    np.testing.assert_equal(mq.predict(q, inputs), program(*inputs))

    ports = zip(inputs, program.inputs, strict=True)
    codes = [np.int64(np.clip(np.rint(x[-1:] / at.scale) + at.zero_point, at.qmin, at.qmax)) for x, at in ports]
    expected = plain_integers.run(program, *codes)
    assert [y.tolist() for y in program.run(*codes)] == [expected[name].tolist() for name in program._program.outputs]

    slack = float_slack(q, program, inputs)
    for step in program.steps:
        if step.op == "lstm":  # it feeds back each tie that float32 has tipped
            slack[step.node] = program.values[step.outputs[0]]._max_offset // 64 + 1
    assert nodes_apart(program, in_simulation(q, inputs), slack) == {}
    tiny = {step.node for step in program.steps for name in step.inputs + step.outputs if is_tiny(program.values[name])}
    assert nodes_apart(program, in_file(q, "onnx", inputs), slack).keys() <= tiny
    if not graph.is_wide:
        slack |= {step.node: max(slack[step.node], 1) for step in program.steps if is_steep(step)}
        try:
            assert nodes_apart(program, in_file(q, "tflite", inputs), slack) == {}
        except mq.Error as refusal:
            assert "has all but no range" in str(refusal) or "softmax whose scale is not" in str(refusal)


@pytest.mark.only(*FRAMEWORKS)
def test_each_framework_gives_the_bits_of_the_integer_program():
    chosen = seeds(12 if mq.backend() in SLOW_BACKENDS else 40)
    succeeded(python(ROOT / "tests/odd_graphs.py", ".", *chosen, MULTIQUANT_BACKEND="numpy"))
    for seed in chosen:
        inputs, expected = (tuple(np.load(f"{seed}-{part}.npz").values()) for part in ("inputs", "outputs"))
        np.testing.assert_equal(mq.predict(mq.load(f"{seed}.safetensors"), inputs), expected, f"seed {seed}")


def test_a_huge_factor_leaves_the_offset_as_it_is():
    """In calibration the second channel is 0, so BatchNorm divides it by sqrt(eps)."""
    x = span(0, 1e5, 2) * array([1, 0])
    norm = with_state(nn.BatchNorm(2), {"running_var": [1e10, 0], "bias": [0, 0.5]})
    q = calibrated(norm.eval(), x)
    np.testing.assert_allclose(mq.predict(q, array([[0, 0], [0, 1000]])), [[0, 0.5], [0, 1]], atol=0.02)


def test_a_huge_term_leaves_a_small_one_as_it_is():
    x = (span(0, 1e-3, 1), span(0, 1e4, 1)[::-1] * (span(0, 1, 1) < 0.5))
    q = calibrated(model(lambda self, small, huge: ops.relu(small - huge)), x)
    step = mq.convert(q).outputs[0].scale
    np.testing.assert_allclose(mq.predict(q, x)[32:], x[0][32:], atol=step)


@host
@given(st.lists(st.integers(-(2**40), 2**40), min_size=2, max_size=2), st.integers(-9, 9), st.integers(-300, 300))
def test_capping_factors_changes_no_result(factors, root, rest):
    offset, x = rest - root * factors[0], np.mgrid[-7:8, -7:8].reshape(2, -1)
    smaller, moved = capped(np.float64(factors), [7, 7], np.float64(offset), 255)
    np.testing.assert_array_equal(np.clip(smaller @ x + moved, -255, 255), np.clip(factors @ x + offset, -255, 255))


def test_an_lstm_keeps_the_bias_of_gates_that_ignore_the_input():
    net = model(lambda self, x: self.lstm(x)[0], lstm=with_state(nn.LSTM(3, 2), {"weight_ih": 0.0, "bias": 0.7}))
    q = calibrated(net, x := random(4, 3, 3), mq.Config(activations="uint12"))
    np.testing.assert_allclose(mq.predict(q, x), mq.predict(net, x), atol=0.005)


@host
def test_huge_terms_that_cancel_keep_their_difference():
    multipliers, _, shift = fixed_point([3e6, 100 - 3e6], [255, 255], most_shift=44)
    assert multipliers.sum() / 2.0**shift == 100


@host
@pytest.mark.parametrize(("features", "weight", "bias"), [(5, 1.0, -15000.0), (2000, -1.0, -1.0)])
def test_a_dead_layer_gives_zeros_in_tflite(features, weight, bias):
    for layer, shape in ((nn.Linear(features, 2), (features,)), (nn.Conv2d(features, 2, 1), (2, 2, features))):
        net, x = with_state(nn.Sequential(layer, nn.ReLU()), {"0.weight": weight, "0.bias": bias}), span(0, 1, *shape)
        assert not from_file(mq.export(calibrated(net, x), "dead.tflite").path, x)[0].any()


@host
@pytest.mark.parametrize("ratio", [250, 260, 3000])
@pytest.mark.parametrize("width", [4, 1])
def test_a_sum_far_beyond_its_range_saturates_in_tflite(ratio, width):
    small, large = np.abs(random(500, 4)).clip(0, 2), np.round(random(500, width, seed=1)).clip(-1, 1) * 3 * ratio
    for function in (lambda self, a, b: ops.relu6(a + b), lambda self, a, b: ops.relu6(b + a)):
        q = calibrated(model(function), (small, large))
        (y,) = from_file(mq.export(q, "sum.tflite").path, small, large)
        np.testing.assert_allclose(y, np.clip(small + large, 0, 6), atol=0.05)
