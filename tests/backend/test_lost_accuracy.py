"""The library notices by itself when accuracy is lost, and what it suggests works."""

import ast
import re
import warnings

import numpy as np
import pytest
from helpers import FORMATS, array, assert_same_state, few_digits, model, random, refused, small_net, span, with_state

import multiquant as mq
from multiquant import nn, ops
from multiquant.ptq.samples import Samples

host = pytest.mark.only("numpy")
pytestmark = pytest.mark.filterwarnings("error::multiquant.AccuracyWarning")


def calibrated(net, x, config=None):
    return mq.calibrate(mq.quantize(net, config, example=x), x)


def warning_of(call, *arguments, **keywords):
    with pytest.warns(mq.AccuracyWarning) as caught:
        call(*arguments, **keywords)
    (warning,) = [item for item in caught if item.category is mq.AccuracyWarning]
    assert warning.filename == __file__
    return str(warning.message)


def advised(message, **settings):
    """The config that a reader of the message would write."""
    keywords = re.search(r"Quantize again with (.*?) (?:added to|in) the config", message)[1]
    changes = {item.arg: ast.literal_eval(item.value) for item in ast.parse(f"f({keywords})").body[0].value.keywords}
    overrides = settings.get("overrides", {}) | changes.get("overrides", {})
    return mq.Config(**settings | changes | {"overrides": overrides})


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def detector(size=640):
    return model(lambda self, x: ops.concat([x[:, :1] * size, ops.sigmoid(x[:, 1:])]))


def unequal_channels(size=1000):
    net = nn.Sequential(nn.Linear(1, 2), nn.Linear(2, 1))
    return with_state(net, {"0.weight": [[size, 1]], "0.bias": 0, "1.weight": [[0], [1]], "1.bias": 0})


