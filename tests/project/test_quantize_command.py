"""`multiquant quantize`. All but the test of a Keras file run in a process that cannot import a framework."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter
from helpers import python, succeeded, without_frameworks

import multiquant as mq
from multiquant.targets.runtimes import onnx_runtime


@pytest.fixture(autouse=True)
def digits():
    """A classifier whose head is fitted by least squares, and its float scores."""
    (x, y), _ = mq.datasets.digits()
    x, y, random = x[:400].reshape(-1, 64), y[:400], np.random.default_rng(0)
    first = random.normal(size=(64, 48)).astype(np.float32) / 8
    hidden = np.maximum(x @ first, 0)
    second = np.linalg.solve(hidden.T @ hidden + np.eye(48), hidden.T @ np.eye(10)[y]).astype(np.float32)
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> net (float[N, 64] pixels) => (float[N, 10] scores) '
        "{ a = MatMul(pixels, first)  b = Relu(a)  scores = MatMul(b, second) }"
    )
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (first, second), ("first", "second")))
    onnx.save(model, "net.onnx"), np.save("x.npy", x), np.savez("data.npz", x=x, labels=y)
    return x, y, hidden @ second


def quantize(*arguments):
    return without_frameworks("quantize", *arguments, MULTIQUANT_BACKEND="")


def test_an_onnx_file_becomes_a_checked_tflite_file_with_a_table(digits):
    x, _, scores = digits
    table = succeeded(quantize("net.onnx", "data.npz", "-o", "out.tflite", "--report", "page.html"))
    assert "fitted on 256 samples, and judged on 144 others" in table
    assert all(word in table for word in ("14,208", "Accuracy", "SQNR", "100.00%", "Speed on LiteRT"))
    found = Interpreter("out.tflite").get_signature_runner()(pixels=x)
    np.testing.assert_allclose(*found.values(), scores, atol=0.04)
    assert list(found) == ["scores"]
    assert "Worst nodes" in Path("page.html").read_text()
    assert "float model" in succeeded(without_frameworks("inspect", "net.onnx"))


@pytest.mark.slow
def test_a_budget_is_met_in_c_and_a_checkpoint_can_be_the_input(digits):
    x, y, scores = digits
    succeeded(quantize("net.onnx", "x.npy", "-o", "out.safetensors"))
    found = json.loads(
        succeeded(quantize("out.safetensors", "data.npz", "-o", "out.c", "--max-bytes", "3000", "--json"))
    )
    assert found["bytes"] <= 3000 and found["export"]["identical"] == 1 and Path("out.h").exists()
    judged = np.random.default_rng(0).permutation(len(x))[256:]
    assert found["float_accuracy"] == pytest.approx((scores.argmax(1) == y)[judged].mean(), abs=0.015)
    assert found["accuracy"] > found["float_accuracy"] - 0.05


@pytest.mark.slow
def test_a_keras_file_is_read(digits):
    make = "import keras as k; k.Sequential([k.Input((64,)), k.layers.Dense(10)]).save('net.keras')"
    succeeded(python("-c", make))
    options = "-o", "out.tflite", "--target", "tflite-micro", "--io", "int8", "--json"
    found = json.loads(succeeded(python("-m", "multiquant", "quantize", "net.keras", "x.npy", *options)))
    assert (found["float_bytes"], found["export"]["identical"]) == (4 * 650, 1) and found["sqnr_db"] > 30


@pytest.mark.slow
def test_bad_arguments_are_refused_and_nothing_is_written(digits):
    x, y, _ = digits
    np.save("narrow.npy", x[:, :9]), np.savez("hot.npz", x=x, labels=np.eye(10)[y]), np.savez("few.npz", x=x, y=y[:5])
    onnx.save(onnx.load("net.onnx"), "apart.onnx", save_as_external_data=True, location="data.safetensors")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for arguments, phrase in [
        ("net.onnx x.npy -o out.bin", "must end in"),
        ("net.onnx x.npy -o net.onnx", "would replace"),
        ("apart.onnx x.npy -o data.safetensors", "would replace"),
        ("net.onnx x.npy -o out.c --max-drop 0.01", "needs labels"),
        ("net.onnx narrow.npy -o out.c", "(None, 9)"),
        ("net.onnx hot.npz -o out.c", "argmax"),
        ("net.onnx few.npz -o out.c", "same number of samples"),
    ]:
        result = quantize(*arguments.split())
        assert result.returncode and phrase in result.stderr and "Traceback" not in result.stderr, arguments
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_outputs_keep_their_names_and_the_labels_find_their_scores(digits):
    x, y, scores = digits
    model = onnx.load("net.onnx")
    model.graph.output.insert(0, onnx.helper.make_tensor_value_info("b", onnx.TensorProto.FLOAT, ["N", 48]))
    onnx.save(model, "net.onnx"), np.savez("plain.npz", x, y)
    options = "-o", "out.onnx", "--name", "b=hidden", "--weights", "int7/channel", "--json"
    report = json.loads(succeeded(quantize("net.onnx", "plain.npz", *options)))
    assert report["accuracy"] > 0.9 and "'scores'" in report["notes"][0]
    found, hidden = onnxruntime.InferenceSession("out.onnx").run(["scores", "hidden"], {"pixels": x})
    np.testing.assert_allclose(found, scores, atol=0.05)
    assert hidden.shape == (400, 48)
    assert "fit the output 'scores'" in quantize("net.onnx", "data.npz", "-o", "out.c", "--max-drop", "0.01").stderr


@pytest.mark.slow
def test_notes_tell_of_unscaled_bytes_and_of_sizes_that_were_fixed():
    text = "net (float[N, 2, H, W] x) => (float[N, 3, H, W] y) { y = Conv(x, w) }"
    model, random = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}'), np.random.default_rng(0)
    model.graph.initializer.append(onnx.numpy_helper.from_array(random.random((3, 2, 1, 1), np.float32), "w"))
    onnx.save(model, "conv.onnx"), np.save("bytes.npy", random.integers(256, size=(8, 2, 5, 6), dtype=np.uint8))
    table = succeeded(quantize("conv.onnx", "bytes.npy", "-o", "out.onnx"))
    assert "used as 0 to 255" in table and "--shape x=None,2,None,None." in table
    assert ("weights have 7 bits" in table) == onnx_runtime.saturates()
    succeeded(quantize("conv.onnx", "bytes.npy", "-o", "out.onnx", "--shape", "x=None,2,None,None"))
    assert onnxruntime.InferenceSession("out.onnx").run(None, {"x": np.ones((1, 2, 9, 4), "f")})[0].shape == (
        1,
        3,
        9,
        4,
    )
