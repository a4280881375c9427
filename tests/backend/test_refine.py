"""`mq.refine`, on graph models and on models from `quantize_layers`."""

import copy
import dataclasses
import itertools
import pickle
import threading

import native_layers as native
import numpy as np
import odd_graphs
import pytest
from helpers import FRAMEWORKS, assert_same_state, everywhere, model, random, refused, rows, simulated, with_state
from refining import conv_net, correlated, decibels, gain, quietly

import multiquant as mq
from multiquant import nn, ops
from multiquant.refining import gathering, layer_problem, lockstep, samples
from multiquant.refining.samples import one_in
from multiquant.simulate import runner

X, TEST = correlated(64, 6, 6, 3), correlated(32, 6, 6, 3, seed=5)
LOW = mq.Config("int3/channel/full")
SPECS = """int4 uint3/channel uint4/narrow int3/group5 uint3/group4/last int4/channel/pow2 int4/pow2 int3/channel/mse
int4/channel/percentile int4/stochastic int4/fixed(-0.5,0.5) binary binary/channel ternary ternary/group8 dorefa4"""
on_numpy, in_both = pytest.mark.only("numpy"), pytest.mark.parametrize("kind", ["graph", "layers"])


def made(kind, net, config=LOW, x=X):
    return mq.quantize(net, config, example=x[:1]) if kind == "graph" else mq.quantize_layers(net, config)


def refined(kind="graph", config=LOW):
    net = conv_net()
    return net, quietly(mq.refine, made(kind, net, config), X)


def of_weights(state):
    return {name: value for name, value in state.items() if "weight_quant" in name}


@in_both
def test_it_beats_calibration_and_keeps_the_float_model(kind):
    net = conv_net()
    q, more = gain(net, lambda: made(kind, net), X, TEST)
    assert more > 6
    assert rows(q)["0"]["note"] == "weights refined"
    plain = made(kind, q, mq.Config("float", "float"))
    np.testing.assert_allclose(mq.predict(plain, TEST), mq.predict(net, TEST), atol=1e-5)


@on_numpy
@in_both
@pytest.mark.parametrize("spec", SPECS.split())
def test_every_format_gains_and_survives_packing(kind, spec):
    net = conv_net()
    q, more = gain(net, lambda: made(kind, net, mq.Config(spec)), X, TEST)
    assert more > 3
    mq.save(q, "packed", packed=True)
    loaded = mq.load("packed", into=made(kind, conv_net(), mq.Config(spec)))
    np.testing.assert_array_equal(quietly(mq.predict, loaded, TEST), quietly(mq.predict, q, TEST))


@on_numpy
def test_the_chosen_codes_are_those_of_the_program_and_the_files(monkeypatch):
    chosen, best = [], layer_problem._best
    monkeypatch.setattr(layer_problem, "_best", lambda *args: chosen.append(best(*args)) or chosen[-1])
    _, q = refined(config=mq.Config("int4/channel/full"))
    stored = [step.arrays["weight"] for step in mq.convert(q).steps if "weight" in step.arrays]
    assert len(stored) == len(chosen) == 3
    live = [0, 1, 3, 4, 5]  # BatchNorm switches the other channel off
    np.testing.assert_array_equal(stored[0].reshape(27, 6)[:, live], chosen[0].codes[0][:, live])
    np.testing.assert_array_equal(stored[2], chosen[2].codes[0])
    by_predict, *others = everywhere(q, TEST)
    np.testing.assert_array_equal(others[0], by_predict)
    for found in (*others[1:], simulated(q, TEST)):
        assert decibels(by_predict, found) > 45


@in_both
def test_later_calibration_and_refinement_keep_what_was_gained(kind):
    net, q = refined(kind)
    held_out = X[one_in(8, len(X))]
    state, expected = mq.state_dict(q), mq.predict(net, held_out)
    before = decibels(expected, mq.predict(q, held_out))
    assert decibels(expected, mq.predict(mq.refine(q, X), held_out)) >= before - 1e-3
    mq.load_state_dict(q, state)
    assert_same_state(of_weights(mq.state_dict(mq.calibrate(q, X))), of_weights(state))