def quietly(call, *arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", mq.AccuracyWarning)
        return call(*arguments)


def test_a_collapsed_branch_is_named_and_the_advice_keeps_it():
    x = span(-3, 3, 3)
    message = warning_of(calibrated, detector(), x)
    assert "'concat'" in message and "'sigmoid'" in message
    scores = mq.predict(calibrated(detector(), x, advised(message)), x)[:, 1:]
    np.testing.assert_allclose(scores, sigmoid(x[:, 1:]), atol=0.04)  # half a step of 3840 / 65535, and the input's


@host
@pytest.mark.parametrize(
    "forward",
    [
        lambda x: ops.concat([ops.concat([x[:, :1] * 640, ops.sigmoid(x[:, 1:])]), x * 320]),
        lambda x: ops.reshape(ops.concat([x[:, :1] * 640, ops.sigmoid(x[:, 1:])]), (-1, 3, 1)),
        lambda x: ops.concat([x[:, :1] * 640, ops.sigmoid(x[:, 1:])]) * 2,
        lambda x: ops.concat([x[:, :1] * 60, x[:, 1:] * 0.06 + 50]),
        lambda x: ops.concat([x[:, :1] * 1e7, ops.sigmoid(x[:, 1:])]),
        lambda x: ops.sigmoid(x) * array([640, 1, 1]),
    ],
    ids=["nested", "reshaped", "scaled later", "offset", "beyond 16 bits", "no concat"],
)
def test_other_ways_to_join_unequal_values_are_noticed_and_mended(forward):
    net, x = model(lambda self, x: forward(x)), span(0, 3, 3)
    expected = mq.predict(net, x)[:, 1:3]
    for config in (advised(warning_of(calibrated, net, x)), suggested(net, x)):
        np.testing.assert_allclose(mq.predict(calibrated(net, x, config), x)[:, 1:3], expected, rtol=0.05)


def suggested(net, x):
    return mq.Config(overrides=mq.compare(net, quietly(calibrated, net, x), x).overrides)


@host
def test_a_branch_that_collapses_inside_the_model_is_noticed():
    def forward(self, x):
        return self.head(ops.concat([x[:, :1] * 640, ops.sigmoid(x[:, 1:])]))

    net = model(forward, head=with_state(nn.Linear(3, 2), {"weight": [[1, 1], [1, 0], [0, 1]]}))
    assert "'sigmoid'" in warning_of(calibrated, net, span(0, 3, 3))


@pytest.mark.parametrize("size", [1000, pytest.param(1e7, marks=host)])
def test_the_layer_whose_channels_differ_in_size_is_named_and_the_advice_works(size):
    net, x = unequal_channels(size), span(0, 1, 1)
    message = warning_of(calibrated, net, x)
    assert "'0' adds much of it" in message and f"{size:.3g}" in message
    np.testing.assert_allclose(mq.predict(calibrated(net, x, advised(message)), x), x, atol=0.02)


@host
def test_a_large_offset_does_not_hide_a_collapsed_output():
    net, x = with_state(nn.Linear(1, 1), {"weight": 1, "bias": 1000}), span(0, 1, 1)
    config = advised(warning_of(calibrated, net, x))
    np.testing.assert_allclose(mq.predict(calibrated(net, x, config), x), x + 1000, atol=0.02)


@host
def test_channels_that_lie_far_apart_are_noticed():
    net, x = with_state(nn.Linear(3, 3), {"weight": np.eye(3), "bias": [0, 100, 300]}), random(256, 3) / 2
    config = advised(warning_of(calibrated, net, x))
    np.testing.assert_allclose(mq.predict(calibrated(net, x, config), x), x + array([0, 100, 300]), atol=0.02)


@pytest.mark.parametrize(("samples", "row"), [(64, 37), pytest.param(600, 0, marks=host)])
def test_a_sample_that_stretches_the_ranges_is_named(samples, row):
    net, x = deep(2), random(samples, 16, seed=99)
    x[row] *= 1000
    message = warning_of(calibrated, net, x)
    assert f"in sample {row}, 'input' reaches {np.abs(x[row]).max():.3g}" in message and "without them" in message
    calibrated(net, np.delete(x, row, 0))


def masked(fill, last):
    net = model(lambda self, x, hidden: last(ops.where(hidden > 0.5, fill, self.scores(x))), scores=deep(1))
    return net, (random(64, 16, seed=99), np.float32(random(64, 16) > 1))


@host
def test_masked_scores_do_not_hide_the_error_of_the_others():
    net, x = masked(-1e9, lambda y: y)
    config = advised(warning_of(calibrated, net, x))
    np.testing.assert_allclose(mq.predict(calibrated(net, x, config), x), mq.predict(net, x), atol=0.1)
    assert mq.export(quietly(calibrated, net, x), "net.onnx", check=x).float_sqnr_db == 0  # the others are all 0


@host
@pytest.mark.parametrize("fill", [-1e4, -1e9, -np.inf])
def test_a_masked_softmax_is_judged_by_the_scores_that_count(fill):
    net, x = masked(fill, ops.softmax)
    calibrated(net, x)
    assert "far from" in warning_of(calibrated, net, x, mq.Config("int2/last"))


def test_batches_with_inputs_that_are_not_by_sample_can_be_checked():
    net = model(lambda self, x, positions: self.head(x + positions), head=deep(1))
    mq.calibrate(mq.quantize_layers(net), [{"x": random(700, 16), "positions": random(1, 16)}])


@host
def test_a_flat_softmax_is_noticed():
    net, x = model(lambda self, x: ops.softmax(x)), random(8, 2000) / 3
    message = warning_of(calibrated, net, x)
    np.testing.assert_allclose(mq.predict(calibrated(net, x, advised(message)), x).sum(1), 1, atol=0.01)


@pytest.mark.parametrize("classes", [50, 2000, pytest.param(50_000, marks=host)])
def test_small_probabilities_keep_their_size_at_16_bits(classes):
    x, config = (
        random(4, classes) / 3,
        mq.Config(activations="uint16", overrides={"softmax": {"activations": "uint16"}}),
    )
    q = calibrated(model(lambda self, x: ops.softmax(x)), x, config)
    np.testing.assert_allclose(mq.predict(q, x), np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=2e-3)


def deep(depth=24):
    net = nn.Sequential(*(nn.Linear(16, 16) for _ in range(depth)))
    return with_state(net, {f"{i}.weight": np.linalg.qr(random(16, 16, seed=i))[0] for i in range(depth)})


@host
@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"weights": "int3/channel/last"}, "Many nodes"),
        ({"activations": "uint3/minmax"}, "Many nodes"),
        ({"overrides": {"17": {"weights": "int2/last"}}}, "'17' adds much of it: 'int2/last' is too coarse for its w"),
        ({"overrides": {"5": {"activations": "uint8/fixed(-0.5,0.5)"}}}, "clips its output"),
    ],
)
def test_the_cause_is_found_in_a_deep_net_and_the_advice_works(settings, phrase):
    net, x = deep(), random(64, 16, seed=99)
    message = warning_of(calibrated, net, x, mq.Config(**settings))
    assert phrase in message
    expected = mq.predict(net, x)
    assert (mq.predict(calibrated(net, x, advised(message, **settings)), x) - expected).std() < 0.25 * expected.std()


