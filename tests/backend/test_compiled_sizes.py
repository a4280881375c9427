"""Compilers that hide an input's size, or the library's kernels."""

from pathlib import Path

import numpy as np
import pytest
from helpers import model, python, random
from hypothesis import given
from hypothesis import strategies as st

import multiquant as mq
from multiquant import ops
from multiquant.ir import size_limits

SIZES = st.integers(1, 9)
RULES = st.tuples(
    st.sampled_from([((0, 1),), ((0, 1), (0, 2))]),
    st.lists(st.tuples(SIZES, st.none() | SIZES, st.integers(1, 3)), min_size=1, max_size=2),
)


@pytest.mark.only("numpy")
@given(st.lists(st.lists(RULES, max_size=2), max_size=2), st.tuples(SIZES, SIZES, SIZES))
def test_the_check_at_run_time_agrees_with_the_plain_one(limits, shape):
    assert size_limits.refuses(limits, [shape]) != size_limits.allows(limits, [shape])


def by_length(self, x):
    return ops.sum(x, 1) / x.shape[1]


def by_parity(self, x):
    return x * 2 if x.shape[1] % 2 else x * 3


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize(("forward", "right"), [(by_length, 5), (by_parity, 7)])
@pytest.mark.parametrize("xla", [False, True])
def test_a_size_that_tensorflow_leaves_open_is_checked_when_it_runs(forward, right, xla):
    import tensorflow as tf

    net, x, wrong = model(forward), random(2, right, 3), random(2, 6, 3)
    graph = mq.trace(net, random(2, 5, 3)).eval()
    compiled = tf.function(lambda x: graph(x), input_signature=[tf.TensorSpec((None, None, 3))], jit_compile=xla)
    np.testing.assert_allclose(compiled(x), mq.predict(net, x), rtol=1e-5)
    if xla:
        assert np.isnan(compiled(wrong)).all()
    else:
        with pytest.raises(tf.errors.InvalidArgumentError, match="cannot take an input of this size"):
            compiled(wrong)


TRACED = """
import numpy as np
import multiquant as mq

quantizer, x = mq.nn.Quantizer("uint8/fixed(0,255)"), mq.tensor(np.float32([1.2]))
import mindspore

@mindspore.jit(capture_mode="trace")
def traced(x):
    return quantizer(x)

traced(x)
"""


@pytest.mark.only("mindspore")
@pytest.mark.slow
def test_mindspores_tracing_compiler_is_refused():
    Path("traced.py").write_text(TRACED)  # it needs the source of every frame, and pytest has frames without
    assert "InvalidValue: mindspore.jit(capture_mode" in python("traced.py", MULTIQUANT_BACKEND="mindspore").stderr
