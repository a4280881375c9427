import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import FORMATS, FRAMEWORKS, ROOT, environment, python, refused, succeeded

import multiquant as mq
from multiquant.cli import main
from multiquant.cli.demo_data import load_data


def command(*arguments, **variables):
    return python("-m", "multiquant", *arguments, **variables)


@pytest.mark.slow
def test_the_demo_trains_on_each_framework_and_opens_on_the_others():
    result = command("demo", "--json")
    runs, exports = (json.loads(succeeded(result))[key] for key in ("runs", "exports"))
    sizes = [Path(f"multiquant-demo/demo.{name}").stat().st_size for name in (*FORMATS, "c")]
    assert [(x["bytes"], x["target"]) for x in exports] == [
        *zip(sizes, ("onnxruntime", "tflite-micro", "c"), strict=True)
    ]
    assert "Worst nodes" in Path("multiquant-demo/demo.html").read_text()
    assert [x["identical"] >= 0.99 for x in exports] == [True] * 3
    assert result.stderr == ""
    assert [run["backend"] for run in runs] == [*FRAMEWORKS, "relay"]
    for run in runs:
        assert {run["backend"], *run["opened_on"]} - {"relay"} == {*FRAMEWORKS, "numpy"}
        assert set(run["opened_on"].values()) == {run["accuracy"]}
        assert run["accuracy"] >= 0.97


@pytest.mark.slow
def test_info_lists_versions_and_devices():
    report = json.loads(succeeded(command("info", "--json", MULTIQUANT_BACKEND="ms")))
    assert report["selected"] == "mindspore"
    assert report["backends"]["numpy"] == {"version": np.__version__, "devices": ["cpu"], "problem": None}
    assert all("cpu" in report["backends"][name]["devices"] for name in FRAMEWORKS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "file", "right", "wrong"),
    [
        ("torch", "multiquant/kernels/loops.py", "return np.rint(v)", "return np.floor(v + np.float32(0.5))"),
        ("tensorflow", "backends/tensorflow/ops.py", "tf.math.rint", "lambda x: tf.floor(x + 0.5)"),
    ],
)
def test_conformance_notices_broken_rounding(backend, file, right, wrong, tmp_path):
    for folder in ("multiquant", "backends"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    source = Path(file).read_text()
    assert source.count(right) == 1
    Path(file).write_text(source.replace(right, wrong))
    arguments = "--eager", "--case", "fake_quant", "--backend", backend, "--backend", "numpy"
    result = command("conformance", *arguments, PYTHONPATH=str(tmp_path))
    assert result.returncode == 1
    assert ["fake_quant", "FAILED", "ok"] in [line.split() for line in result.stdout.splitlines()]
    assert f"fake_quant on {backend}, eager: values by tensor" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["demo", "--data", "absent.npz"], "'absent.npz'"),
        (["demo", "--data", "."], "train-images"),
        (["demo", "--epochs", "0"], "--epochs"),
        (["conformance", "--backend", "jax"], "'jax'"),
        (["conformance", "--backend", "numpy", "--case", "absent"], "'absent'"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(arguments, phrase, capsys, monkeypatch):
    monkeypatch.delenv("MULTIQUANT_BACKEND", raising=False)
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert phrase in line


def test_the_demo_reads_users_arrays():
    np.savez(
        "keras",
        x_train=np.full((6, 4, 4), 255, np.uint8),
        y_train=list("ababab"),
        x_test=np.ones((1, 4, 4)),
        y_test=["b"],
    )
    (x, y), (_, y_test) = load_data("keras.npz")
    assert (x.shape, x.max(), y.tolist(), y_test.tolist()) == ((6, 4, 4, 1), 1, [0, 1] * 3, [1])
    np.savez("plain", X=np.ones((10, 3)), y=np.eye(2)[[0, 1] * 5])
    assert [len(part[1]) for part in load_data("plain.npz")] == [8, 2]
    np.savez("other", images=np.ones((10, 3)))
    with refused(ValueError, "'images'", "np.savez"):
        load_data("other.npz")
    np.savez("pickled", x=np.array([{}] * 5), y=np.arange(5))
    with refused(ValueError, "plain arrays"):
        load_data("pickled.npz")


def test_idx_files_are_read_gzipped_or_not():
    images = bytes([0, 0, 8, 3, 0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 2, 51, 255])
    for part in ("train", "t10k"):
        Path(f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        Path(f"{part}-labels-idx1-ubyte").write_bytes(bytes([0, 0, 8, 1, 0, 0, 0, 1, 7]))
    for x, y in mq.datasets.fashion_mnist("."):
        np.testing.assert_array_equal(x, np.float32([[[[0.2], [1]]]]), strict=True)
        assert y.tolist() == [7]
    Path("train-images-idx3-ubyte.gz").write_bytes(gzip.compress(images)[:-9])
    with refused(ValueError, "train-images", "cut off"):
        mq.datasets.fashion_mnist(".")


def test_the_digits_are_the_whole_set():
    (x, y), (x_test, y_test) = mq.datasets.digits()
    assert (x.shape, x_test.shape, x.dtype, x.min(), x.max()) == ((1437, 8, 8, 1), (360, 8, 8, 1), np.float32, 0, 1)
    assert np.bincount(np.concatenate([y, y_test])).tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_fit_draws_a_bar_on_a_terminal():
    program = "import multiquant as mq; mq.fit(mq.nn.Linear(1, 2), ([[1.0], [2.0]], [0, 1]), epochs=2)"
    screen, terminal = os.openpty()
    variables = environment(MULTIQUANT_BACKEND="torch", TERM="xterm")
    subprocess.run([sys.executable, "-c", program], stderr=terminal, env=variables, check=True)
    assert "epoch 2/2" in os.read(screen, 65536).decode(errors="replace")
    os.close(screen)
    os.close(terminal)


@pytest.mark.slow
@pytest.mark.parametrize("onednn", ["0", "1"])
def test_tensorflow_convolves_with_and_without_onednn(onednn):
    arguments = "--backend", "tf", "--case", "convolutions", "--eager"
    assert "1 passed, 0 failed" in succeeded(command("conformance", *arguments, TF_ENABLE_ONEDNN_OPTS=onednn))
