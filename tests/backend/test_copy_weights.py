"""`mq.copy_weights`, held to the outputs of the framework's own model."""

import json
import runpy
import zipfile

import frozen_runs
import numpy as np
import pytest
import safetensors.numpy
from helpers import ROOT, assert_same_state, calibrated, random, refused, small_net, with_state
from hypothesis import given
from hypothesis import strategies as st
from native_layers import dense, framework, sequential, subclassed, tie

import multiquant as mq
from multiquant import nn
from multiquant._base import trees
from multiquant.ir.layout import NativeLayout

native = pytest.mark.only("torch", "tensorflow", "mindspore")
X = random(8, 3)


def retrained(model, seed=1):
    """The model with other weights and statistics. Variances stay positive."""
    state = mq.state_dict(model)
    floats = {name: x for name, x in state.items() if x.dtype.kind == "f"}
    noise = {name: np.abs(random(x.size, seed=seed + i)).reshape(x.shape) for i, (name, x) in enumerate(floats.items())}
    mq.load_state_dict(model, state | {name: x + 0.2 * noise[name] for name, x in floats.items()})
    return model


def dense_pair(hidden=3):
    return sequential(dense(3, hidden), dense(hidden, 3))


def two_layers(hidden=3):
    model = dense_pair(hidden)
    mq.predict(model, X)
    return retrained(model)


