"""A training step is taken whole or not at all, whatever stops it."""

import functools
import signal
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same_state, calibrated, model, random, refused, with_state

import multiquant as mq
from multiquant import nn, ops

pytestmark = pytest.mark.trains
X, Y = random(8, 3), np.abs(random(8, 2, seed=1))
WITH_A_ROW_OF_ZEROS = 3 * X * (np.arange(8)[:, None] != 2)


def eager_mse(outputs, labels):
    """It reads a value, so TensorFlow builds no graph."""
    mq.to_numpy(labels)
    return ops.mse(outputs, labels)


def roots():
    """The gradient is NaN for a row of zeros. Each kind of state that a forward pass changes is in it."""

    def forward(self, x):
        return self.norm(ops.sqrt(ops.abs(self.fc(self.round(x)))))

    mq.seed(0)
    rounding = nn.Quantizer("int8/stochastic", delay=1)
    return model(forward, round=rounding, fc=nn.Linear(3, 2, bias=False), norm=nn.BatchNorm(2))


def all_state(net, optimizer):
    return mq.state_dict(net) | {f"optimizer {name}": mq.to_numpy(x) for name, x in optimizer._state.items()}


def test_a_gradient_that_is_not_finite_leaves_the_last_good_state():
    net, batches, good = roots(), [(X, Y)], {}
    optimizer = mq.optim.Adam(net, 0.1)

    def spoil_the_data(history):
        good.update(all_state(net, optimizer))
        batches[0] = WITH_A_ROW_OF_ZEROS, Y

    with refused(ValueError, "step 1 of epoch 2", "gradient of 'fc.weight' is NaN", "square root"):
        mq.fit(net, batches, epochs=2, optimizer=optimizer, loss=ops.mse, callback=spoil_the_data)
    assert good["round.calls"] == 1
    assert_same_state(all_state(net, optimizer), good)


def test_a_gradient_that_is_not_finite_leaves_a_graph_models_ranges():
    q = calibrated(model(lambda self, x: ops.sqrt(ops.abs(self.fc(x))), fc=nn.Linear(3, 2, bias=False)), X)
    before = mq.state_dict(q)
    with refused(ValueError, "gradient of 'fc.weight' is NaN"):
        mq.fit(q, (WITH_A_ROW_OF_ZEROS, Y), loss=eager_mse)
    assert_same_state(mq.state_dict(q), before)


def test_a_loss_that_is_not_finite_leaves_a_learned_step_unmeasured():
    layer = nn.Linear(3, 2, input_quant="int4/learned")
    before = mq.state_dict(layer)
    with refused(ValueError, "The loss is nan", "as they were"):
        mq.fit(layer, (X, Y * np.nan), loss=eager_mse)
    assert_same_state(mq.state_dict(layer), before)


def test_a_gradient_that_would_overflow_adam_is_refused():
    net = model(lambda self, x: x * self.w, w=nn.Parameter(0.0))
    with refused(ValueError, "The loss is 0", "'w'", "too large"):
        mq.fit(net, (X * 1e30, Y), loss=lambda outputs, labels: ops.mean(outputs))
    assert mq.state_dict(net)["w"] == 0


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_optimizer_takes_no_step_with_a_gradient_that_is_not_finite(value):
    layer = with_state(nn.Linear(1, 2), {"weight": 1, "bias": 1})
    optimizer = mq.optim.SGD(layer, 0.5, momentum=0.9)
    with refused(ValueError, "no step", "'bias'"):
        optimizer.step({"weight": np.ones((1, 2)), "bias": np.array([1, value])})
    optimizer.step({"weight": np.ones((1, 2)), "bias": np.ones(2)})
    assert {name: x.ravel().tolist() for name, x in mq.state_dict(layer).items()} == {
        "weight": [0.5, 0.5],
        "bias": [0.5, 0.5],
    }


def press_ctrl_c_twice():
    signal.raise_signal(signal.SIGINT)
    signal.raise_signal(signal.SIGINT)


def run(in_forward=None, in_update=None, checkpoint="run"):
    """Two steps. The functions are called in the second: after the forward pass, and between two parameters."""
    net, steps = roots(), []

    class Descent(mq.optim.SGD):
        def step(self, grads):
            first, *rest = grads.items()
            super().step(dict([first]))
            if in_update and len(steps) == 2:
                in_update()
            super().step(dict(rest))

    def loss(outputs, labels):
        value = eager_mse(outputs, labels)
        if net.training:
            steps.append(value)
            if in_forward and len(steps) == 2:
                in_forward()
        return value

    optimizer = Descent(net, 0.1, momentum=0.9)
    history = mq.fit(net, (X, Y), batch_size=4, optimizer=optimizer, loss=loss, checkpoint=checkpoint)
    return history, all_state(net, optimizer)


@functools.cache
def unbroken():
    return run(checkpoint=None)


@pytest.mark.parametrize(("place", "steps_saved"), [("in_forward", 1), ("in_update", 2)])
def test_a_second_ctrl_c_saves_only_whole_steps(place, steps_saved):
    with pytest.raises(KeyboardInterrupt):
        run(**{place: press_ctrl_c_twice})
    assert mq.state_dict(mq.load("run", into=roots()))["round.calls"] == steps_saved
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    history, state = run()
    assert history == unbroken()[0]
    assert_same_state(state, unbroken()[1])


def test_an_update_that_something_else_cuts_short_is_not_saved():
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(in_update=interrupt)
    assert not Path("run").exists()


@pytest.mark.only("torch")
def test_a_native_models_statistics_are_taken_back_too():
    import torch

    net = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    before = mq.state_dict(net)
    with refused(ValueError, "'0.weight'"):
        mq.fit(net, (X, Y), loss=lambda outputs, labels: (0 * outputs).sqrt().mean())
    assert_same_state(mq.state_dict(net), before)


@pytest.mark.only("torch")
def test_buffers_that_numpy_cannot_hold_do_not_hide_why_a_step_failed():
    import torch

    net = torch.nn.Linear(3, 2)
    net.register_buffer("neighbours", torch.eye(2).to_sparse())
    net.register_buffer("phases", torch.ones(2, dtype=torch.complex64))
    with refused(ValueError, "gradient of 'weight'"):
        mq.fit(net, (X, Y), loss=lambda outputs, labels: (0 * outputs).sqrt().mean())


def test_ctrl_c_waits_until_a_state_is_loaded_whole(monkeypatch):
    net, runtime = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2)), mq.nn.module.RUNTIME
    wanted, write = {name: value + 1 for name, value in mq.state_dict(net).items()}, runtime.write
    monkeypatch.setattr(runtime, "write", lambda *args: (write(*args), signal.raise_signal(signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        mq.load_state_dict(net, wanted)
    assert_same_state(mq.state_dict(net), wanted)