@in_both
def test_state_moves_to_and_from_a_fresh_model(kind):
    net, q = refined(kind)
    expected, calibrated = mq.predict(q, TEST), quietly(mq.calibrate, made(kind, net), X)
    nearest, state = mq.predict(calibrated, TEST), mq.state_dict(calibrated)
    mq.save(q, "file")
    for twin in (mq.load("file", into=calibrated), copy.deepcopy(q), pickle.loads(pickle.dumps(q))):
        np.testing.assert_array_equal(mq.predict(twin, TEST), expected)
    with refused(ValueError, "6.bias"):
        mq.load_state_dict(q, state | {"6.bias": np.zeros(9)})
    np.testing.assert_array_equal(mq.predict(q, TEST), expected)
    mq.load_state_dict(q, state)
    np.testing.assert_array_equal(mq.predict(q, TEST), nearest)


@pytest.mark.only(*FRAMEWORKS)
def test_a_native_model_works_with_its_framework_s_own_files():
    net, x = native.sequential(native.dense(12, 8), native.dense(8, 4)), correlated(64, 12)
    net(mq.tensor(x))
    with_state(net, {name: random(*value.shape) for name, value in mq.state_dict(net).items()})
    config = mq.Config("int3/full", "uint8/fixed(-30,30)")  # so that unseen samples are not clipped
    fresh = quietly(mq.calibrate, mq.quantize_layers(net, config), x)
    q, more = gain(net, lambda: mq.quantize_layers(net, config), x, correlated(32, 12, seed=3))
    assert more > 6
    framework, expected = native.framework(), mq.predict(q, x)
    weights_only = mq.refine(mq.quantize_layers(net, mq.Config("int3", "float")), x)
    np.testing.assert_allclose(mq.predict(mq.trace(weights_only, x), x), mq.predict(weights_only, x), atol=1e-4)
    if mq.backend() == "tensorflow":
        fresh.predict(x, verbose=0)  # Keras keeps the graph that it traces here
        np.testing.assert_allclose(mq.refine(fresh, x).predict(x, verbose=0), expected, atol=1e-5)
        q.save("model.keras")
        fresh = framework.saving.load_model("model.keras")
    elif mq.backend() == "torch":
        fresh.load_state_dict(q.state_dict())
    else:
        framework.save_checkpoint(q, "model.ckpt")
        assert framework.load_param_into_net(fresh, framework.load_checkpoint("model.ckpt")) == ([], [])
    np.testing.assert_array_equal(mq.predict(fresh, x), expected)


@pytest.mark.only("tensorflow")
def test_a_graph_model_keeps_its_codes_in_a_keras_file():
    keras, (_, q) = native.framework(), refined()
    keras.Sequential([keras.Input(X.shape[1:]), q]).save("model.keras")
    np.testing.assert_array_equal(
        mq.predict(keras.saving.load_model("model.keras").layers[0], TEST), mq.predict(q, TEST)
    )


@pytest.mark.trains
def test_training_goes_on_from_the_chosen_codes():
    net, q = refined(config=mq.Config("int6/channel"))
    mq.freeze(q, "1")

    def codes():
        return np.concatenate(
            [step.arrays["weight"].ravel() for step in mq.convert(q).steps if "weight" in step.arrays]
        )

    before, state, data = codes(), mq.state_dict(q), (X, mq.predict(net, X) / 2)
    mq.fit(q, data, loss=ops.mse, lr=1e-5, batch_size=32)
    assert (mq.state_dict(q)["6.weight"] != state["6.weight"]).any()
    np.testing.assert_array_equal(codes(), before)
    losses = mq.fit(q, data, loss=ops.mse, epochs=3, lr=3e-3, batch_size=32)["loss"]
    assert (codes() != before).any() and losses[-1] < 0.7 * losses[0]


@on_numpy
def test_reports_measure_against_the_original_weights():
    net, q = refined()
    expected = decibels(mq.predict(net, TEST), mq.predict(q, TEST))
    reports = [mq.compare(reference, q, TEST) for reference in (net, None)]
    for found in (*(report.sqnr_db for report in reports), mq.export(q, "q.onnx", check=TEST).float_sqnr_db):
        assert found == pytest.approx(expected, abs=0.3)
    assert "mq.search" in str(reports[0])
    assert "mq.refine" in str(mq.compare(net, quietly(mq.calibrate, made("graph", net), X), X))


