import numpy as np
import pytest
from helpers import assert_same_state, few_digits, model, random, refused, small_net, with_state

import multiquant as mq
from multiquant import nn, ops

X, Y = random(10, 3), np.arange(10) % 2


def classifier():
    mq.seed(0)
    return nn.Linear(3, 2)


def test_evaluate_weighs_a_short_last_batch_by_its_size():
    net = classifier()
    scores = X @ mq.state_dict(net)["weight"]
    losses = np.log(np.exp(scores).sum(1)) - scores[np.arange(10), Y]
    expected = {"loss": losses.mean(), "accuracy": (scores.argmax(1) == Y).mean()}
    assert mq.evaluate(net, (X, Y), batch_size=4) == pytest.approx(expected)


@pytest.mark.parametrize(
    "data",
    [
        (X.astype(np.float64), Y.astype(np.uint8)),
        (X, Y[:, None]),
        (X, np.eye(2)[Y]),
        (X, np.eye(2, dtype=int)[Y]),
        (X, Y.astype(np.float32)),
        (X.tolist(), Y.tolist()),
        [X, Y],
        [(X[:7], Y[:7]), (X[7:], Y[7:])],
    ],
)
def test_data_comes_in_many_forms(data):
    assert mq.evaluate(classifier(), data) == pytest.approx(mq.evaluate(classifier(), (X, Y)))


def test_predict_ignores_labels_and_joins_batches():
    net, pixels = classifier(), np.arange(30, dtype=np.uint8).reshape(10, 3)
    expected = pixels @ mq.state_dict(net)["weight"]
    for inputs in (pixels, (pixels, Y), [pixels[:3], pixels[3:]], ((row[None], 0 * Y[:1]) for row in pixels)):
        np.testing.assert_allclose(mq.predict(net, inputs, batch_size=4), expected, atol=1e-5)


@pytest.mark.trains
@pytest.mark.parametrize("schedule", ["cosine", "constant", lambda progress: 1 - progress])
def test_fit_follows_its_schedule(schedule):
    net = model(lambda self, x: x * self.w, w=nn.Parameter(0.0))
    data = np.ones((8, 1)), np.zeros((8, 1))
    mq.fit(net, data, epochs=2, batch_size=4, lr=0.5, optimizer="sgd", schedule=schedule, loss=lambda y, _: ops.mean(y))
    progress = np.arange(4) / 4
    factors = {"cosine": (1 + np.cos(np.pi * progress)) / 2, "constant": np.ones(4)}.get(schedule, 1 - progress)
    assert mq.state_dict(net)["w"] == pytest.approx(-0.5 * factors.sum())


@pytest.mark.trains
def test_fit_reports_by_epoch_stops_on_request_and_prints_nothing_when_piped(capfd):
    x, y = few_digits()
    q = mq.quantize(small_net(), example=x).eval()
    history = mq.fit(
        q, (x, y), epochs=9, lr=0.02, batch_size=32, validation=(x, y), callback=lambda h: len(h["loss"]) == 4
    )
    assert {name: len(values) for name, values in history.items()} == dict.fromkeys(
        ("loss", "accuracy", "val_loss", "val_accuracy"), 4
    )
    assert history["loss"][-1] < history["loss"][0] / 2
    assert history["val_accuracy"][-1] == mq.evaluate(q, (x, y))["accuracy"]
    assert not q.training
    assert capfd.readouterr() == ("", "")


@pytest.mark.trains
def test_the_seed_decides_the_order():
    def trained(**options):
        net = classifier()
        mq.fit(net, (X, Y), batch_size=2, lr=0.1, **options)
        return mq.state_dict(net)["weight"].tolist()

    assert trained() == trained()
    assert trained(seed=1) == trained(seed=1) != trained(seed=2)


@pytest.mark.trains
def test_a_final_softmax_is_not_applied_twice():
    plain, soft = classifier(), model(lambda self, x: ops.softmax(self.fc(x)), fc=classifier())
    traced = mq.trace(soft, X)
    losses = [mq.fit(net, (X, Y), epochs=3, lr=0.1, seed=0)["loss"] for net in (plain, soft, traced)]
    np.testing.assert_allclose(losses[1:], losses[:1] * 2, rtol=1e-4)


@pytest.mark.trains
def test_a_regression_with_several_inputs_and_outputs_is_learned():
    net = model(lambda self, a, b: (self.fc(a) + b, self.fc(a)), fc=nn.Linear(3, 1))
    a, b = random(64, 3), random(64, 1, seed=1)
    data = (a, b), (a[:, :1] + b, a[:, :1])
    q = mq.quantize(net, mq.Config(activations="uint8/minmax"), example=(a, b))

    def loss(outputs, labels):
        return ops.mse(outputs[0], labels[0]) + ops.mse(outputs[1], labels[1])

    assert list(mq.fit(q, data, epochs=30, batch_size=16, lr=0.1, loss=loss)) == ["loss"]
    assert mq.evaluate(q, data, loss=loss) == {"loss": pytest.approx(0, abs=0.01)}
    with refused(ValueError, "2 outputs", "loss="):
        mq.fit(q, data)


@pytest.mark.trains
def test_a_float_model_may_branch_on_values():
    net = model(lambda self, x: self.fc(x) if ops.sum(x * x) > 0 else x[:, :2], fc=classifier())
    losses = [mq.fit(item, (X, Y), epochs=3, seed=0)["loss"] for item in (net, classifier())]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.trains
