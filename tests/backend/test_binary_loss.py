"""Binary cross-entropy. Conformance has its values and gradients at ordinary scores."""

import functools

import numpy as np
import pytest
from helpers import array, model, random, refused

import multiquant as mq
from multiquant import nn, ops


def test_large_scores_do_not_overflow():
    loss = ops.binary_cross_entropy(mq.tensor(array([[200], [-200], [np.inf], [-300]])), np.array([1, 1, 1, 0]))
    assert mq.to_numpy(loss) == pytest.approx(50)


def test_bad_labels_are_refused():
    with refused(ValueError, "255"):
        ops.binary_cross_entropy(mq.tensor(random(2, 1)), np.array([0, 255]))
    with refused(ValueError, "(2, 3)", "(2, 2)"):
        ops.binary_cross_entropy(mq.tensor(random(2, 3)), np.zeros((2, 2)))


def test_the_accuracy_is_the_share_of_right_answers():
    data = array([[2], [0.3], [-1], [0.1]]), np.array([1, 1, 0, 0])
    assert mq.evaluate(model(lambda self, x: x), data, loss=ops.binary_cross_entropy)["accuracy"] == 0.75
    of_probabilities = functools.partial(ops.binary_cross_entropy, from_logits=False)
    assert mq.evaluate(model(lambda self, x: ops.sigmoid(x)), data, loss=of_probabilities)["accuracy"] == 0.75
    assert "accuracy" not in mq.evaluate(model(lambda self, x: x), data, loss=lambda y, labels: ops.mean(y))


@pytest.mark.trains
def test_a_quantized_model_learns_by_it():
    x = random(256, 4)
    q = mq.quantize(nn.Linear(4, 1), example=x)
    history = mq.fit(
        q, (x, x[:, 0] > x[:, 1]), loss=ops.binary_cross_entropy, epochs=8, lr=0.1, batch_size=64, progress=False
    )
    assert history["accuracy"][-1] > 0.9


def test_a_second_sigmoid_is_refused():
    traced = mq.trace(model(lambda self, x: ops.sigmoid(x)[:, 0]), random(2, 1))
    with refused(ValueError, "'sigmoid'", "from_logits=False"):
        mq.evaluate(traced, (random(2, 1), np.array([0, 1])), loss=ops.binary_cross_entropy)
