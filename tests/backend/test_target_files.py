"""What a target's files hold, and what the export report says of them."""

import itertools
import json
import os
import signal
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert import schema_py_generated as schema
from helpers import (
    FORMATS,
    ROOT,
    calibrated,
    few_digits,
    from_file,
    python,
    random,
    refused,
    rows,
    small_net,
    succeeded,
)
from hypothesis import given
from hypothesis import strategies as st

import multiquant as mq
from multiquant import nn, ops
from multiquant.cli import main
from multiquant.conformance.graphs import Lambda
from multiquant.targets.memory_plan import Buffer, offsets_for
from multiquant.targets.runtimes import process

pytestmark = pytest.mark.only("numpy")
OPERATORS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
EVERY_FILE = [
    (None, "onnx"),
    (None, "tflite"),
    ("onnxruntime", "onnx"),
    ("openvino", "onnx"),
    ("tflite-micro", "tflite"),
]


def operators(path):
    file = schema.ModelT.InitFromPackedBuf(Path(path).read_bytes())
    return [OPERATORS[file.operatorCodes[op.opcodeIndex].builtinCode] for op in file.subgraphs[0].operators]


def kernels(path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "optimized.onnx", 3
    onnxruntime.InferenceSession(path, options)
    return Counter(node.op_type for node in onnx.load("optimized.onnx").graph.node)


def mobile_block():
    def forward(x, conv, pool, head):
        y = ops.hardswish(conv(ops.pad(x, [(0, 0), (0, 1), (0, 1), (0, 0)])))
        gate = ops.relu6(ops.mean(y, (1, 2), keepdims=True) + 3) / 6
        return ops.sigmoid(head(ops.flatten(pool(ops.leaky_relu(y * gate)))))

    return Lambda(forward, nn.Conv2d(3, 8, 3, stride=2), nn.AvgPool2d(4), nn.Linear(8, 2))


def test_a_microcontrollers_file_has_the_runtimes_own_operators():
    q = calibrated(mobile_block(), random(8, 8, 8, 3), mq.Config(target="ethos-u"))
    report = mq.export(q, "net.tflite", io="int8")
    assert operators("net.tflite") == [
        *("CONV_2D", "HARD_SWISH", "MEAN", "ADD", "MUL", "MUL", "LEAKY_RELU"),
        *("AVERAGE_POOL_2D", "RESHAPE", "FULLY_CONNECTED", "LOGISTIC"),
    ]
    assert (report.inputs[0].shape, report.speedup) == ((1, 8, 8, 3), None)
    assert "left no operator to the CPU" in str(report) and report.arena_bytes > 0
    assert "QUANTIZE at 'input'" in str(mq.export(q, "net.tflite"))
    with refused(ValueError, "only fixed sizes", "(None, 8, 8, 3)"):
        mq.export(q, "net.tflite", shapes={"input": (None, 8, 8, 3)})


def test_onnx_runtime_gets_int8_weights_and_runs_its_integer_kernels():
    report = mq.export(calibrated(mobile_block(), random(8, 8, 8, 3), mq.Config(target="onnxruntime")), "net.onnx")
    (weight,) = (x for x in onnx.load("net.onnx").graph.initializer if list(x.dims) == [8, 3, 3, 3])
    assert weight.data_type == onnx.TensorProto.INT8 and report.speedup > 0 and report.arena_bytes is None
    found = kernels("net.onnx")
    assert all(found[f"QLinear{op}"] for op in ("Conv", "GlobalAveragePool", "Mul", "LeakyRelu", "Sigmoid"))
    assert found["QGemm"] and not found.keys() & {"Pad", "Conv", "Gemm", "ReduceMean", "Round"}


@pytest.mark.parametrize("shape", [(384,), (5, 384)])
def test_a_dense_layer_with_a_float_output_has_an_integer_kernel(shape):
    x, settings = random(16, *shape), {"overrides": {"linear": {"activations": "float"}}}
    q = calibrated(nn.Linear(384, 384), x, mq.Config("int7/channel", **settings, target="onnxruntime"))
    report = mq.export(q, "net.onnx", check=x)
    assert kernels("net.onnx")["QGemm"] == 1 and not kernels("net.onnx").keys() & {"Gemm", "Max", "MatMul"}
    np.testing.assert_allclose(from_file("net.onnx", x)[0], mq.predict(q, x), atol=1e-5)
    assert "simulation" in str(report)
    plain = calibrated(nn.Linear(384, 384), x, mq.Config(**settings))
    assert "'linear' has a float result" in str(mq.export(plain, "net.onnx"))


def test_dense_layers_with_dynamic_ranges_have_integer_kernels():
    x, net = random(4, 5, 32), nn.Sequential(nn.Linear(32, 8), nn.ReLU(), nn.Flatten(), nn.Linear(40, 3))
    q = calibrated(net, x, mq.Config("int7/channel", "uint8/dynamic", target="onnxruntime"))
    assert mq.export(q, "net.onnx", check=x).max_lsb <= 1
    found = kernels("net.onnx")
    assert found["DynamicQuantizeMatMul"] + found["MatMulIntegerToFloat"] == 2 and "Gemm" not in found
    assert "dynamic range of 'input'" in str(
        mq.export(calibrated(net, x, mq.Config(activations="uint8/dynamic")), "a.onnx")
    )


def test_the_report_says_where_int8_weights_overflow():
    flags, x = Path("/proc/cpuinfo").read_text(), random(8, 64)
    text = str(mq.export(calibrated(nn.Linear(64, 4), x, mq.Config(target="onnxruntime")), "net.onnx"))
    assert "without VNNI" in text and "int7/channel" in text
    assert ("This CPU has no VNNI" in text) == ("vnni" not in flags)
    q = calibrated(nn.Linear(64, 4), x, mq.Config("int7/channel", target="onnxruntime"))
    assert mq.export(q, "net.onnx", check=x).notes == []
    assert "samples were random" in str(mq.export(q, "net.onnx"))


@pytest.mark.parametrize(
    ("net", "weights", "suffix", "phrases"),
    [
        (
            lambda: nn.Linear(8, 4),
            "int4/channel",
            "tflite",
            ["Micro will not load", "'linear'", "Vela crashes", "ethos-u"],
        ),
        (
            lambda: Lambda(lambda x: ops.concat([x] * 12)),
            "int8",
            "tflite",
            ["'concat' joins over 10", '"tflite-micro"'],
        ),
        (lambda: Lambda(lambda x: x[:, None, None][:, :, :, 1:]), "int8", "tflite", ["slices over 4 axes"]),
        (lambda: Lambda(ops.hardswish), "int8", "tflite", ["GATHER stands for 'hardswish'"]),
        (lambda: nn.Linear(8, 4), "int8", "onnx", ["'linear' are stored as uint8", '"onnxruntime"']),
        (lambda: nn.GroupNorm(2, 8), "int8", "tflite", ["no integer operator for 'group_norm'"]),
    ],
)
def test_without_a_target_the_notes_say_where_a_file_will_not_do(net, weights, suffix, phrases):
    report = mq.export(calibrated(net(), random(8, 3, 8), mq.Config(weights)), f"net.{suffix}")
    assert report.target is None and all(phrase in " ".join(report.notes) for phrase in phrases)


@pytest.mark.parametrize(("target", "suffix"), EVERY_FILE)
def test_inputs_and_outputs_can_be_of_each_integer_type_and_have_other_names(target, suffix):
    x, names = random(8, 4), {"input": "output", "output": "my scores/é"}
    q = calibrated(nn.Linear(4, 3), x, mq.Config("int7/channel", target=target))
    (start,), (end,) = mq.convert(q).inputs, mq.convert(q).outputs
    for io, offsets in {"uint8": (0, 0), "int8": (-128, -128), "int16": (-start.zero_point, -end.zero_point)}.items():
        if (target, io) == ("openvino", "int16"):
            with refused(ValueError, "'openvino' has no 16-bit codes"):
                mq.export(q, "net.onnx", io=io)
            continue
        report = mq.export(q, f"net.{suffix}", check=3 * x, io=io, names=names)
        assert report.max_lsb <= (target in (None, "openvino"))
        for port, value, offset, name in zip(
            report.inputs + report.outputs, (start, end), offsets, names.values(), strict=True
        ):
            assert (port.name, port.dtype, port.scale, port.zero_point) == (
                name,
                io,
                value.scale,
                value.zero_point + offset,
            )


@pytest.mark.parametrize(("target", "suffix"), [(None, "onnx"), ("tflite-micro", "tflite")])
def test_16_bit_codes_need_int16_ports(target, suffix):
    q = calibrated(nn.Linear(4, 3), x := random(8, 4), mq.Config(activations="uint16", target=target))
    assert mq.export(q, f"net.{suffix}", check=x, io="int16").max_lsb <= (target is None)
    with refused(ValueError, "'input' has more than 8 bits", 'io="int16"'):
        mq.export(q, f"net.{suffix}", io="uint8")


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_channels_first_model_gets_a_channels_last_file(suffix):
    def forward(x, conv):
        return ops.transpose(conv(ops.transpose(x, (0, 2, 3, 1))), (0, 3, 1, 2))

    q = calibrated(Lambda(forward, nn.Conv2d(3, 2, 3)), x := random(4, 3, 6, 5))
    mq.export(q, f"net.{suffix}", layout="channels_last")
    (y,), step = from_file(f"net.{suffix}", x.transpose(0, 2, 3, 1).copy()), mq.convert(q).outputs[0].scale
    np.testing.assert_allclose(y, mq.predict(q, x).transpose(0, 2, 3, 1), atol=1.01 * step)
    assert suffix == "onnx" or operators("net.tflite") == ["QUANTIZE", "CONV_2D", "DEQUANTIZE"]
    report = mq.export(calibrated(nn.Conv2d(5, 2, 3), x), f"net.{suffix}", layout="channels_last")
    assert report.inputs[0].shape == (None, 3, 6, 5) and "layout changed nothing" in str(report)


def test_bad_arguments_are_refused_and_write_nothing():
    q = calibrated(nn.Linear(4, 2), random(8, 4), mq.Config(target="litert"))
    for kind, options, phrases in [
        (ValueError, {"names": {"x": "a"}}, ["'x'", "'input', 'output'"]),
        (ValueError, {"names": {"input": "output"}}, ["would be called 'output'"]),
        (ValueError, {"names": {"input": " "}}, ["printable"]),
        (ValueError, {"names": {"input": "a\nb"}}, ["printable"]),
        (TypeError, {"names": ["a"]}, ["dict"]),
        (ValueError, {"layout": "NHWC"}, ["'NHWC'", "channels_last"]),
        (ValueError, {"target": "tensorrt"}, ["'tensorrt'", "openvino"]),
        (ValueError, {"target": "openvino"}, [".onnx", "target 'litert'"]),
    ]:
        with refused(kind, *phrases):
            mq.export(q, "net.tflite", **options)
    with refused(ValueError, "'litert' takes .tflite", "target 'onnxruntime'"):
        mq.export(q, "net.onnx")
    assert not list(Path().iterdir())


def test_a_runtime_that_crashes_leaves_this_process_and_the_older_file():
    """TFLite Micro's softmax aborts on a thousand equal scores."""
    q = calibrated(Lambda(ops.softmax), x := 9 * random(4, 1000), mq.Config(target="tflite-micro"))
    Path("net.tflite").write_text("older")
    with refused(ValueError, "TFLite Micro could not run the file", "It crashed", "over 511 scores"):
        mq.export(q, "net.tflite", check=0 * x)
    assert Path("net.tflite").read_text() == "older"
    assert mq.export(q, "net.tflite", check=x).identical == 1


def test_export_works_if_python_prints_as_it_starts_and_the_folder_is_gone(tmp_path):
    mq.save(calibrated(nn.Linear(4, 2), random(8, 4)), "net.safetensors")
    Path("sitecustomize.py").write_text("print('hello', end='')")
    script = f"""
import os, tempfile, multiquant as mq
q, export = mq.load("net.safetensors"), mq.export
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
assert export(q, {str(tmp_path / "net.tflite")!r}).agrees
"""
    succeeded(python("-c", script, PYTHONUNBUFFERED="1", PYTHONPATH=f"{tmp_path}{os.pathsep}{ROOT}"))


def test_threads_export_at_once():
    models = [calibrated(nn.Linear(4, size), random(8, 4), mq.Config(target="tflite-micro")) for size in (2, 3)]
    with ThreadPoolExecutor(2) as pool:
        reports = list(pool.map(lambda index: mq.export(models[index % 2], f"{index}.tflite"), range(6)))
    assert [(report.outputs[0].shape, report.identical) for report in reports] == [((1, 2), 1), ((1, 3), 1)] * 3


def test_a_runtime_that_has_ended_is_started_again():
    q = calibrated(nn.Linear(4, 2), random(8, 4))
    with process.started("litert") as running:
        child = running._child
    os.kill(child.pid, signal.SIGKILL)
    child.wait()
    assert mq.export(q, "net.tflite").agrees


@pytest.mark.parametrize(
    ("target", "suffix", "package", "runtime", "phrase"),
    [
        ("tflite-micro", "tflite", "tflite_micro", "LiteRT's reference kernels", '".[tflite-micro]"'),
        ("openvino", "onnx", "openvino", "ONNX Runtime", '".[openvino]"'),
        ("ethos-u", "tflite", "ethosu.vela", "TFLite Micro", "Vela is not installed, so the file was not compiled"),
    ],
)
def test_without_its_runtime_a_target_says_what_was_checked(target, suffix, package, runtime, phrase, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    report = mq.export(calibrated(nn.Linear(4, 2), random(8, 4), mq.Config("int7", target=target)), f"net.{suffix}")
    assert (report.runtime, report.arena_bytes) == (runtime, None) and phrase in " ".join(report.notes)


@given(st.lists(st.tuples(st.integers(1, 5000), st.integers(0, 12), st.integers(0, 4)), min_size=1, max_size=20))
def test_a_memory_plan_keeps_live_tensors_apart(items):
    buffers = [Buffer(size, first, first + length) for size, first, length in items]
    offsets = offsets_for(buffers)
    assert not any(offset % 16 for offset in offsets)
    for time in range(17):
        live = sorted((at, at + x.size) for at, x in zip(offsets, buffers, strict=True) if x.first <= time <= x.last)
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise(live))


def test_the_plan_of_a_chain_is_its_peak_where_the_greedy_one_is_larger():
    sizes = [27648, 18432, 18432, 36864, 9216]  # the start of MobileNet
    offsets = offsets_for([Buffer(size, max(i - 1, 0), i) for i, size in enumerate(sizes)])
    assert max(np.add(offsets, sizes)) == 18432 + 36864
    net = nn.Sequential(nn.Conv2d(3, 8, 3, stride=2, padding="same"), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 16, 1))
    net = nn.Sequential(net, nn.Conv2d(16, 16, 1, stride=2, groups=16))
    q = calibrated(net, random(1, 96, 96, 3), mq.Config(target="tflite-micro"))
    assert 0 < mq.export(q, "net.tflite", check=random(1, 96, 96, 3), io="int8").arena_bytes - 18432 - 36864 < 3000


