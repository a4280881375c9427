"""Subclassed Keras models that take several inputs in one argument."""

import numpy as np
import pytest
from helpers import refused, span
from native_layers import dense, subclassed

import multiquant as mq

pytestmark = pytest.mark.only("tensorflow")
A, B, C = span(0, 1, 2), span(0, 2, 2), span(0, 3, 2)


def quantized(call, *arguments):
    net = subclassed(call, a=dense(2, 1), b=dense(2, 1), c=dense(2, 1))
    expected = mq.to_numpy(net(*arguments))
    return mq.quantize_layers(net), expected


@pytest.mark.parametrize(
    ("call", "arguments"),
    [
        (lambda self, x: self.a(x[0]) + self.b(x[1]) + self.c(x[2]), ([A, B, C],)),
        (lambda self, x, training=None: self.a(x[0]) + self.b(x[1][0]) + self.c(x[1][1]), ((A, [B, C]),)),
        (lambda self, x, last: self.a(x[0]) + self.b(x[1]) + self.c(last), ([A, B], C)),
    ],
    ids=["a list", "nested", "a list and a tensor"],
)
def test_a_tuple_of_arrays_is_arranged_as_the_model_was_built(call, arguments):
    q, expected = quantized(call, *arguments)
    mq.calibrate(q, (A, B, C))
    assert [layer.input_quant.range[1] for layer in (q.a, q.b, q.c)] == [1, 2, 3]
    np.testing.assert_allclose(mq.predict(q, (A, B, C), batch_size=32), expected, atol=0.05)
    assert mq.evaluate(q, ((A, B, C), expected), loss=lambda y, t: mq.ops.mean((y - t) ** 2))["loss"] < 0.05**2
    with refused(TypeError, "takes 3 input(s)"):
        mq.calibrate(q, (A, B))


def test_a_model_that_takes_a_list_trains():
    q, expected = quantized(lambda self, x: self.a(x[0]) + self.b(x[1]), [A, B])
    mq.fit(q, ((A, B), expected), loss=lambda y, t: mq.ops.mean((y - t) ** 2), batch_size=64)
    assert [layer.input_quant.range[1] for layer in (q.a, q.b)] == [1, 2]


def test_a_list_of_one_stays_a_list():
    q, expected = quantized(lambda self, x: self.a(x[0]), [A])
    np.testing.assert_allclose(mq.predict(mq.calibrate(q, A), A), expected, atol=0.02)


def test_a_model_that_takes_a_dict_asks_for_one():
    q, expected = quantized(lambda self, x: self.a(x["left"]) + self.b(x["right"]), {"left": A, "right": B})
    with refused(TypeError, "takes a dict", "'left', 'right'"):
        mq.calibrate(q, (A, B))
    inputs = {"right": B, "left": A}
    np.testing.assert_allclose(mq.predict(mq.calibrate(q, inputs), inputs), expected, atol=0.05)


def test_a_dict_of_one_entry_is_traced_as_one_argument():
    net = subclassed(lambda self, x: self.a(x["left"]), a=dense(2, 1))
    expected, inputs = mq.to_numpy(net({"left": A})), {"left": A}
    q = mq.calibrate(mq.quantize(net, example=inputs), inputs)
    np.testing.assert_allclose(mq.predict(q, inputs), expected, atol=0.02)
