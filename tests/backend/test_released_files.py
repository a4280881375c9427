"""Checkpoints that a release saved give the results that they gave then. tests/freeze.py wrote them."""

import shutil
import warnings
import zipfile

import freeze
import frozen_decoder
import frozen_encoder
import frozen_runs
import numpy as np
import pytest
import safetensors.numpy
from helpers import ROOT, assert_same_state, model, refused, rows

import multiquant as mq

FOLDER = ROOT / "tests/frozen/0.1.0"
MODELS = {
    name.removesuffix(".npz"): archive
    for archive in sorted(FOLDER.glob("*.zip"))
    for name in sorted(entry.name for entry in zipfile.Path(archive).iterdir())
    if name.endswith(".npz")
}
runs = pytest.mark.parametrize("name", frozen_runs.CONFIGS)


def unpacked(name):
    """The checkpoint's path, and what was recorded with it."""
    with zipfile.ZipFile(MODELS[name]) as archive, np.load(archive.extract(f"{name}.npz")) as recorded:
        return archive.extract(f"{name}.safetensors"), dict(recorded)


def assert_same_results(q, recorded):
    inputs, outputs = ([x for key, x in recorded.items() if key.startswith(kind)] for kind in ("input", "output"))
    for actual, expected in zip(freeze.outputs_of(q, tuple(inputs)), outputs, strict=True):
        if "program" in recorded:
            assert (actual.shape, actual.tobytes()) == (expected.shape, expected.tobytes())
        else:
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5 * np.abs(expected).max())
    if "program" in recorded:
        program = {key: x for key, x in recorded.items() if key.startswith(("step", "program"))}
        assert_same_state(freeze.program_of(q), program)


@pytest.mark.parametrize("name", MODELS)
def test_a_released_model_gives_its_recorded_outputs_and_program(name):
    path, recorded = unpacked(name)
    assert_same_results(mq.load(path), recorded)


@runs
@pytest.mark.trains
@pytest.mark.slow
def test_a_released_run_loads_into_a_model_built_as_before(name):
    path, recorded = unpacked(f"{mq.backend()} {name}")
    q = frozen_runs.quantized(name)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert mq.load(path, into=q) is q
    assert ["Make again any optimizer" in str(warning.message) for warning in caught] == [True]
    assert_same_results(q, recorded)
    assert_same_state(mq.state_dict(q), mq.state_dict(mq.load(path)))


@runs
@pytest.mark.trains
@pytest.mark.slow
def test_a_released_run_resumes(name):
    path, recorded = unpacked(f"{mq.backend()} {name}")
    q = frozen_runs.quantized(name)
    # The 4-bit run has learned steps that an optimizer made beforehand has not seen.
    optimizer = mq.optim.Adam(q, 1e-2, relative_steps=True) if name == "sequence" else "adam"
    losses = frozen_runs.fit(q, shutil.copy(path, "run"), optimizer=optimizer)["loss"]
    assert losses[0] == recorded["losses"][0]
    np.testing.assert_allclose(losses, recorded["losses"], rtol=1e-3)
    assert_same_state(mq.state_dict(mq.load("run")), mq.state_dict(q))


@runs
@pytest.mark.trains
@pytest.mark.slow
def test_released_node_names_work_in_overrides(name):
    x, spec = frozen_runs.data()[0], "int8/fixed(-3,3)"
    traced = mq.trace(frozen_runs.native(name), x)
    for node in unpacked(f"{mq.backend()} {name}")[1]["nodes"].tolist():
        found = rows(
            mq.quantize(traced, mq.Config("float", "float", overrides={node: {"activations": spec}}), example=x)
        )
        reached = [key for key, row in found.items() if row["activations"] == spec]
        assert node in reached if node in found else reached, node


@pytest.mark.trains
@pytest.mark.slow
def test_a_released_run_that_does_not_fit_is_refused_and_changes_nothing():
    path, x = unpacked(f"{mq.backend()} leaky")[0], frozen_runs.data()[0]
    steeper = frozen_runs.native("leaky")
    original = type(steeper).leaky_relu
    type(steeper).leaky_relu = lambda self, x, slope: original(self, x, slope * 2)
    others = (
        (mq.quantize(steeper, frozen_runs.CONFIGS["leaky"], example=x), lambda q: mq.load(path, into=q)),
        (mq.quantize(frozen_runs.native("leaky"), example=x), lambda q: mq.load(path, into=q)),
        (frozen_runs.quantized("leaky"), lambda q: frozen_runs.fit(q, path, optimizer="sgd")),
    )
    for q, attempt in others:
        before = mq.state_dict(q)
        with refused(ValueError, "leaky.safetensors"):
            attempt(q)
        assert_same_state(mq.state_dict(q), before)


@pytest.mark.only("torch")
@pytest.mark.filterwarnings("ignore:.*other nodes")
def test_a_switch_to_a_released_graph_keeps_what_the_model_was_given():
    """Its example's sizes, its frozen ranges, an optimizer from before, and a config that is spelled in another way."""
    x, config = np.zeros((1, 5, 3), np.float32), mq.Config(overrides={"ac[t]": {"activations": "int8"}})
    q = mq.quantize(frozen_runs.native("leaky"), config, example=x)
    optimizer = mq.optim.SGD(q, 0.1, momentum=0.5)
    mq.freeze(q, weights=False)
    before = mq.state_dict(mq.load(unpacked("torch leaky")[0], into=q))
    assert mq.export(q, "net.onnx").inputs[0].shape == (None, 5, 3)
    mq.fit(q, frozen_runs.data(), optimizer=optimizer)
    moved = {name for name, value in mq.state_dict(q).items() if not np.array_equal(value, before[name])}
    assert moved == {f"{layer}.{name}" for layer in ("first", "second", "head") for name in ("weight", "bias")}