@pytest.mark.parametrize("weights", ["int8/channel", "int6", "int4/channel", "int2"])
@pytest.mark.parametrize(
    ("target", "suffix"), [("onnxruntime", "onnx"), ("litert", "tflite"), ("tflite-micro", "tflite")]
)
def test_summary_counts_the_bytes_that_the_file_has(target, suffix, weights):
    net = nn.Sequential(nn.Conv2d(16, 32, 3), nn.Conv2d(32, 128, 3), nn.Flatten(), nn.Linear(128, 48))
    q = calibrated(net, x := random(2, 5, 5, 16), mq.Config(weights, target=target))
    size = sum(row["bytes"] for row in mq.summary(q).rows) + 4 * (32 + 128 + 48)
    assert 0 < mq.export(q, f"net.{suffix}", check=x).bytes - size < 4200  # names, operators and zero points


def test_micro_packs_a_layer_only_if_unpacking_it_takes_little_ram():
    net = nn.Sequential(nn.Conv2d(16, 32, 3), nn.Conv2d(32, 128, 3))
    q = calibrated(net, x := random(2, 5, 5, 16), mq.Config("int4", target="tflite-micro"))
    assert [row["bytes"] for row in mq.summary(q).rows[1:]] == [9 * 16 * 32 // 2 + 8, 9 * 32 * 128 + 8]
    report = mq.export(q, "net.tflite", check=x)
    assert report.arena_bytes < 10_000 and "weights of '1' take a byte each" in str(report)


@pytest.mark.filterwarnings("ignore::multiquant.AccuracyWarning")
def test_search_counts_what_the_target_stores():
    net, x = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 8)), random(64, 32)
    stored = 12 * (64 + 8)  # two scales and a bias for each output
    found = mq.search(net, x, mq.Config(target="litert"), max_bytes=stored + 1024 + 512, progress=False)
    assert [row["weights"][:4] for row in mq.summary(found.model).rows[1:]] == ["int4", "int8"]
    assert (found.bytes, found.config.target) == (stored + 1024 + 512, "litert")
    with refused(ValueError, f"smallest possible size is {stored + 2560:,} bytes", "'tflite-micro'"):
        mq.search(net, x, mq.Config(target="tflite-micro"), max_bytes=3000, progress=False)