def assert_same_outputs(graph, model, x):
    for ours, theirs in zip(*(trees.leaves(mq.predict(item, x)) for item in (graph, model)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5 * np.abs(theirs).max(), strict=True)


def assert_round_trip(build, x):
    """Into the graph from a model that was never traced, and back into the one that was."""
    first, second = build(), build()
    graph = mq.trace(first, x)
    mq.predict(second, x)
    assert mq.copy_weights(retrained(second), graph) is graph
    assert_same_outputs(graph, second, x)
    assert mq.copy_weights(graph, first) is first
    for actual, expected in zip(mq.state_dict(first).values(), mq.state_dict(second).values(), strict=True):
        if expected.dtype.kind == "f":
            np.testing.assert_array_equal(actual, expected, strict=True)


def without_record(graph):
    """The graph as version 0.1.0 saved it."""
    mq.save(graph, "old")
    with safetensors.safe_open("old", "numpy") as file:
        metadata = {key: text for key, text in file.metadata().items() if key != "multiquant.checksum"}
    data = json.loads(metadata["multiquant.graph"])
    for info in data["state"].values():
        del info["native"]
    safetensors.numpy.save_file(
        safetensors.numpy.load_file("old"), "old", metadata | {"multiquant.graph": json.dumps(data)}
    )
    return mq.load("old")


@native
@pytest.mark.parametrize("name", ["image layers", "sequence layers", "gate", "attention", "recurrent", "tokens"])
def test_every_kind_of_layer_goes_there_and_back(name):
    framework()
    zoo = runpy.run_path(str(ROOT / "tests/backend/test_native_models_layers.py"))
    assert_round_trip(zoo[f"{mq.backend()}_models"]()[name], random(2, *zoo["SHAPES"].get(name, zoo["SEQUENCE"])))


@native
def test_kernels_whose_axes_are_all_equal_go_there_and_back():
    f = framework()

    def build():
        if mq.backend() == "tensorflow":
            return sequential(f.layers.Conv2D(2, 2), f.layers.Conv2DTranspose(2, 2), f.layers.DepthwiseConv2D(2))
        if mq.backend() == "torch":
            return sequential(f.nn.Conv2d(2, 2, 2), f.nn.ConvTranspose2d(2, 2, 2), f.nn.BatchNorm2d(2))
        return sequential(f.nn.Conv2d(2, 2, 2), f.nn.Conv2dTranspose(2, 2, 2), f.nn.BatchNorm2d(2))

    assert_round_trip(build, random(2, 2, 2, 2))


@pytest.mark.only("torch")
def test_an_embedding_that_is_tied_to_the_output_layer_keeps_its_layout():
    def build():
        model = sequential(framework().nn.Embedding(3, 3), dense(3, 3), dense(3, 3))
        tie(model[2], model[0])
        return model

    assert_round_trip(build, np.array([[0, 1], [2, 0]]))


@native
def test_trained_weights_go_back_into_the_native_model():
    model = two_layers()
    q = calibrated(model, X)
    before = mq.predict(model, X)
    mq.fit(q, (X, -X), loss=mq.ops.mse, epochs=2, progress=False)
    mq.save(q, "q")
    trained = mq.state_dict(q)
    mq.copy_weights(mq.load("q"), model)
    expected = X
    for layer in dict.fromkeys(name.split(".")[0] for name in mq.state_dict(model)):
        expected = expected @ trained.get(f"{layer}.weight", trained.get(f"{layer}.kernel")) + trained[f"{layer}.bias"]
    np.testing.assert_allclose(mq.predict(model, X), expected, atol=1e-5)
    assert np.abs(expected - before).max() > 1e-4


@native
def test_a_quantized_model_takes_new_weights_and_keeps_its_ranges():
    q, other = calibrated(two_layers(), X), retrained(two_layers(), 7)
    before = mq.state_dict(q)
    mq.predict(q, X)
    after = mq.state_dict(mq.copy_weights(other, q))
    assert all(np.array_equal(after[name], x) for name, x in before.items() if "output_quant" in name)
    np.testing.assert_array_equal(mq.predict(mq.calibrate(q, X), X), mq.predict(calibrated(other, X), X))


@native
def test_a_graph_without_a_record_of_layouts_is_matched_by_tracing():
    first, second = two_layers(), retrained(two_layers(), 7)
    graph = mq.copy_weights(second, without_record(mq.trace(first, X)))
    assert_same_outputs(graph, second, X)
    np.testing.assert_array_equal(mq.predict(mq.copy_weights(graph, first), X), mq.predict(second, X))


@native
def test_a_released_checkpoint_gives_its_weights_to_the_native_model():
    with zipfile.ZipFile(ROOT / f"tests/frozen/0.1.0/{mq.backend()}.zip") as archive:
        q = mq.load(archive.extract(f"{mq.backend()} leaky.safetensors"))
    x, model = frozen_runs.data()[0], frozen_runs.native("leaky")
    mq.predict(model, x)
    assert_same_outputs(mq.quantize(q, mq.Config("float", "float"), example=x), mq.copy_weights(q, model), x)


@pytest.mark.only("torch", "mindspore")
def test_a_model_that_has_never_run_takes_and_gives_weights():
    source = two_layers()
    assert_same_outputs(mq.trace(source, X), mq.copy_weights(mq.trace(source, X), dense_pair()), X)
    assert_same_outputs(mq.copy_weights(fresh := dense_pair(), mq.trace(source, X)), fresh, X)


def test_an_mq_model_goes_there_and_back():
    assert_round_trip(small_net, random(2, 8, 8, 1))


@pytest.mark.only("torch", "mindspore")
def test_a_native_model_and_an_mq_model_of_the_same_names_exchange_weights():
    model, neutral = two_layers(), nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    assert_same_outputs(mq.copy_weights(model, mq.trace(neutral, X)), model, X)
    assert_same_outputs(mq.copy_weights(mq.trace(model, X), neutral), model, X)


@native
def test_the_ranges_of_the_authors_quantizers_are_copied():
    def build():
        return sequential(dense(3, 3), nn.Quantizer("int4"))

    first, second = mq.calibrate(build(), X), mq.calibrate(build(), 9 * X)
    graph = mq.copy_weights(second, mq.trace(first, X))
    np.testing.assert_allclose(mq.predict(graph, X), mq.predict(second, X), atol=1e-5)
    np.testing.assert_array_equal(mq.predict(mq.copy_weights(graph, first), X), mq.predict(second, X))


@native
def test_an_unrelated_model_is_refused_and_nothing_changes():
    graph = mq.trace(two_layers(), X)
    longer = sequential(dense(3, 3), dense(3, 3), dense(3, 3))
    for other, phrase in ((two_layers(4), "of shape"), (longer, "the graph model has no"), (dense(3, 3), "has no")):
        before = mq.state_dict(graph), mq.state_dict(other)
        for pair in ((graph, other), (other, graph)):
            with refused(ValueError, "Cannot copy the weights", phrase, "built as the traced one"):
                mq.copy_weights(*pair)
        assert_same_state(mq.state_dict(graph), before[0])
        assert_same_state(mq.state_dict(other), before[1])


def test_one_argument_has_to_be_a_graph_model():
    layer = nn.Linear(3, 3)
    graph = mq.trace(layer, X)
    for pair, phrase in (((graph, graph), "two graph models"), ((layer, layer), "a Linear and"), (({}, graph), "{}")):
        with refused(TypeError, phrase):
            mq.copy_weights(*pair)


@pytest.mark.only("torch")
def test_weights_that_are_tied_on_one_side_only_are_refused():
    tied = two_layers()
    tie(tied[1], tied[0])
    for graph, model in ((mq.trace(tied, X), two_layers()), (mq.trace(two_layers(), X), tied)):
        with refused(ValueError, "tied", "'0.weight'", "'1.weight'"):
            mq.copy_weights(graph, model)


@native
def test_a_buffer_that_tracing_made_a_constant_of_has_to_be_the_same():
    def build(variance):
        model = subclassed(lambda self, x: self.fc(x) * self.variance**0.5, fc=dense(3, 3))
        if mq.backend() == "torch":
            model.register_buffer("variance", mq.tensor(np.ones(3, np.float32)))
        else:
            model.variance = nn.Buffer(np.ones(3, np.float32))
        mq.predict(model, X)
        return with_state(retrained(model, variance), {"variance": variance})

    graph, same, other = mq.trace(build(4), X), with_state(build(5), {"variance": 4}), build(9)
    assert_same_outputs(mq.copy_weights(same, graph), same, X)
    before = mq.state_dict(graph), mq.state_dict(other)
    for pair in ((graph, other), (other, graph)):
        with refused(ValueError, "'variance'", "constants"):
            mq.copy_weights(*pair)
    assert_same_state(mq.state_dict(graph), before[0])
    assert_same_state(mq.state_dict(other), before[1])


@pytest.mark.only("torch")
def test_a_native_model_keeps_its_precision_and_its_parameter_objects():
    source, half = two_layers(), two_layers().bfloat16()
    before = list(half.parameters())
    mq.copy_weights(mq.trace(retrained(source, 7), X), half)
    for now, earlier, expected in zip(half.parameters(), before, source.parameters(), strict=True):
        assert now is earlier
        assert now.equal(expected.bfloat16())


@pytest.mark.only("torch")
def test_a_file_with_an_impossible_layout_is_refused():
    mq.save(mq.trace(dense(3, 3), X), "q")
    with safetensors.safe_open("q", "numpy") as file:
        metadata = {key: text.replace('"axes":[1,0]', '"axes":[1,1]') for key, text in file.metadata().items()}
    safetensors.numpy.save_file(safetensors.numpy.load_file("q"), "q", metadata)
    with refused(ValueError, "native layout of 'weight'"):
        mq.load("q")


@pytest.mark.only("numpy")
@given(st.lists(st.tuples(st.permutations([1, 2, 2, 3]), st.permutations(range(4))), max_size=3))
def test_a_layout_repeats_and_undoes_any_reshapes_and_transposes(steps):
    start = expected = np.arange(12).reshape(3, 4)
    layout = NativeLayout(start.shape)
    for shape, axes in steps:
        expected, layout = expected.reshape(shape).transpose(axes), layout.transposed(shape, axes)
    np.testing.assert_array_equal(layout.to_graph(start, expected.shape), expected, strict=True)
    np.testing.assert_array_equal(layout.to_native(expected), start, strict=True)