@pytest.mark.only("torch")
def test_a_load_that_fails_after_the_switch_leaves_the_model_as_it_was():
    q, path = frozen_runs.quantized("sequence"), unpacked("torch sequence")[0]
    with safetensors.safe_open(path, "numpy") as file:
        metadata = {key: text for key, text in file.metadata().items() if key != "multiquant.checksum"}
    safetensors.numpy.save_file(safetensors.numpy.load_file(path) | {"stray": np.zeros(1)}, path, metadata)
    before, optimizer = mq.parameters(q), mq.optim.Adam(q, 1e-2)
    for attempt in (lambda: mq.load(path, into=q), lambda: frozen_runs.fit(q, path, optimizer=optimizer)):
        with refused(ValueError, "'stray'"):
            attempt()
        assert {name: id(x) for name, x in mq.parameters(q).items()} == {name: id(x) for name, x in before.items()}
    optimizer.step({name: mq.tensor(np.ones(x.shape)) for name, x in before.items()})


@pytest.mark.trains
def test_released_state_without_a_graph_loads_without_the_quantizers_between_merged_nodes():
    old = mq.load(unpacked(f"{mq.backend()} leaky")[0])
    mq.save(model(None, body=old), "outer")
    outer, expected = model(None, body=frozen_runs.quantized("leaky")), mq.state_dict(old)
    with pytest.warns(UserWarning, match="left out"):
        found = mq.state_dict(mq.load("outer", into=outer).body)
    assert found["leaky_relu.output_quant.max"] == expected["maximum.output_quant.max"]
    assert all(np.array_equal(found[name], expected[name]) for name in found if not name.startswith("leaky_relu"))


@pytest.mark.trains
@pytest.mark.slow
def test_a_run_with_layers_that_are_now_one_node_each_loads_and_resumes():
    path = ROOT / f"tests/frozen/decoder/{mq.backend()}.safetensors"
    recorded, q = np.load(path.with_suffix(".npz")), frozen_decoder.quantized()
    assert len(rows(q)) < len(recorded["nodes"])
    with pytest.warns(UserWarning, match="other nodes"):
        mq.load(path, into=q)
    np.testing.assert_allclose(mq.predict(q, frozen_decoder.data()[0]), recorded["outputs"], atol=1e-6)
    losses = frozen_decoder.fit(frozen_decoder.quantized(), shutil.copy(path, "run"))["loss"]
    np.testing.assert_allclose(losses, recorded["losses"], rtol=1e-3)
    other = frozen_decoder.quantized(eps=1.0)
    before = mq.state_dict(other)
    with refused(ValueError, f"{mq.backend()}.safetensors"):
        mq.load(path, into=other)
    assert_same_state(mq.state_dict(other), before)


@pytest.mark.only("torch", "tensorflow")  # the run of MindSpore has no GRU layer
def test_released_state_without_a_graph_gives_a_gru_its_weights():
    old, x = mq.load(unpacked(f"{mq.backend()} sequence")[0]), frozen_runs.data()[0]
    mq.save(model(None, body=old), "outer")
    with pytest.warns(UserWarning, match="'body.gru'.*Calibrate"):
        q = mq.load("outer", into=model(None, body=frozen_runs.quantized("sequence"))).body
    in_float = [mq.predict(mq.quantize(item, mq.Config("float", "float"), example=x), x) for item in (q, old)]
    np.testing.assert_allclose(*in_float, atol=1e-5)


@pytest.mark.trains
@pytest.mark.slow
def test_a_run_of_a_transformer_loads_and_resumes_with_its_own_placement():
    path, x = ROOT / f"tests/frozen/encoder/{mq.backend()}.safetensors", frozen_encoder.data()[0]
    recorded = np.load(path.with_suffix(".npz"))
    with pytest.warns(UserWarning, match="other nodes"):
        loaded = mq.load(path), mq.load(path, into=frozen_encoder.quantized())
    for q in loaded:
        np.testing.assert_allclose(mq.predict(q, x), recorded["outputs"], atol=1e-6)
    losses = frozen_encoder.fit(frozen_encoder.quantized(), shutil.copy(path, "run"))["loss"]
    np.testing.assert_allclose(losses, recorded["losses"], rtol=1e-3)

    mq.save(model(None, body=loaded[0]), "outer")  # a file without a graph
    with pytest.warns(UserWarning, match="left out"):
        q = mq.load("outer", into=model(None, body=frozen_encoder.quantized())).body
    in_float = [mq.predict(mq.quantize(item, mq.Config("float", "float"), example=x), x) for item in (q, loaded[0])]
    np.testing.assert_allclose(*in_float, atol=1e-5)
    np.testing.assert_allclose(mq.predict(q, x), recorded["outputs"], atol=0.05 * np.ptp(recorded["outputs"]))
