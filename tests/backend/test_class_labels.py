"""Class labels with the frameworks' own losses: the axis of the classes, ignored labels and integer types."""

import importlib
import warnings

import numpy as np
import pytest
from helpers import model, random, refused
from native_twins import framework

import multiquant as mq
from multiquant import nn, ops

pytestmark = pytest.mark.trains


def scaling():
    return model(lambda self, x: x * self.w, w=nn.Parameter(1.0))


def channels_first_loss(**ignored):
    if mq.backend() != "tensorflow":
        return framework().nn.CrossEntropyLoss(**ignored)
    losses = importlib.import_module("keras").losses
    loss = losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=ignored.get("ignore_index"))
    return lambda scores, labels: loss(labels, ops.transpose(scores, (0, *range(2, scores.ndim), 1)))


def mostly_right(scores, axis):
    """Labels that a quarter of the samples get wrong."""
    labels = scores.argmax(axis)
    labels[0] = scores[0].argmin(axis - 1 if axis > 0 else axis)
    return labels


@pytest.mark.parametrize("shape", [(4, 3, 3, 3), (4, 3, 5, 3), (4, 3, 5, 1), (4, 3, 3)])
def test_accuracy_is_along_the_axis_that_the_loss_takes(shape):
    x = random(*shape)
    data = x, mostly_right(x, 1)
    assert mq.evaluate(scaling(), data, loss=channels_first_loss())["accuracy"] == 0.75
    assert mq.fit(scaling(), data, loss=channels_first_loss())["accuracy"] == [0.75]
    if shape[-1] > 1:
        for loss in (ops.cross_entropy, lambda scores, labels: ops.cross_entropy(scores, labels)):
            with warnings.catch_warnings(action="error", category=UserWarning):
                assert mq.evaluate(scaling(), (x, mostly_right(x, -1)), loss=loss)["accuracy"] == 0.75


def test_the_axis_is_found_for_logits_in_a_dict():
    x, loss = random(4, 3, 3, 3), channels_first_loss()
    net = model(lambda self, x: {"logits": x, "other": -x})
    assert (
        mq.evaluate(net, (x, mostly_right(x, 1)), loss=lambda y, labels: loss(y["logits"], labels))["accuracy"] == 0.75
    )


@pytest.mark.parametrize("ignored", [-100, 255])
def test_labels_that_the_loss_ignores_do_not_count(ignored):
    x = random(4, 3, 3, 3)
    labels = mostly_right(x, 1)
    labels[2:] = ignored
    assert mq.evaluate(scaling(), (x, labels), loss=channels_first_loss(ignore_index=ignored))["accuracy"] == 0.5


@pytest.mark.parametrize("ignored", [-100, 0])
@pytest.mark.parametrize("batch_size", [1, 5, 12])
def test_the_figures_with_ignored_labels_do_not_depend_on_batches(ignored, batch_size):
    x, labels = random(12, 3), np.array([ignored] * 4 + [1, 2] * 4)
    loss = channels_first_loss(ignore_index=ignored)
    if mq.backend() == "tensorflow":
        losses = importlib.import_module("keras").losses
        loss = losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=ignored)
    each = np.log(np.exp(x[4:]).sum(1)) - x[np.arange(4, 12), labels[4:]]
    expected = {"loss": each.mean(), "accuracy": (x.argmax(1) == labels)[4:].mean()}
    assert mq.evaluate(scaling(), (x, labels), loss=loss, batch_size=batch_size) == pytest.approx(expected, rel=1e-5)
    if batch_size == 5:
        batches = [(x[:5], labels[:5]), (x[5:], labels[5:])]
        assert mq.fit(scaling(), batches, loss=loss, lr=1e-9)["loss"] == pytest.approx([each.mean()], rel=1e-5)


@pytest.mark.only("torch")
@pytest.mark.parametrize("kind", ["class weights", "a function", "a mean over all labels"])
def test_batches_are_weighted_as_the_loss_divides(kind):
    torch = framework()
    x, labels = random(12, 3), np.array([-100] * 3 + [0, 0, 0, 0, 1, 2, 2, 2, 2])
    entropy = torch.nn.functional.cross_entropy
    loss = {
        "class weights": torch.nn.CrossEntropyLoss(torch.tensor([0.1, 1.0, 5.0])),
        "a function": lambda scores, labels: entropy(scores, labels),
        "a mean over all labels": lambda scores, labels: entropy(scores, labels, reduction="none").mean(),
    }[kind]
    expected = loss(torch.tensor(x), torch.tensor(labels)).item()
    assert mq.evaluate(scaling(), (x, labels), loss=loss, batch_size=4)["loss"] == pytest.approx(expected, rel=1e-5)


def test_an_axis_that_cannot_be_told_is_warned_of():
    x = random(4, 3, 3, 3)
    data = x, mostly_right(x, -1)
    with pytest.warns(UserWarning, match="axis 1 or the last axis. The default loss takes the last"):
        assert mq.evaluate(scaling(), data)["accuracy"] == 0.75
    with pytest.warns(UserWarning, match="accuracy is left out"):
        assert "accuracy" not in mq.evaluate(scaling(), data, loss=lambda scores, labels: ops.mean(scores))


@pytest.mark.parametrize("run", [mq.evaluate, mq.fit])
def test_the_default_loss_refuses_channels_first(run):
    x = random(4, 3, 5, 3)
    with refused(ValueError, "along axis 1", "CrossEntropyLoss"):
        run(scaling(), (x, x.argmax(1)))


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8"])
def test_a_frameworks_cross_entropy_takes_any_integer_labels(dtype):
    x, labels, net = random(4, 3), np.array([0, 2, 1, 1], dtype), scaling()
    p, one_hot = np.exp(x) / np.exp(x).sum(-1, keepdims=True), np.eye(3)[labels]
    expected = pytest.approx(-np.log(p[one_hot == 1]).mean(), rel=1e-5)
    assert mq.evaluate(net, (x, labels), loss=channels_first_loss())["loss"] == expected
    assert mq.fit(net, (x, labels), loss=channels_first_loss(), optimizer="sgd", lr=0.5)["loss"] == [expected]
    assert mq.state_dict(net)["w"] == pytest.approx(1 - 0.5 * ((p - one_hot) * x).sum(-1).mean(), rel=1e-5)


@pytest.mark.only("mindspore")
def test_a_mindspore_loss_that_needs_int64_still_gets_it():
    x, labels = random(4, 3), np.array([0, 2, 1, 1], "int32")
    margins = np.maximum(0, 1 - x[np.arange(4), labels][:, None] + x) * (1 - np.eye(3)[labels])
    found = mq.evaluate(scaling(), (x, labels), loss=framework().nn.MultiMarginLoss())
    assert found["loss"] == pytest.approx(margins.mean(), rel=1e-5)