def test_weight_decay_skips_quantizers():
    layer = with_state(nn.Linear(1, 1, bias=False, weight_quant="int4"), {"weight": 2, "weight_quant.step": 2})
    for optimizer in (mq.optim.SGD, mq.optim.Adam):
        optimizer(layer, 0.5, weight_decay=1).step(
            {name: np.zeros(p.shape) for name, p in mq.parameters(layer).items()}
        )
    assert (mq.state_dict(layer)["weight"], mq.state_dict(layer)["weight_quant.step"]) == (0.5, 2)


@pytest.mark.trains
@pytest.mark.parametrize(
    ("data", "options", "phrases"),
    [
        ((X[:0], Y[:0]), {}, ["empty"]),
        ([], {}, ["empty"]),
        ((X, Y[:9]), {}, ["[10, 9]"]),
        ((X, np.append(Y[:9], 2)), {"batch_size": 2}, ["Label 2", "index 9", "2 classes"]),
        ([(X, Y - 1)], {}, ["Label -1"]),
        ((X, Y), {"validation": (X, Y + 5)}, ["Label 5"]),
        ((X[:, :2], Y), {}, ["3 features"]),
        (X, {}, ["(inputs, labels)"]),
        (iter([(X, Y)]), {"epochs": 2}, ["only once"]),
        ((X, Y), {"epochs": 0}, ["epochs", "0"]),
        ((X, Y), {"lr": -1}, ["lr", "-1"]),
        ((X, Y), {"optimizer": "rmsprop"}, ["'rmsprop'", "'adam'"]),
        ((X, Y), {"schedule": "linear"}, ["'linear'", "'cosine'"]),
    ],
)
def test_bad_data_or_options_change_nothing(data, options, phrases):
    q = mq.quantize(classifier(), example=X)
    before = mq.state_dict(q)
    with refused((ValueError, TypeError), *phrases):
        mq.fit(q, data, **options)
    assert_same_state(mq.state_dict(q), before)


@pytest.mark.trains
def test_an_optimizer_of_the_float_model_is_refused():
    net = classifier()
    with refused(ValueError, "another model"):
        mq.fit(mq.quantize(net, example=X), (X, Y), optimizer=mq.optim.Adam(net, 0.1))


@pytest.mark.trains
def test_a_loss_that_is_not_finite_stops_training():
    with refused(ValueError, "nan", "step 2 of epoch 1"):
        mq.fit(nn.Sequential(nn.ReLU(), classifier()), [(X, Y), (X * np.nan, Y)])


def test_single_samples_and_misplaced_inputs_are_refused():
    with refused(ValueError, "not single samples"):
        mq.predict(classifier(), list(X))
    with refused(TypeError, "2 input(s)", "tuple"):
        mq.predict(model(lambda self, a, b: a + b), [X, X])


@pytest.mark.trains
@pytest.mark.parametrize(("lr", "share"), [(0.002, 0.016), (0.1, 0.05), (0.0, 0.0)])
def test_relative_steps_move_by_a_share_of_their_size(lr, share):
    layer = nn.Linear(2, 3, bias=False, weight_quant="int4/channel")
    state = mq.state_dict(layer) | {"weight_quant.step": np.array([1e-4, 20, -0.5], np.float32)}
    mq.load_state_dict(layer, state)
    optimizer, signs = mq.optim.Adam(layer, lr, relative_steps=True), np.array([1, -1, 1], np.float32)
    for _ in range(3):  # under a constant gradient, Adam moves by exactly its rate
        optimizer.step({"weight": np.ones((2, 3), np.float32), "weight_quant.step": 0.3 * signs})
    moved = mq.state_dict(layer)
    expected = state["weight_quant.step"] * (1 - share * np.array([1, -1, -1])) ** 3
    np.testing.assert_allclose(moved["weight_quant.step"], expected, rtol=1e-5)
    np.testing.assert_allclose(moved["weight"], state["weight"] - 3 * lr, atol=1e-6)


@pytest.mark.trains
def test_a_large_dense_step_follows_adam_and_stops_at_a_bad_loss():
    """On TensorFlow it is compiled as a whole."""
    x, y = np.full((128, 128), 0.5, np.float32), np.zeros((128, 2), np.float32)
    layer = with_state(nn.Linear(128, 2, bias=False, weight_quant="int8", input_quant="uint8"), {"weight": 1.0})
    mq.fit(layer, (x, y), lr=0.125, loss=ops.mse, progress=False)
    np.testing.assert_allclose(mq.state_dict(layer)["weight"], 0.875, rtol=1e-6)
    with refused(ValueError, "The loss is nan"):
        mq.fit(layer, (x, y + np.nan), loss=ops.mse, progress=False)
    np.testing.assert_allclose(mq.state_dict(layer)["weight"], 0.875, rtol=1e-6)


@pytest.mark.trains
def test_ranges_do_not_move_in_eval():
    x, y = few_digits()
    states = []
    for validation in (None, (100 * x, y)):
        mq.seed(0)
        q = mq.quantize(small_net(), mq.Config(delay=2), example=x)
        mq.fit(q, (x, y), epochs=2, validation=validation)
        states.append(mq.state_dict(q))
    assert_same_state(states[1], states[0])
    mq.predict(q, 100 * x)
    mq.evaluate(q, (100 * x, y))
    mq.export(q, "net.onnx", check=100 * x)
    assert q.training
    q.eval()(100 * x)
    assert_same_state(mq.state_dict(q), states[0])


def test_a_model_without_ranges_is_refused():
    q = mq.quantize(small_net(), example=few_digits()[0])
    with refused(ValueError, "'input.output_quant'", "mq.calibrate", "mq.fit"):
        mq.predict(q, few_digits()[0])
    with refused(ValueError, "mq.calibrate"):
        mq.evaluate(q, few_digits())
