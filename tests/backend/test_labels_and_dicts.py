"""Labels that are probabilities or only look like them, and inputs by name."""

import numpy as np
import pytest
from helpers import assert_same_state, model, random, refused, with_state

import multiquant as mq
from multiquant import nn, ops
from multiquant.backend_api import selection

X, CLASSES = random(6, 3), np.arange(6) % 3
ONE_HOT = np.eye(3, dtype=np.float32)[CLASSES]


def cross_entropy(scores, labels):
    scores = scores.astype(np.float64)
    return -(labels * (scores - np.log(np.exp(scores).sum(-1, keepdims=True)))).sum(-1).mean()


def with_row(index, row):
    return np.where(np.arange(6)[:, None] == index, np.float32(row), ONE_HOT)


NO_PROBABILITIES = {
    "signs": (2 * ONE_HOT - 1, "index 0 include -1"),
    "bytes": (255 * ONE_HOT.astype(np.uint8), "index 0 sum to 255"),
    "zeros": (0 * ONE_HOT, "index 0 sum to 0"),
    "two classes": (with_row(5, [1, 1, 0]), "index 5 sum to 2"),
    "negative with a sum of 1": (with_row(4, [1.5, -0.5, 0]), "index 4 include -0.5"),
    "nan": (with_row(3, [np.nan, 0, 1]), "index 3 sum to nan"),
}


@pytest.mark.parametrize(("labels", "phrase"), NO_PROBABILITIES.values(), ids=NO_PROBABILITIES)
def test_labels_that_are_no_probabilities_are_refused(labels, phrase):
    with refused(ValueError, "probabilities", phrase):
        ops.cross_entropy(mq.tensor(X), labels)
    net = nn.Linear(3, 3)
    with refused(ValueError, phrase):
        mq.evaluate(net, (X, labels))
    before = mq.state_dict(net)
    with refused(ValueError, phrase):
        mq.fit(net, (X, labels), batch_size=1)
    assert_same_state(mq.state_dict(net), before)


@pytest.mark.parametrize(
    "labels",
    [0.9 * ONE_HOT + 0.1 / 3, np.float16(0.9 * ONE_HOT + 0.1 / 3), np.full((6, 3), 0.33), ONE_HOT.astype(bool)],
    ids=["smoothed", "float16", "two decimals", "bool"],
)
def test_smoothed_and_rounded_probabilities_pass(labels):
    expected = pytest.approx(cross_entropy(X, labels), rel=1e-5)
    assert mq.to_numpy(ops.cross_entropy(mq.tensor(X), labels)) == expected
    assert mq.evaluate(with_state(nn.Linear(3, 3), {"weight": np.eye(3)}), (X, labels))["loss"] == expected


@pytest.mark.only("numpy")
def test_float16_labels_of_many_classes_pass():
    labels = np.full((1, 50_000), 0.1 / 50_000, np.float16)
    labels[0, 0] = 0.9
    assert ops.cross_entropy(np.zeros((1, 50_000), np.float32), labels) == pytest.approx(np.log(50_000), rel=2e-3)


@pytest.mark.only("tensorflow", "mindspore")
@pytest.mark.compiles
def test_in_a_compiled_graph_labels_that_are_no_probabilities_give_nan():
    def loss(scores, labels):
        return ops.cross_entropy(scores, labels)

    compiled = next(iter(selection.runtime().COMPILERS.values()))(loss)
    assert mq.to_numpy(compiled(mq.tensor(X), mq.tensor(ONE_HOT))) == pytest.approx(cross_entropy(X, ONE_HOT), 1e-5)
    for labels, _ in NO_PROBABILITIES.values():
        assert np.isnan(mq.to_numpy(compiled(mq.tensor(X), mq.tensor(labels, "float32"))))


def mean_output(outputs, labels):
    return ops.mean(outputs["y"])


