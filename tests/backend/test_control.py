"""Freezing, resuming, and what stops a run."""

import functools
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, assert_same_state, calibrated, few_digits, model, random, refused, rows, small_net

import multiquant as mq
from multiquant import nn, ops
from multiquant.compat import contrib_quantize

X, Y = few_digits(96)
CONFIG = mq.Config("int4/channel/stochastic", "uint8", delay=2, freeze_bn_delay=8)
OPTIONS = {"epochs": 3, "batch_size": 32, "lr": 0.01}
pytestmark = pytest.mark.trains


def build(seed=0, config=CONFIG):
    mq.seed(seed)
    return mq.quantize(small_net().append(nn.Dropout(0.1)), config, example=X)


def changed_by_training(q):
    before = mq.state_dict(q)
    mq.fit(q, (2 * X, Y), batch_size=48)
    return {name for name, value in mq.state_dict(q).items() if (value != before[name]).any()}


def test_frozen_layers_hold_still_across_a_save_until_released():
    q = calibrated(small_net(), X, mq.Config("int4/channel"))
    first = {
        name
        for name in mq.state_dict(q)
        if name.startswith(("0.", "1.")) and not name.endswith(("seen", "zero", "min"))
    }
    mq.freeze(q, "2")
    mq.save(q, "q")
    loaded = mq.load("q")
    changed = changed_by_training(loaded)
    assert {"4.weight", "input.output_quant.max"} <= changed
    assert not changed & first
    ranges = {"0.weight_quant.step", "0.output_quant.max"}
    mq.unfreeze(loaded, "0", weights=False)
    assert changed_by_training(loaded) & first == ranges
    mq.unfreeze(loaded)
    mq.freeze(loaded, weights=False)
    assert changed_by_training(loaded) & first == first - ranges
    with refused(ValueError, "'inptu'", "'input'"):
        mq.freeze(q, "inptu")


def test_a_callback_may_freeze_and_release():
    net, seen = small_net(), []
    mq.freeze(net, "0")

    def swap(history):
        seen.append(mq.state_dict(net))
        mq.freeze(net)
        return mq.unfreeze(net, "0")

    start = mq.state_dict(net)
    mq.fit(net, (X, Y), epochs=2, callback=swap)
    np.testing.assert_array_equal(seen[0]["0.weight"], start["0.weight"])
    assert [name for name in start if (seen[1][name] != seen[0][name]).any()] == ["0.weight"]


# Each `fit` costs TensorFlow seconds of tracing, so tests share these two runs.
@functools.cache
def unbroken_run():
    q = build()
    return mq.fit(q, (X, Y), **OPTIONS), mq.state_dict(q)


@functools.cache
def checkpoint_of_one_epoch():
    mq.fit(build(), (X, Y), **OPTIONS, checkpoint="run", callback=lambda history: True)
    return Path("run").read_bytes()


def stop_after_an_epoch():
    Path("run").write_bytes(checkpoint_of_one_epoch())


def press_ctrl_c_within_a_step():
    class Interrupting(mq.optim.Adam):
        @mq.optim.Adam.lr.setter
        def lr(self, value):
            if 0.005 < value < 0.006:  # within the fifth of nine steps
                signal.raise_signal(signal.SIGINT)
            mq.optim.Adam.lr.fset(self, value)

    q = build()
    with pytest.raises(KeyboardInterrupt):
        mq.fit(q, (X, Y), **OPTIONS, optimizer=Interrupting(q, 0.01, relative_steps=True), checkpoint="run")
    assert mq.state_dict(mq.load("run"))["training_calls"] == 5


@pytest.mark.parametrize("stop", [stop_after_an_epoch, press_ctrl_c_within_a_step])
def test_a_resumed_run_ends_with_the_same_bits(stop):
    history, state = unbroken_run()
    stop()
    for _ in range(2):  # the second time, nothing is left to do
        resumed = build(seed=99)
        assert mq.fit(resumed, (X, Y), **OPTIONS, checkpoint="run") == history
        assert_same_state(mq.state_dict(resumed), state)


def test_a_checkpoint_of_something_else_is_refused_and_kept():
    stop_after_an_epoch()
    mq.save(build(), "saved")
    before = Path("run").read_bytes()
    for q, options, phrase in (
        (build(config=mq.Config()), {}, "another config"),
        (mq.quantize(nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), CONFIG, example=X), {}, "another model"),
        (build(), {"optimizer": "sgd"}, "optimizer"),
        (build(), {"checkpoint": "saved"}, "mq.save"),
    ):
        state = mq.state_dict(q)
        with refused(ValueError, phrase):
            mq.fit(q, (X, Y), epochs=2, **{"checkpoint": "run"} | options)
        assert_same_state(mq.state_dict(q), state)
    assert Path("run").read_bytes() == before