def test_a_model_from_quantize_layers_is_checked_too():
    net, x = unequal_channels(), span(0, 1, 1)
    message = warning_of(mq.calibrate, mq.quantize_layers(net), x)
    assert "the input of '1'" in message
    mended = mq.calibrate(mq.quantize_layers(net, advised(message)), x)
    np.testing.assert_allclose(mq.predict(mended, x), x, atol=0.01)


@host
def test_the_check_changes_nothing():
    config, x = mq.Config("int2/channel/last/stochastic"), random(64, 16, seed=99)
    states = []
    for check in (True, False):
        mq.seed(0)
        q = mq.quantize(deep(4), config, example=x)
        warning_of(mq.calibrate, q, x) if check else mq.ptq.ranges.measure_ranges(q, [((x,), None)])
        states.append(mq.state_dict(q) | {"next": mq.state_dict(nn.Linear(2, 2))["weight"]})
        assert q.training
    assert_same_state(*states)


@host
def test_sound_models_stay_quiet():
    x, _ = few_digits()
    q = calibrated(small_net(), x)
    mq.predict(q, x), mq.predict(q, x[:1]), mq.predict(q, x * 0), mq.predict(q, x * 1.04)
    mq.export(q, "net.onnx", check=x)
    calibrated(detector(size=1), span(-3, 3, 3))
    calibrated(model(lambda self, x: ops.concat([x, ops.zeros_like(x), ops.relu(-x)])), span(1, 2, 3))
    rare = np.where(np.arange(1000) == 617, 9, random(1000) / 2 - 8).reshape(-1, 1).astype(np.float32)
    calibrated(model(lambda self, x: ops.sigmoid(x)), rare)
    signs = nn.Sequential(nn.Linear(8, 8), nn.Quantizer("binary"), nn.Linear(8, 4, weight_quant="binary"))
    calibrated(signs, np.sign(random(64, 8)), mq.Config("int16/channel", "uint16"))


def test_values_that_are_not_finite_are_reported_where_they_start():
    net, x = model(lambda self, x: ops.log(x - 0.5) * 2), span(0, 1, 2)
    assert "'log'" in warning_of(calibrated, net, x)
    assert "'log'" in warning_of(
        calibrated, net, x, mq.Config(activations="float", overrides={"input": {"activations": "uint8"}})
    )
    x[40, 1] = np.inf
    assert "'input'" in warning_of(calibrated, nn.Linear(2, 2), x)


@pytest.mark.parametrize("prepare", [mq.quantize_layers, lambda net: mq.quantize(net, example=span(0, 1, 2))])
def test_calibrating_on_nothing_but_nan_is_refused_and_changes_nothing(prepare):
    q = mq.calibrate(prepare(nn.Sequential(nn.Linear(2, 2))), span(0, 1, 2))
    before = mq.state_dict(q)
    with refused(ValueError, "input", "NaN"):
        mq.calibrate(q, span(0, 1, 2) * np.nan)
    assert_same_state(mq.state_dict(q), before)


