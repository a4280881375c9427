"""Gradients at exactly 0, a value that rounding makes common, of functions that are traced as several nodes."""

import numpy as np
import pytest
from helpers import array, native
from native_twins import framework

import multiquant as mq
from multiquant import ops

pytestmark = pytest.mark.only("torch", "tensorflow", "mindspore")
X = array([[-1, 0, 2], [0, 0, 0]])


def activations():
    made = framework()
    return made.nn.functional if mq.backend() == "torch" else made.nn if mq.backend() == "tensorflow" else made.ops


def gradient(model, x):
    return mq.to_numpy(mq.value_and_grad(lambda x: ops.sum(model(x)))(x)[1][0])


@pytest.mark.parametrize(("name", "slopes"), [("softplus", 1 / (1 + np.exp(-X))), ("elu", np.exp(np.minimum(X, 0)))])
def test_a_smooth_activation_keeps_its_slope_at_zero(name, slopes):
    net = native(getattr(activations(), name))
    np.testing.assert_allclose(gradient(mq.trace(net, X), X), slopes, atol=1e-6)


@pytest.mark.only("torch")
def test_values_that_round_to_zero_pass_a_gradient_through_softplus():
    q = mq.quantize(native(activations().softplus), mq.Config(activations="int8/fixed(-8,8)"), example=X)
    np.testing.assert_allclose(gradient(q.train(), X + 0.01)[1], 0.5)


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.norm(dim=1),
        lambda x: x.std(1),
        lambda x: activations().normalize(x, eps=0.1),
        lambda x: activations().selu(x),
        lambda x: activations().prelu(x, mq.tensor(array([0.1, 0.2, 0.3]))),
    ],
    ids=["norm", "std", "normalize", "selu", "prelu"],
)
def test_zeros_get_torchs_gradient(function):
    net = native(function)
    np.testing.assert_allclose(gradient(mq.trace(net, X), X), gradient(net, X), atol=1e-6)