@pytest.mark.parametrize(("traced", "place"), [(True, "'block.log'"), (False, "'block'")])
def test_a_loss_that_is_not_finite_names_its_node_and_spoils_nothing(traced, place):
    block = model(lambda self, x: ops.log(x))
    net = model(
        lambda self, x: self.head(self.norm(self.block(x))), block=block, norm=nn.BatchNorm(3), head=nn.Linear(3, 2)
    )
    x, y = 1 + np.abs(random(8, 3)), np.arange(8) % 2
    net, batches = mq.quantize(net, example=x) if traced else net, [(x, y)]
    with refused(ValueError, "nan", "step 1 of epoch 2", place):
        mq.fit(net, batches, epochs=3, checkpoint="run", callback=lambda history: batches.insert(0, (-x, y)))
    assert all(np.isfinite(value).all() for value in mq.state_dict(net).values())
    weight = mq.state_dict(net)["head.weight"]
    np.testing.assert_array_equal(mq.state_dict(mq.load("run", into=net))["head.weight"], weight)


def test_an_override_has_a_delay_of_its_own():
    overrides = {"add": {"activations": "uint2/fixed(0,3)", "delay": 3}}
    q = mq.quantize(
        model(lambda self, x: x + 0.25), mq.Config(activations="float", overrides=overrides), example=random(1, 1)
    )
    assert [mq.to_numpy(q(np.ones((1, 1)))).item() for _ in range(4)] == [1.25, 1.25, 1, 1]


def test_quantizing_again_keeps_the_trained_weights():
    q = mq.quantize(small_net(), example=X)
    mq.fit(q, (X, Y))
    again, names = mq.quantize(q, mq.Config("int4/channel", "uint4"), example=X), mq.state_dict(small_net())
    assert_same_state(*({name: mq.state_dict(item)[name] for name in names} for item in (again, q)))


def test_the_rewriter_has_a_training_an_eval_and_an_export_form():
    rewriter = "graph_rewriter { quantization { delay: 2 weight_bits: 6 symmetric: true } }"
    Path("pinned.pbtxt").write_text(
        'quant_configs { op_name: "0" quant_op_name: "q" fixed_range: true min: 0 delay: 0 }'
    )
    training = contrib_quantize.build(rewriter, "pinned.pbtxt")(small_net().eval(), X)
    assert training.training
    assert (rows(training)["0"]["weights"], rows(training)["0"]["range"]) == ("int6/last", (0, 6))
    training(X)
    for is_export in (False, True):
        frozen = contrib_quantize.build(rewriter, Path("pinned.pbtxt"), False, is_export)(small_net(), X)
        mq.load_state_dict(frozen, mq.state_dict(training))
        np.testing.assert_array_equal(mq.to_numpy(frozen(X)), mq.predict(training, X))


def row_reader():
    def forward(self, x):
        return self.head(self.lstm(x[:, 2:5, :, 0])[1][0])

    q = mq.quantize(model(forward, lstm=nn.LSTM(8, 4), head=nn.Linear(4, 10)), example=X)
    mq.freeze(q, "input")
    return q


def test_the_frozen_run_of_version_1_resumes():
    """It is one epoch of `row_reader`, calibrated."""
    shutil.copy(ROOT / "tests/frozen/version1-run.safetensors", "run")
    assert mq.predict(mq.load("run"), X).shape == (96, 10)
    losses = mq.fit(row_reader(), (X, Y), **OPTIONS, checkpoint="run")["loss"]
    assert len(losses) == 3
    assert losses[2] < losses[0] == pytest.approx(np.log(10), abs=0.05)


def test_a_quantized_classifier_trains_as_well_with_a_final_softmax():
    losses = []
    for last in (lambda x: x, ops.softmax):
        mq.seed(0)
        q = mq.quantize(model(lambda self, x, last=last: last(self.net(x)), net=small_net()), example=X)
        losses.append(mq.fit(q, (X, Y), **OPTIONS)["loss"])
    np.testing.assert_allclose(losses[1], losses[0], rtol=0.01)


def test_what_a_callback_changed_is_resumed_too():
    def run(path, stop):
        q = build()
        optimizer = mq.optim.Adam(q, 0.01)

        def callback(history):
            if len(history["loss"]) == 1:
                mq.freeze(q, "0")
                optimizer.lr /= 4
            return stop

        mq.fit(q, (X, Y), **OPTIONS, optimizer=optimizer, callback=callback, checkpoint=path)
        return mq.state_dict(q)

    run("run", stop=True)
    assert_same_state(run("run", stop=False), run(None, stop=False))


def test_a_step_that_is_cut_short_does_not_replace_the_checkpoint():
    stop_after_an_epoch()
    before, q = Path("run").read_bytes(), build()

    def loss(outputs, labels):
        if q.training:
            raise KeyboardInterrupt
        return ops.cross_entropy(outputs, labels)

    with pytest.raises(KeyboardInterrupt):
        mq.fit(q, (X, Y), **OPTIONS, loss=loss, checkpoint="run")
    assert Path("run").read_bytes() == before


def test_an_op_between_layers_is_blamed_on_its_own_module():
    net = model(lambda self, x: self.head(ops.log(x - 2)), head=nn.Linear(8, 10))
    with refused(ValueError, "Model.forward"):
        mq.fit(net, (X[:, 0, :, 0], Y))