@pytest.mark.trains
def test_fit_takes_inputs_by_name_in_any_order_and_with_values_that_are_no_arrays():
    def forward(self, a, b, factor=1.0, note=None):
        return {"y": self.w * (a - b) * factor, "cache": object()}

    net, ones, labels = model(forward, w=nn.Parameter(0.0)), np.ones((2, 1)), np.zeros(2)
    inputs = [{"a": 3 * ones, "b": ones}, {"b": ones, "a": 5 * ones}]
    inputs += [{"a": 2 * ones, "b": ones, "factor": factor, "note": "text"} for factor in (10.0, 100.0)]
    options = {"optimizer": "sgd", "lr": 1.0, "schedule": "constant", "loss": mean_output}
    history = mq.fit(net, [(x, labels) for x in inputs], validation=(inputs[1], labels), **options)
    assert mq.state_dict(net)["w"] == -(2 + 4 + 10 + 100)
    assert history["val_loss"] == [-116 * 4]
    with refused(ValueError, "The batch's 'b' is not finite"):
        mq.fit(net, ({"a": ones, "b": ones * np.nan}, labels), **options)
    with refused(TypeError, "'c'", "'a'"):
        mq.fit(net, ({"c": ones, "b": ones}, labels), **options)
    with refused(TypeError, "Put every input in the dict"):
        mq.fit(net, ({"a": ones, "b": ones}, ones, labels), **options)
    with refused(TypeError, "'labels'", "pass (dict, labels)"):
        mq.fit(net, [{"a": ones, "b": ones, "labels": labels}], **options)
    with refused(ValueError, "unequal lengths"):
        mq.fit(net, [({"a": ones, "b": ones}, labels[:1])], **options)


@pytest.mark.trains
def test_arrays_in_a_dict_are_shuffled_as_those_in_a_tuple_are():
    states = []
    for inputs in ((X, X[::-1]), {"b": X[::-1], "a": X}):
        mq.seed(0)
        net = model(lambda self, a, b: self.fc(a) + b, fc=nn.Linear(3, 3))
        mq.fit(net, (inputs, CLASSES), batch_size=2, lr=0.1, optimizer="sgd")
        states.append(mq.state_dict(net))
    assert_same_state(*states)


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("as_one_argument", [True, False])
def test_a_keras_model_with_inputs_by_name_is_fitted_in_training_mode(as_one_argument):
    import keras

    norm = keras.layers.BatchNormalization(momentum=0.5)
    if as_one_argument:
        inputs = {name: keras.Input((3,), name=name) for name in "ab"}
        net = keras.Model(inputs, norm(inputs["a"] + inputs["b"]))
    else:
        net = type("Net", (keras.Model,), {"call": lambda self, a, b: self.norm(a + b)})()
        net.norm = norm
        net(a=X, b=X)
    mq.fit(net, ({"a": X, "b": X + 5}, CLASSES), optimizer="sgd")
    np.testing.assert_allclose(norm.moving_mean.numpy(), (2 * X + 5).mean(0) / 2, rtol=1e-5)


@pytest.mark.parametrize("form", [lambda x: x, lambda x: (x, CLASSES[: len(x)]), lambda x: {"x": x}])
@pytest.mark.parametrize("cuts", [[3], [2, 4], [4]])
def test_a_tuple_of_batches_is_not_cut_to_its_first_in_silence(form, cuts):
    net = model(lambda self, x: self.round(x), round=nn.Quantizer("uint8"))
    batches = tuple(form(mq.tensor(x)) for x in np.split(X, cuts))
    for call in (mq.calibrate, mq.predict):
        with pytest.warns(UserWarning, match=f"the last {len(cuts)} are taken for labels.*pass them in a list") as got:
            call(net, batches)
        assert got[0].filename == __file__
    np.testing.assert_allclose(mq.predict(mq.calibrate(net, list(batches)), X), X, atol=0.02)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("labels", [X, X.copy(), CLASSES, X[:, :2]])
def test_labels_beside_the_inputs_give_no_warning(labels):
    np.testing.assert_array_equal(mq.predict(model(lambda self, x: -x), (X, labels)), -X)


def test_sample_weights_after_a_tuple_of_inputs_are_not_taken_for_the_labels():
    with refused(TypeError, "1 more item(s) between its tuple of inputs and its labels"):
        mq.evaluate(model(lambda self, a, b: a + b), ((X, X), CLASSES, np.ones(6, np.int64)))


def test_single_samples_in_a_list_are_refused_by_their_own_shape():
    with refused(ValueError, "has shape (3,)"):
        mq.calibrate(mq.quantize(nn.Linear(3, 2), example=X), list(X))


@pytest.mark.only("torch")
@pytest.mark.filterwarnings("error")
def test_sparse_labels_and_inputs_with_nan_give_no_warning():
    net, x = model(lambda self, x: -x), mq.tensor(np.where(X > 1, np.nan, X))
    for labels in (x, x.to_sparse()):
        np.testing.assert_array_equal(mq.predict(net, (x, labels)), -mq.to_numpy(x))