@on_numpy
@in_both
def test_the_warning_points_to_refine_and_refine_mends_it(kind, recwarn):
    net, config = nn.Sequential(nn.Flatten(), nn.Linear(108, 5)), mq.Config("int2/last")
    with pytest.warns(mq.AccuracyWarning, match="mq.refine"):
        mq.calibrate(made(kind, net, config), X)
    mq.refine(made(kind, net, config), X)
    assert not recwarn


@on_numpy
def test_copying_other_weights_in_drops_the_codes():
    _, q = refined()
    other = conv_net()
    expected = quietly(mq.predict, quietly(mq.calibrate, made("graph", other), X), TEST)
    np.testing.assert_array_equal(
        quietly(mq.predict, quietly(mq.calibrate, mq.copy_weights(other, q), X), TEST), expected
    )


def uneven_net():
    sizes = np.float32(2.0 ** np.arange(-4, 4))
    values = {"0.weight": random(12, 8) * sizes, "0.bias": sizes, "2.weight": random(8, 4, seed=1) / sizes[:, None]}
    return with_state(nn.Sequential(nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 4)), values)


@on_numpy
def test_channels_of_unequal_size_are_equalized():
    net = uneven_net()
    x, test = random(128, 12), random(64, 12, seed=4)  # uncorrelated, so that other codes alone gain little
    q, more = gain(net, lambda: made("graph", net, mq.Config("int8"), x), x, test)
    assert more > 12
    assert all(row["sqnr_db"] > 25 for row in mq.compare(net, q, x).rows)
    np.testing.assert_allclose(
        mq.predict(mq.copy_weights(q, copy.deepcopy(net)), test), mq.predict(net, test), atol=1e-4
    )


def shared(self, x):
    return self.head(ops.tanh(self.cell(ops.tanh(self.cell(x)) * 3)))


def tied(self, tokens):
    return ops.tanh(self.mix(self.table(tokens))) @ ops.transpose(self.table.weight, (1, 0))


@pytest.mark.parametrize(
    ("name", "kind"),
    [("shared", "graph"), ("shared", "layers"), ("lstm", "graph"), ("own", "graph"), ("tied", "graph")],
)
def test_shared_recurrent_and_tied_weights_are_refined(name, kind):
    x, test = (correlated(count, 3, 16, seed=count) for count in (64, 32))
    if name == "shared":
        net = model(shared, cell=nn.Linear(16, 16), head=nn.Linear(16, 4))
    elif name == "tied":
        net = model(tied, table=nn.Embedding(5, 16), mix=nn.Linear(16, 16))
        x = test = np.random.default_rng(0).integers(5, size=(64, 3))
    else:
        net = model(lambda self, x: self.lstm(x)[0], lstm=nn.LSTM(16, 6))
    source = net
    if name == "own":
        source = model(
            type(net).forward, lstm=with_state(nn.LSTM(16, 6, weight_quant=LOW.weights), mq.state_dict(net.lstm))
        )
    q, more = gain(net, lambda: made(kind, source, LOW, x), x, test)
    assert more > 3
    assert sum(key.endswith("weight_offset") for key in mq.state_dict(q)) == (3 if name == "tied" else 2)
    mq.save(q, "packed", packed=True)
    loaded = mq.load("packed", into=made(kind, source, LOW, x))
    assert sum(key.endswith("from_codes") for key in mq.state_dict(loaded)) == (3 if name == "tied" else 2)
    np.testing.assert_array_equal(mq.predict(loaded, test), mq.predict(q, test))


@on_numpy
def test_a_path_that_depends_on_the_data_and_batches_of_several_lengths():
    def forward(self, x, *, shift):
        return (self.long(x) if x.shape[1] > 2 else self.short(x)) + shift

    net = model(forward, short=nn.Linear(16, 4), long=nn.Linear(16, 4), unused=nn.Linear(2, 2))
    x = correlated(240, 16)
    batches = [{"x": x[:80].reshape(40, 2, 16), "shift": 1.0}, {"x": x[80:].reshape(40, 4, 16), "shift": 1.0}]
    config = mq.Config("int3/channel", "float")
    models = [method(mq.quantize_layers(net, config), iter(batches)) for method in (mq.calibrate, mq.refine)]
    for batch in batches:
        before, after = (decibels(mq.predict(net, batch), mq.predict(q, batch)) for q in models)
        assert after > before + 5


