"""A chain of elementwise functions of one tensor has one quantizer, and is one table."""

import numpy as np
import pytest
from helpers import calibrated, model, random, rows
from hypothesis import given
from hypothesis import strategies as st

import multiquant as mq
from multiquant import ops

host = pytest.mark.only("numpy")
# Each takes the value so far and the chain's input.
LINKS = {
    "tanh": (lambda y, x: ops.tanh(y), lambda y, x: np.tanh(y)),
    "root": (lambda y, x: ops.sqrt(ops.abs(y)), lambda y, x: np.sqrt(np.abs(y))),
    "gate": (lambda y, x: x * ops.sigmoid(y), lambda y, x: x / (1 + np.exp(-y))),
    "sine": (lambda y, x: ops.sin(y * 1.5) + x, lambda y, x: np.sin(y * 1.5) + x),
    "ratio": (lambda y, x: y / (x * x + 1.0), lambda y, x: y / (x * x + 1)),
    "select": (lambda y, x: ops.where(x > 0.0, y, y * 0.5), lambda y, x: np.where(x > 0, y, y / 2)),
}
CODES = np.arange(-127, 128, dtype=np.float32)[None]
ON_A_GRID = {"input": {"activations": "int8/fixed(-3.96875,3.96875)"}}  # in steps of 1/32


def chained(names, x, side):
    y = x
    for name in names:
        y = LINKS[name][side](y, x)
    return y


@host
@given(st.lists(st.sampled_from(sorted(LINKS)), min_size=2, max_size=4))
def test_a_chain_is_one_table_that_rounds_once(names):
    x = CODES / 32
    q = calibrated(
        model(lambda self, x: chained(names, x, 0)), x, mq.Config("int8", "int8/minmax", overrides=ON_A_GRID)
    )
    program = mq.convert(q)
    assert [step.op for step in program.steps] == ["table"] and len(q._graph.quantizers) == 2
    np.testing.assert_allclose(program(x), chained(names, np.float64(x), 1), atol=0.501 * program.outputs[0].scale)


@pytest.mark.trains
def test_the_gradient_passes_through_a_chain_unrounded():
    x = CODES[:, 1:-1] / 32
    config = mq.Config(activations="int8/fixed(-2,2)", overrides=ON_A_GRID)
    q = mq.quantize(model(lambda self, x: ops.sin(x * 1.5) * 0.5), config, example=x).train()
    (slope,) = mq.value_and_grad(lambda x: ops.sum(q(x)))(mq.tensor(x))[1]
    np.testing.assert_allclose(mq.to_numpy(slope), 0.75 * np.cos(1.5 * x), atol=1e-6)


@host
def test_a_value_that_is_read_twice_or_named_in_an_override_ends_a_chain():
    x, tapped = random(8, 4), model(lambda self, x: (y := ops.exp(ops.tanh(x)), ops.sin(ops.sqrt(y))))
    assert [step.name for step in mq.convert(calibrated(tapped, x)).steps] == ["exp", "sin"]
    q = calibrated(tapped, x, mq.Config(overrides={"tanh": {"activations": "int4"}}))
    assert [step.name for step in mq.convert(q).steps] == ["tanh", "exp", "sin"]
    assert rows(q)["tanh"]["activations"] == "int4"


@host
def test_a_tflite_target_keeps_a_chain_of_its_own_operators():
    """A table would be a GATHER, which Vela leaves to the CPU."""
    x, config = random(8, 4), mq.Config(target="ethos-u")
    q = calibrated(model(lambda self, x: x * ops.relu6(x + 3.0) * (1 / 6)), x, config)
    assert "left no operator" in mq.export(q, "net.tflite", check=x, io="int8").notes[-1]
    mish = calibrated(model(lambda self, x: x * ops.tanh(ops.log(ops.exp(x) + 1.0))), x, config)
    assert [step.op for step in mq.convert(mish).steps] == ["table"]


@host
def test_rescaled_pixels_have_onnx_runtimes_bits_although_each_is_a_tie():
    x = np.arange(256, dtype=np.float32)[None]
    q = calibrated(
        model(lambda self, x: x / 127.5 - 1.0), x, mq.Config(activations="uint8/minmax", target="onnxruntime")
    )
    assert mq.export(q, "net.onnx", check=x).identical == 1


@host
@pytest.mark.parametrize("low", [1.001, 2])
def test_the_argument_of_a_logarithm_keeps_a_range_that_holds_it_in_the_domain(low):
    x = np.linspace(low, 5, 64, dtype=np.float32)[:, None]
    q = calibrated(model(lambda self, x: ops.sqrt(x - 1.0) + ops.log(ops.abs(x) * 2.0)), x)
    np.testing.assert_allclose(mq.convert(q)(x), np.sqrt(x - 1) + np.log(2 * x), atol=0.1)
