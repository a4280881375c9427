"""Checkpoints that a release saved give the results that they gave then. tests/freeze.py wrote them."""

import shutil
import zipfile

import freeze
import frozen_runs
import numpy as np
import pytest
from helpers import ROOT, assert_same_state, refused, rows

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
    assert mq.load(path, into=q) is q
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