@on_numpy
@in_both
@pytest.mark.parametrize("count", [1, 2, 5])
def test_dead_inputs_and_fewer_samples_than_inputs(kind, count):
    net, x = nn.Sequential(nn.Linear(40, 8), nn.ReLU(), nn.Linear(8, 3)), random(count, 40) * (np.arange(40) % 2)
    q = quietly(mq.refine, made(kind, net, mq.Config("int6/channel", "float"), x), x)
    test = random(50, 40, seed=1)  # here the dead inputs are alive, so their weights must still be near
    assert decibels(mq.predict(net, test), mq.predict(q, test)) > 20


@on_numpy
@in_both
def test_samples_that_are_not_finite_are_left_out_with_a_warning(kind):
    net, x = conv_net(), X.copy()
    x[1, 0, 0], x[4], x[9, 2, 2, 1] = np.nan, np.nan, np.inf
    with pytest.warns(mq.AccuracyWarning, match="NaN or infinite"):
        q = mq.refine(made(kind, net), x)
    expected = mq.predict(net, TEST)
    clean = quietly(mq.refine, made(kind, net), X)
    assert decibels(expected, mq.predict(q, TEST)) > decibels(expected, mq.predict(clean, TEST)) - 3


@on_numpy
@pytest.mark.parametrize("seed", range(12))
def test_on_held_out_samples_it_is_never_behind_calibration(seed):
    graph = odd_graphs.odd_graph(seed)
    q, inputs = graph.model, tuple(x[:8] for x in graph.inputs)
    held_out = tuple(x[one_in(8, 8)] for x in inputs)
    expected = mq.predict(mq.quantize(q, mq.Config("float", "float"), example=inputs), held_out)

    def lowest():
        pairs = zip(expected, quietly(mq.predict, q, held_out), strict=True)
        with np.errstate(all="ignore"):
            return min(np.inf if np.array_equal(*pair) else decibels(*pair) for pair in pairs)

    quietly(mq.calibrate, q, inputs)
    before = lowest()
    quietly(mq.refine, q, inputs)
    assert lowest() >= before - 1e-3


@in_both
@pytest.mark.parametrize("was_refined", [False, pytest.param(True, marks=on_numpy)])
def test_an_interrupt_leaves_the_model_as_it_was(kind, was_refined, monkeypatch):
    q = quietly(mq.refine if was_refined else mq.calibrate, made(kind, conv_net()), X * 2)
    state, expected, threads = mq.state_dict(q), mq.predict(q, TEST), threading.active_count()
    calls, choose = itertools.count(), gathering.choose

    def interrupted(*args):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return choose(*args)

    monkeypatch.setattr(gathering, "choose", interrupted)
    with pytest.raises(KeyboardInterrupt):
        mq.refine(q, X)
    assert_same_state(mq.state_dict(q), state)
    np.testing.assert_array_equal(mq.predict(q, TEST), expected)
    assert threading.active_count() == threads


@on_numpy
@in_both
def test_each_layer_runs_as_often_in_a_deep_model_as_in_a_shallow_one(kind, monkeypatch):
    calls, x = [], correlated(16, 4)
    owner, name = (runner, "compute") if kind == "graph" else (nn.Linear, "forward")
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(1) or function(*args))

    def runs_of_each(depth):
        net = nn.Sequential(*(with_state(nn.Linear(4, 4), {"weight": np.eye(4)}) for _ in range(depth)))
        q = made(kind, net, mq.Config(), x)
        calls.clear()
        mq.refine(q, x)
        return len(calls) / depth

    assert 4 < runs_of_each(24) <= runs_of_each(6) + 1


