"""`ops.leaky_relu`, from each framework's own models to the integer program and both files."""

import frozen_runs
import numpy as np
import pytest
from helpers import array, calibrated, everywhere, random, refused, rows
from hypothesis import given
from hypothesis import strategies as st

import multiquant as mq
from multiquant import ops

natively = pytest.mark.only("torch", "tensorflow", "mindspore")


def native(function):
    """A model of the framework that computes `function(self, x)`, and has its leaky ReLU as a layer and a method."""
    mq.tensor(0)
    base, method, functions, layers, _ = getattr(frozen_runs, f"on_{mq.backend()}")()
    made = type("Net", (base,), functions | {method: function})()
    made.act = layers["act"]
    return made


@given(st.lists(st.floats(-(2.0**20), 2.0**20, width=32, allow_subnormal=False), min_size=1), st.floats(-2, 2))
def test_values_follow_the_formula(values, slope):
    x = array(values)
    expected = np.where(x > 0, x, x * np.float32(slope))
    np.testing.assert_allclose(mq.to_numpy(ops.leaky_relu(mq.tensor(x), slope)), expected, rtol=1e-6, atol=1e-30)


@pytest.mark.trains
def test_the_gradient_at_zero_is_the_slope():
    _, (grad,) = mq.value_and_grad(lambda x: ops.sum(ops.leaky_relu(x, 0.25)))(array([-2, 0, 3]))
    assert mq.to_numpy(grad).tolist() == [0.25, 0.25, 1]


@pytest.mark.parametrize(("slope", "kind"), [(np.nan, ValueError), ("0.1", TypeError), (array([1, 2]), TypeError)])
def test_a_slope_that_is_no_finite_number_is_refused(slope, kind):
    with refused(kind, "slope of ops.leaky_relu"):
        ops.leaky_relu(array([1]), slope)


@natively
@pytest.mark.parametrize("slope", [0.0, 0.25, 1.5, -0.5])
def test_a_native_leaky_relu_is_one_table_and_right_in_both_files(slope):
    x = np.arange(-80, 80, 4, dtype=np.float32).reshape(-1, 4)  # so that every product is whole
    q = calibrated(native(lambda self, x: self.leaky_relu(x, slope)), x, mq.Config(activations="int8/fixed(-127,127)"))
    assert [(step.name, step.op) for step in mq.convert(q).steps] == [("leaky_relu", "table")]
    for y in everywhere(q, x):
        np.testing.assert_array_equal(y, np.where(x > 0, x, x * slope))


@natively
def test_a_layer_keeps_its_name_and_other_nodes_their_numbers():
    q = mq.quantize(native(lambda self, x: self.act(self.leaky_relu(x, 0.2)) * x), example=random(1, 3))
    found = {name: row["op"] for name, row in rows(q).items()}
    assert found == {"input": "input", "leaky_relu": "leaky_relu", "act": "leaky_relu", "multiply_1": "multiply"}


@natively
def test_what_only_resembles_a_leaky_relu_is_not_merged():
    def shared(self, x):
        scaled = x * 0.5
        return self.maximum(x, scaled), scaled

    for function in (shared, lambda self, x: self.maximum(x, x * 2.0), lambda self, x: self.maximum(x + 1.0, x * 0.5)):
        net = native(function)
        type(net).maximum = staticmethod(native_maximum())
        assert "leaky_relu" not in {row["op"] for row in rows(mq.trace(net, random(1, 3))).values()}


def native_maximum():
    framework = __import__(mq.backend())
    return getattr(framework, "maximum", None) or framework.ops.maximum
