"""inspect, run and export, in a process that cannot import a framework."""

import json
import shutil
from pathlib import Path

import numpy as np
import plain_integers
import pytest
from helpers import ROOT, from_file, python, succeeded, without_frameworks

from multiquant.cli import main
from multiquant.ir import checkpoint

MAKE = """
import numpy as np, multiquant as mq
from multiquant.conformance import graphs
q, (x,) = graphs.quantized(lambda g: graphs.net(g, recurrent=False), 2, samples=3)
mq.save(q, "net.safetensors"), np.save("x.npy", x), np.savez("expected.npz", *mq.predict(q, x))
mq.save(mq.trace(mq.nn.Linear(2, 2), x[:, 0, 0]), "float.safetensors")
mq.save(mq.nn.Linear(2, 2), "state.safetensors")
"""


def command(*arguments, before=""):
    return without_frameworks(*arguments, before=before, MULTIQUANT_BACKEND="torch")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    succeeded(python("-c", f"import os; os.chdir({str(folder)!r}){MAKE}", MULTIQUANT_BACKEND="numpy"))
    return folder


@pytest.fixture(autouse=True)
def files(made, seeded_in_a_scratch_folder):
    shutil.copytree(made, ".", dirs_exist_ok=True)


def test_inspect_reports_scales_specs_and_problems():
    report = json.loads(succeeded(command("inspect", "net.safetensors", "--json")))
    stored = checkpoint.read(Path("net.safetensors")).state
    assert report["inputs"][0]["scale"] == (stored["input.output_quant.max"] - stored["input.output_quant.min"]) / 255
    assert (report["problem"], report["outputs"][1]["scale"], report["nodes"][1]["weights"]) == (
        None,
        1 / 256,
        "int8/channel",
    )
    assert "0.00390625" in succeeded(command("inspect", "net.safetensors"))
    assert "'linear' has float weights" in succeeded(command("inspect", "float.safetensors"))
    assert "no graph" in succeeded(command("inspect", "state.safetensors"))


def replay(path):
    """Check each step of a file of test vectors from the file alone, and return its manifest."""
    with np.load(path) as vectors:
        assert vectors["format_version"] == 1
        manifest = json.loads(vectors["manifest"].item())
        for index, step in enumerate(manifest["steps"]):
            arrays = {name: vectors[f"{index}/{name}"] for name in step["arrays"]}
            inputs = [plain_integers.whole(vectors[f"{index}/input_{i}"]) for i in range(len(step["inputs"]))]
            outputs, total = plain_integers.run_step(step["op"], step["attrs"], arrays, inputs)
            assert outputs[0].tolist() == vectors[f"{index}/output_0"].tolist()
            assert total is None or total.tolist() == vectors[f"{index}/accumulator"].tolist()
    return manifest


def test_run_writes_outputs_and_test_vectors():
    succeeded(command("run", "net.safetensors", "x.npy", "-o", "y.npz", "--record", "vectors.npz"))
    expected = list(np.load("expected.npz").values())
    assert [y.tobytes() for y in np.load("y.npz").values()] == [y.tobytes() for y in expected]
    assert len(replay("vectors.npz")["steps"]) > 15
    np.save("codes.npy", np.load("vectors.npz")["0/input_0"])
    succeeded(command("run", "net.safetensors", "codes.npy", "-o", "y.npz", "--codes"))
    np.testing.assert_array_equal(np.load("y.npz")["output_1"] / 256, expected[1])


def test_frozen_test_vectors_still_mean_the_same():
    assert {"conv2d", "affine", "lstm", "softmax"} <= {
        x["op"] for x in replay(ROOT / "tests/frozen/vectors1.npz")["steps"]
    }


def test_export_exits_by_the_agreement():
    report = json.loads(succeeded(command("export", "net.safetensors", "net.onnx", "--check", "x.npy", "--json")))
    assert (report["samples"], report["bytes"]) == (3, Path("net.onnx").stat().st_size)
    np.testing.assert_allclose(
        from_file("net.onnx", np.load("x.npy"))[1], np.load("expected.npz")["arr_1"], atol=2 / 256
    )
    result = command("export", "net.safetensors", "net.tflite", "--io", "int8", "--shape", "input=1,None,None,2")
    assert ("LiteRT" in succeeded(result), result.stderr) == (True, "")
    fault = "from multiquant.targets.tflite import layers; layers._codes = lambda _, step: step.arrays['weight'] // 2"
    result = command("export", "net.safetensors", "net.tflite", before=fault)
    assert result.returncode == 1
    assert "The first node that differs is '0'" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("inspect absent", "'absent'"),
        ("inspect x.npy", "not a safetensors file"),
        ("run net.safetensors x.npy -o y.npy", "2 outputs"),
        ("run net.safetensors expected.npz -o y.npz", "np.save"),
        ("run net.safetensors x.npy x.npy -o y.npz", "1 input(s)"),
        ("run net.safetensors x.npy -o y.npz --codes", "integer codes"),
        ("run net.safetensors x.npy -o x.npy", "would replace"),
        ("run net.safetensors x.npy -o y.npz --record absent/v.npz", "'absent/v.npz'"),
        ("run state.safetensors x.npy -o y.npy", "no graph"),
        ("run float.safetensors x.npy -o y.npy", "float weights"),
        ("export net.safetensors net.bin", ".tflite"),
        ("export net.safetensors net.onnx --shape input=1,?", "input=1,None"),
    ],
)
def test_bad_input_gets_status_2_and_writes_nothing(arguments, phrase, capsys):
    before = set(Path().iterdir())
    assert main(arguments.split()) == 2
    assert phrase in capsys.readouterr().err
    assert set(Path().iterdir()) == before