@host
def test_compare_judges_each_output_and_branch_on_its_own_scale():
    def sqnr(expected, actual):
        return 10 * np.log10(np.sum(expected**2.0) / np.sum((actual - expected) ** 2.0))

    net, x = model(lambda self, x: (self.joined(x), x * 1e6), joined=detector()), span(-3, 3, 3)
    q = quietly(calibrated, net, x)
    report, (joined, large) = mq.compare(net, q, x), mq.predict(q, x)
    scores = next(name for name in report.outputs if "sigmoid" in name)
    assert report.outputs[scores] == report.sqnr_db == pytest.approx(sqnr(sigmoid(x[:, 1:]), joined[:, 1:]), abs=0.01)
    assert report.outputs["output_1"] == pytest.approx(sqnr(x * 1e6, large), abs=0.01)
    assert "collapses" in str(report) and scores in str(report)


@host
def test_compare_finds_the_worst_of_many_nodes_in_a_bounded_number_of_runs(monkeypatch):
    from multiquant.simulate import runner

    steps, start, x = [], runner.start, random(16, 16, seed=99)
    monkeypatch.setattr(runner, "start", lambda *arguments: steps.append(1) or start(*arguments))
    counts = {}
    for depth in (40, 160):
        config = mq.Config("int16/channel", "uint16", overrides={"23": {"weights": "int5/channel"}})
        net = deep(depth)
        q = calibrated(net, x, config)
        steps.clear()
        report = mq.compare(net, q, x)
        counts[depth] = len(steps)
        assert (report.rows[0]["name"], report.rows[0]["measured_among"]) == ("23", 1)
        assert report.rows[0]["own_sqnr_db"] == pytest.approx(report.sqnr_db, abs=0.1)
    assert counts[160] < 6 * counts[40]  # it would be 16 times if each node had a run of its own


@host
def test_compare_warns_of_an_unrelated_reference():
    x = random(64, 8)
    assert "reference is not" in warning_of(mq.compare, nn.Linear(8, 4), calibrated(nn.Linear(8, 4), x), x)


@host
@pytest.mark.parametrize("suffix", FORMATS)
def test_export_tells_the_distance_from_the_float_model(suffix):
    x = span(-3, 3, 3)
    q = quietly(calibrated, detector(), x)
    assert "'sigmoid'" in warning_of(mq.export, q, f"net.{suffix}", check=x)
    report = mq.export(q, f"net.{suffix}")
    assert report.agrees and report.float_sqnr_db == 0  # every score is 0, so the error is the signal
    assert "0.0 dB" in str(report) and "prediction" not in str(report)

    net = nn.Linear(3, 4)
    q, expected = calibrated(net, x), mq.predict(net, x)
    sqnr = 10 * np.log10(np.sum(expected**2.0) / np.sum((mq.predict(q, x) - expected) ** 2.0))
    assert mq.export(q, f"net.{suffix}", check=x).float_sqnr_db == pytest.approx(sqnr, abs=0.3)


@host
@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (lambda self, x: ops.softmax(self.head(x)), ", and 0 prediction(s) changed"),
        (lambda self, x: {"logits": self.head(x)}, ", and 0 prediction(s) changed"),
        (lambda self, x: self.head(x), "If they are class scores"),
        (lambda self, x: self.back(self.head(x)), None),
        (lambda self, x: ops.sigmoid(self.head(x)), None),
        (lambda self, x: ops.relu(self.head(x)), None),
    ],
)
def test_export_speaks_of_predictions_only_for_class_scores(forward, words):
    x = random(8, 3)
    text = str(mq.export(calibrated(model(forward, head=nn.Linear(3, 4), back=nn.Linear(4, 3)), x), "a.onnx", check=x))
    assert words in text if words else "prediction" not in text