@on_numpy
def test_progress_shows_names_as_text(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("FORCE_COLOR", "1")
    x = correlated(16, 4)
    net = model(lambda self, x: getattr(self, "[/bold]")(x), **{"[/bold]": nn.Linear(4, 2)})
    mq.refine(made("graph", net, mq.Config(), x), x)
    assert "Refined" in capsys.readouterr().err
    mq.refine(made("graph", net, mq.Config(), x), x, progress=False)
    assert not capsys.readouterr().err


@on_numpy
def test_a_model_without_quantizers_is_refused():
    with refused(ValueError, "no quantizers", "mq.quantize"):
        mq.refine(conv_net(), X)


@on_numpy
def test_interleaved_and_rare_samples_count_when_only_some_are_kept(monkeypatch):
    monkeypatch.setattr(samples, "_MOST_SAMPLES", 64)
    net, x = nn.Sequential(nn.Linear(8, 4)), random(512, 8) * np.tile([[1], [10]], (256, 1))
    x[301] *= 5
    q = mq.refine(made("graph", net, mq.Config(), x), x)
    assert decibels(mq.predict(net, x), mq.predict(q, x)) > 20
    assert decibels(mq.predict(net, x[301:302]), mq.predict(q, x[301:302])) > 25


@on_numpy
def test_a_lock_around_a_layer_gives_an_error_and_no_hang(monkeypatch):
    def forward(self, x):
        with lock:
            return self.layer(x)

    monkeypatch.setattr(lockstep, "_PATIENCE", 0.2)
    lock, x, threads = threading.Lock(), random(16, 4), threading.active_count()
    with refused(ValueError, "lock"):
        mq.refine(mq.quantize_layers(model(forward, layer=nn.Linear(4, 2))), x)
    assert threading.active_count() == threads and not lock.locked()


@in_both
def test_before_a_delay_ends_training_runs_the_float_model(kind):
    net, x = nn.Sequential(nn.Linear(12, 4)), correlated(32, 12)
    q = quietly(mq.refine, made(kind, net, mq.Config("int2", delay=5), x), x)
    np.testing.assert_allclose(mq.to_numpy(q.train()(x)), mq.predict(net, x), atol=1e-6)


@on_numpy
def test_copying_between_a_refined_model_and_its_trace_keeps_the_codes():
    _, q = refined("layers")
    graph = mq.trace(q, X)
    expected = mq.predict(graph, TEST)
    np.testing.assert_array_equal(mq.predict(mq.copy_weights(q, graph), TEST), expected)


@pytest.mark.only("torch")
def test_a_batch_norm_without_parameters_is_not_equalized_and_inference_mode_leaves_no_trace():
    torch, x = native.framework(), random(64, 12)
    layers = torch.nn.Linear(12, 8), torch.nn.BatchNorm1d(8, affine=False), torch.nn.ReLU(), torch.nn.Linear(8, 4)
    net, sizes = torch.nn.Sequential(*layers).eval(), 2.0 ** torch.arange(-4, 4)
    net[0].weight.data *= sizes[:, None]
    net[3].weight.data /= sizes
    q = mq.quantize(net, mq.Config("int8"), example=x)
    with torch.inference_mode():
        quietly(mq.refine, q, x)
    q.load_state_dict(q.state_dict())
    np.testing.assert_allclose(mq.predict(mq.copy_weights(q, copy.deepcopy(net)), x), mq.predict(net, x), atol=1e-4)


@pytest.mark.only("torch")
def test_equalized_weights_take_effect_under_autocast():
    net, x = uneven_net(), random(128, 12)
    q = made("graph", net, mq.Config("int8"), x)
    with native.framework().autocast("cpu"):
        mq.refine(q, x)
    assert decibels(mq.predict(net, x), mq.predict(q, x)) > 30


@on_numpy
def test_codes_that_do_worse_are_dropped_with_a_warning(monkeypatch):
    best = layer_problem._best
    monkeypatch.setattr(layer_problem, "_best", lambda *args: dataclasses.replace(best(*args), bias=1.0))
    net, config = conv_net(), mq.Config()
    with pytest.warns(mq.AccuracyWarning, match="only calibrated"):
        q = mq.refine(made("graph", net, config), X)
    assert_same_state(mq.state_dict(q), mq.state_dict(mq.calibrate(made("graph", net, config), X, batch_size=32)))