def test_summary_counts_multiply_adds():
    def forward(x, conv, lstm, head):
        y = lstm(ops.mean(conv(x), 2))[0]
        return head(y @ ops.transpose(y, (0, 2, 1)))

    net = Lambda(forward, nn.Conv2d(4, 6, 3, stride=2, groups=2), nn.LSTM(6, 5), nn.Linear(3, 2))
    q = mq.quantize(net, example=random(7, 7, 9, 4))
    expected = {"parts.0": 3 * 4 * 6 * 9 * 2, "parts.1": 3 * 20 * (6 + 5), "matmul": 3 * 3 * 5, "parts.2": 3 * 3 * 2}
    assert {name: row["macs"] for name, row in rows(q).items() if row["macs"]} == expected
    assert f"{sum(expected.values()):,} multiply-adds" in str(mq.summary(q))


def test_the_command_takes_a_target_and_names(capsys):
    x, _ = few_digits(16)
    mq.save(calibrated(small_net(), x), "net.safetensors")
    options = ["--target", "tflite-micro", "--io", "uint8", "--name", "input=image", "--json"]
    assert main(["export", "net.safetensors", "net.tflite", *options]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["runtime"], report["inputs"][0]["name"], report["inputs"][0]["dtype"]) == (
        "TFLite Micro",
        "image",
        "uint8",
    )