@host
@pytest.mark.parametrize("prepare", [mq.quantize_layers, lambda *given: mq.quantize(*given, example=random(1, 2))])
def test_a_weights_override_that_cannot_take_effect_is_reported(prepare):
    net = nn.Sequential(nn.Linear(2, 2), nn.Flatten(), nn.Linear(2, 2))
    with pytest.warns(UserWarning, match="'1' sets 'weights'"):
        prepare(net, mq.Config(overrides={"1": {"weights": "int4"}}))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        prepare(net, mq.Config(overrides={"*": {"weights": "int4"}, "1": "float"}))


@host
def test_suggested_overrides_work_for_a_name_with_a_slash():
    net, x = model(lambda self, x: getattr(self, "a/b")(x), **{"a/b": nn.Linear(8, 8)}), random(64, 8)
    overrides = mq.compare(net, quietly(calibrated, net, x, mq.Config("int2/channel")), x).overrides
    mended = mq.quantize(net, mq.Config("int2/channel", overrides=overrides), example=x)
    assert mq.summary(mended).rows[1]["weights"] == "int8/channel"


def deciding(decide):
    """Labels or a mask from two scores, one of which rounding erases."""
    net = with_state(nn.Sequential(nn.Linear(2, 2)), {"0.weight": [[1e-4, 0], [0, 1]], "0.bias": 0})
    return model(lambda self, x: decide(self.net(x)), net=net), random(64, 2) * array([1000, 1])


DECISIONS = [lambda scores: ops.argmax(scores, 1), lambda scores: scores[:, 1:] > 0]


@pytest.mark.parametrize("decide", DECISIONS)
def test_labels_and_masks_are_judged_by_the_scores_that_decide_them(decide):
    net, x = deciding(decide)
    q = mq.quantize(net, example=x)
    message = warning_of(mq.calibrate, q, x)
    assert "'input' adds much of it" in message
    report = mq.compare(net, q, x)
    assert report.rows[0]["name"] == "input" and report.sqnr_db < 3
    mended = calibrated(net, x, advised(message))
    assert np.mean(mq.predict(mended, x) == mq.predict(net, x)) > 0.95


@host
def test_export_counts_the_labels_that_differ_from_the_float_models():
    net, x = deciding(DECISIONS[0])
    q = mq.quantize(net, example=x)
    warning_of(mq.calibrate, q, x)
    wanted, found = mq.predict(net, x), mq.predict(q, x)
    note = f"In 'output', {np.sum(wanted != found)} of {np.sum(wanted | found)} nonzero values differ"
    assert note in str(mq.export(q, "net.onnx", check=x))


@pytest.mark.parametrize("decide", DECISIONS)
def test_labels_and_masks_are_compared_without_a_graph(decide):
    net, x = deciding(decide)
    assert "nonzero values differ" in warning_of(mq.calibrate, mq.quantize_layers(net, mq.Config()), x)
    mq.calibrate(mq.quantize_layers(net, mq.Config("int16/channel", "uint16")), x)


@host
def test_an_output_channel_that_becomes_constant_is_noticed_beside_a_larger_one():
    net = with_state(nn.Sequential(nn.Linear(2, 2)), {"0.weight": [[1e-3, 0], [0, 0.25]], "0.bias": 0})
    x = random(64, 2) * array([1000, 1])
    message = warning_of(mq.calibrate, mq.quantize(net, example=x), x)
    assert "the error in some channels of 'output' is" in message
    np.testing.assert_allclose(mq.predict(calibrated(net, x, advised(message)), x)[:, 1], x[:, 1] / 4, atol=0.04)


@pytest.mark.parametrize("overrides", [{}, {"sum": {"activations": "float"}}])
def test_a_softmax_that_is_too_flat_at_a_greater_length_is_noticed(overrides):
    net = model(lambda self, x: ops.sum(ops.softmax(x, 1) * x, 1))
    short, long = random(16, 40) / 4 + 1, random(4, 2000) / 4 + 1
    q = calibrated(net, short, mq.Config(overrides=overrides))
    mq.predict(q, short)
    for _ in range(2):
        assert "probabilities at 'softmax' collapse" in warning_of(mq.predict, q, long)
    if mq.backend() == "numpy":
        message = warning_of(mq.export, q, "net.onnx", check=long, shapes={"input": (None, None)})
        assert "probabilities of 'softmax' collapse" in message
    mended = calibrated(net, long, mq.Config(overrides={"softmax": {"activations": "uint16/minmax"}}))
    np.testing.assert_allclose(mq.predict(mended, long), mq.predict(net, long), rtol=0.02)


