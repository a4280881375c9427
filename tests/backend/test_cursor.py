"""Running part of a graph, and capturing a layer's inputs."""

import numpy as np
import pytest
from helpers import calibrated, model, random, refused, simulated, with_state
from hypothesis import given, settings
from hypothesis import strategies as st

import multiquant as mq
from multiquant import nn, ops
from multiquant.conformance import graphs
from multiquant.simulate.cursor import Cursor

X = random(8, 3)


def two_layers():
    net = model(lambda self, x: self.second(ops.relu(self.first(x))) + x, first=nn.Linear(3, 4), second=nn.Linear(4, 3))
    return calibrated(net, X, mq.Config("float", "int8/fixed(-127,127)")).eval()


def test_a_layers_inputs_are_what_the_quantized_nodes_before_it_give():
    q = with_state(two_layers(), {"first.weight": 1.25, "second.bias": 7})
    at_layer = Cursor.start(q, [mq.tensor(X)]).before("second")
    x, weight, bias = map(mq.to_numpy, at_layer.operands())
    exact = np.maximum(np.rint(X).sum(1, keepdims=True) * 1.25, 0).repeat(4, 1)
    np.testing.assert_array_equal(mq.to_numpy(at_layer.unrounded), exact)
    np.testing.assert_array_equal(x, np.rint(exact))
    assert (at_layer.node, weight.shape, bias.tolist()) == ("first", (4, 3), [7] * 3)


def test_a_cursor_goes_on_many_times_and_sees_new_weights():
    q = two_layers()
    at_layer = Cursor.start(q, [mq.tensor(X)]).before("second")
    for bias in (2, -5):
        with_state(q, {"second.weight": 0, "second.bias": bias})
        np.testing.assert_array_equal(mq.to_numpy(at_layer.outputs()[0]), np.rint(X) + bias)


def test_a_node_that_is_unknown_or_has_run_is_refused():
    at_layer = Cursor.start(two_layers(), [mq.tensor(X)]).before("second")
    for name in ("secnod", "first"):
        with refused(ValueError, repr(name)):
            at_layer.before(name)


@pytest.mark.only("numpy")
@settings(max_examples=5)
@given(st.integers(0, 100), st.data())
def test_a_run_in_two_parts_has_the_bits_of_the_whole(seed, data):
    q, inputs = graphs.quantized(graphs.net, seed, mq.Config("int4/channel", "uint4"), samples=2)
    node = data.draw(st.sampled_from([row["name"] for row in mq.summary(q).rows]))
    np.testing.assert_equal(Cursor.start(q, inputs).before(node).outputs(), simulated(q, *inputs))