@host
@pytest.mark.parametrize("how", ["bias", "rescaled", "layers"])
def test_the_offsets_of_several_targets_do_not_hide_their_loss(how):
    means = array([10, 20, 30, 40])
    weights = {"0.weight": [[0] * 4, [1, -1, 1, -1]], "0.bias": 0 if how == "rescaled" else means}
    net, x = with_state(nn.Sequential(nn.Linear(2, 4)), weights), random(64, 2) * array([1000, 1])
    if how == "rescaled":
        net = model(lambda self, x: self.net(x) + means, net=net)
    quantize = mq.quantize_layers if how == "layers" else lambda *given: mq.quantize(*given, example=x)
    message = warning_of(mq.calibrate, quantize(net, mq.Config()), x)
    assert "the error in some channels of 'output' is" in message
    if how != "layers":
        q = quantize(net, mq.Config())
        warning_of(mq.calibrate, q, x)
        assert mq.compare(net, q, x).sqnr_db < 3 and mq.export(q, "net.onnx", check=x).float_sqnr_db < 3
    mended = mq.calibrate(quantize(net, advised(message)), x)
    np.testing.assert_allclose(mq.predict(mended, x), mq.predict(net, x), atol=0.2)


@host
@pytest.mark.parametrize("squash", [ops.sigmoid, ops.tanh, ops.softmax])
def test_saturated_channels_are_not_lost_in_any_order_of_the_samples(squash):
    layer = with_state(nn.Linear(1, 4), {"weight": [[4, -4, 0.3, 0.3]], "bias": [0, 0, 5, 5]})
    net, x = model(lambda self, x: squash(self.layer(x)), layer=layer), np.sort(random(512, 1), 0)
    x = x + np.sign(x)
    q = calibrated(net, x)
    assert mq.compare(net, q, x).sqnr_db > 30 and mq.export(q, "net.onnx", check=x).float_sqnr_db > 30


@host
def test_a_flat_softmax_in_a_minor_branch_and_masked_scores_give_no_warning():
    pooled = model(lambda self, x: x[:, 0] + 1e-3 * ops.sum(ops.softmax(x, 1) * x, 1))
    masked = model(lambda self, x: ops.argmax(ops.where(x > 0, x, -np.inf), 1))
    x = random(32, 2000) / 4
    q = calibrated(pooled, x)
    np.testing.assert_allclose(mq.predict(q, x), x[:, 0], atol=0.02)
    mq.export(q, "net.onnx", check=x)
    with warnings.catch_warnings(action="ignore"):
        q = calibrated(masked, x[:, :8])
    mq.predict(q, x[:, :8])


@host
def test_a_mask_that_two_tensors_decide_is_compared_by_its_values():
    net, x = model(lambda self, x: x[:, :1] * 1e-4 < x[:, 1:]), random(64, 2) * array([1000, 1])
    assert "nonzero values differ" in warning_of(calibrated, net, x)


@host
@pytest.mark.parametrize("every", [3, 10, 50])
@pytest.mark.parametrize("how", ["graph", "layers"])
def test_markers_for_missing_values_do_not_hide_the_loss_of_the_other_samples(how, every):
    net, x = with_state(nn.Linear(8, 4), {"weight": random(8, 4, seed=1), "bias": 0}), random(200, 8)
    x[::every, 2] = -999
    q = mq.quantize(net, example=x) if how == "graph" else mq.quantize_layers(net, mq.Config())
    assert f"{len(x[::every])} of the samples stretch the ranges" in warning_of(mq.calibrate, q, x)


def test_a_state_that_outgrows_its_range_on_longer_sequences_is_noticed():
    lstm = nn.LSTM(1, 1)
    state = {name: np.zeros_like(value) for name, value in mq.state_dict(lstm).items()}
    weight, bias = (next(x for name, x in state.items() if kind in name) for kind in ("weight", "bias"))
    weight[0, 2], bias[[0, 1, 3]] = 0.1, 5  # the cell adds up its inputs
    net = model(lambda self, x: self.lstm(x)[0][:, -1], lstm=with_state(lstm, state))
    short, long = np.sign(random(32, 4, 1)), np.sign(random(32, 48, 1, seed=1))
    q = calibrated(net, short)
    assert "On inputs of shape (48, 1), the quantized model is far" in warning_of(mq.predict, q, long)
    np.testing.assert_allclose(mq.predict(mq.calibrate(q, long), long), mq.predict(net, long), atol=0.15)


@pytest.mark.parametrize(
    "head",
    [
        lambda y: (ops.softmax(y) + ops.softmax(2 * y)) / 2,
        lambda y: ops.softmax(ops.reshape(y, (-1, 2, 2)))[:, -1],
        lambda y: ops.clip(ops.softmax(y), 1e-7, 1.0),
    ],
)
def test_the_default_loss_takes_what_follows_a_softmax_for_probabilities(head):
    net, x, labels = model(lambda self, x: head(x)), random(32, 4), np.arange(32) % 2
    expected = -np.log(mq.predict(net, x)[np.arange(32), labels]).mean()
    assert mq.evaluate(calibrated(net, x), (x, labels))["loss"] == pytest.approx(expected, rel=0.03)


@host
def test_nearly_equal_probabilities_of_many_classes_are_noticed_and_mended():
    net, x = model(lambda self, x: ops.softmax(x)), random(64, 150) / 4
    message = warning_of(calibrated, net, x)
    assert "probabilities of 'softmax' collapse" in message
    np.testing.assert_allclose(mq.predict(calibrated(net, x, advised(message)), x), mq.predict(net, x), rtol=0.02)


@pytest.mark.parametrize("coordinates", [8, pytest.param(136, marks=host)])
def test_one_score_beside_many_coordinates_is_noticed(coordinates):
    weight = np.concatenate([200 * np.sign(random(2, coordinates)), [[0.5], [0]]], 1)
    net, x = with_state(nn.Linear(2, coordinates + 1), {"weight": weight, "bias": 0}), random(256, 2)
    message = warning_of(calibrated, net, x)
    assert f"1 of the {coordinates + 1} channels of an output collapse" in message
    np.testing.assert_allclose(mq.predict(calibrated(net, x, advised(message)), x)[:, -1], x[:, 0] / 2, atol=0.05)


@host
@pytest.mark.parametrize("sizes", [[1] * 31 + [1e-7], [1] * 24 + list(0.55 ** np.arange(1, 9))], ids=["dead", "fading"])
def test_a_few_channels_that_are_dead_or_small_by_degrees_give_no_warning(sizes):
    net, x = with_state(nn.Linear(2, 32), {"weight": np.sign(random(2, 32)) * sizes, "bias": 0}), random(256, 2)
    q = calibrated(net, x)
    assert np.abs(mq.predict(q, x)[:, -1]).max() < 0.1


@host
def test_a_model_without_a_graph_is_judged_on_all_its_batches():
    x = random(256, 16, seed=99)
    mq.calibrate(mq.quantize_layers(deep(1), mq.Config()), [x[:1] / 100, x[1:]])
    # Only the later samples need the small channel, which the large one's range wipes out.
    net = nn.Sequential(with_state(nn.Linear(2, 1), {"weight": [[0], [1]], "bias": 0}))
    batches = [np.zeros((4, 2), np.float32), random(128, 2) * array([1000, 1])]
    assert "the input of '0'" in warning_of(mq.calibrate, mq.quantize_layers(net, mq.Config()), batches)


@pytest.mark.parametrize("how", ["graph", "layers"])
@pytest.mark.parametrize("large", [slice(0, None, 2), slice(1, None, 2), slice(60, None)], ids=["even", "odd", "most"])
def test_samples_on_two_scales_are_noticed(how, large):
    net, x = deep(1), random(256, 16, seed=99)
    x[large] *= 255

    def quantized(config):
        return mq.quantize(net, config, example=x) if how == "graph" else mq.quantize_layers(net, config)

    message = warning_of(mq.calibrate, quantized(mq.Config()), x)
    assert f"{256 - len(x[large])} of the samples stay within" in message and "one scale" in message
    mq.calibrate(quantized(mq.Config(activations="uint16/minmax")), x)


@host
def test_the_check_says_the_same_in_any_order_of_the_samples():
    x, config = random(600, 16, seed=99), mq.Config("int2/channel")
    q, orders = mq.quantize(deep(2), config, example=x), [x, x[::-1], np.array_split(np.roll(x, 7, 0), 11)]
    assert len({warning_of(mq.calibrate, q, samples) for samples in orders}) == 1


@host
def test_silent_samples_give_no_warning():
    net, x = with_state(nn.Linear(16, 4), {"bias": [3, -1, -1, -1]}), random(256, 16)
    x[::3] *= 1e-3
    x[1::3] = 0
    assert (mq.predict(calibrated(net, x), x)[::3].argmax(1) == 0).all()


@host
@pytest.mark.parametrize("squash", [ops.sigmoid, lambda y: y])
def test_one_score_that_is_alike_for_all_silent_samples_gives_no_warning(squash):
    layer = with_state(nn.Linear(16, 1), {"weight": 1, "bias": -6})
    net, x = model(lambda self, x: squash(self.layer(ops.abs(x))), layer=layer), random(256, 16)
    x[::3] *= 1e-3
    np.testing.assert_allclose(mq.predict(calibrated(net, x), x)[::3], squash(np.float32(-6)), atol=0.1)


@host
@pytest.mark.parametrize("how", ["graph", "layers"])
@pytest.mark.parametrize("samples", ["few distinct", "of many lengths", "one longer"])
def test_an_error_behind_an_offset_is_noticed_on_samples_that_are_hard_to_gather(how, samples):
    layer = with_state(nn.Linear(3, 1), {"weight": [[1], [0.45], [0.45]], "bias": 5})
    net, config = model(lambda self, x: ops.mean(self.layer(x), 1), layer=layer), mq.Config("int2/channel/last")
    if samples == "few distinct":
        batches = [(random(500, 1, 3) > 0).astype(np.float32)]
    elif samples == "one longer":
        batches = [random(1, length, 3, seed=seed) for seed, length in enumerate([8] * 100 + [9])]
    else:
        batches = [random(16, length, 3, seed=length) for length in range(4, 44)]
    q = mq.quantize(net, config, example=batches[0]) if how == "graph" else mq.quantize_layers(net, config)
    assert "far from the float model" in warning_of(mq.calibrate, q, batches)


@host
def test_the_check_says_the_same_in_any_order_of_batches_of_several_sizes():
    batches = [random(size, length, 16, seed=size) for size, length in ((16, 5), (20, 6), (32, 5))]
    q = mq.quantize(deep(2), mq.Config("int2/channel"), example=batches[0])
    assert warning_of(mq.calibrate, q, batches) == warning_of(mq.calibrate, q, batches[::-1])


@host
def test_a_size_that_returns_after_others_is_not_judged_on_one_sample():
    samples = Samples()
    for size, length in ((8, 2), (8, 3), (8, 4), (8, 5), (1, 2)):
        x = random(size, length, 4, seed=length)
        samples.add(((x,), None), x)
    assert len(samples.inputs()[0]) >= 4


@host
def test_rounding_noise_in_place_of_silence_gives_no_warning_but_sound_on_another_scale_does():
    net, x, scales = nn.Linear(16, 16, bias=False), random(256, 16), np.ones((256, 1), np.float32)
    scales[::4] = 1e-6
    calibrated(net, x * scales)
    scales[::4] = 2**-15
    assert "one scale" in warning_of(calibrated, net, x * scales)
