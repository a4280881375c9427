"""ONNX and TFLite files, on their real runtimes."""

import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert import schema_py_generated as schema
from helpers import (
    FORMATS,
    array,
    assert_near,
    calibrated,
    few_digits,
    from_file,
    model,
    random,
    refused,
    small_net,
    span,
    with_state,
)

import multiquant as mq
from multiquant import nn, ops
from multiquant._base import trees
from multiquant.conformance import graphs
from multiquant.targets.tflite import layers as tflite_layers

# The files are made from a checkpoint's arrays, whatever the backend.
host = pytest.mark.only("numpy")
formats = pytest.mark.parametrize("suffix", FORMATS)

CONFIGS = [
    mq.Config(),
    mq.Config("int4/channel", "uint4"),
    mq.Config("int8", "int8"),
    mq.Config("int8/channel/pow2", "uint8/pow2"),
    mq.Config("dorefa3", "int5"),
    mq.Config("ternary/channel", "uint2"),
    mq.Config("uint4/channel", "uint7/narrow"),
]
RECURRENT = ("lstm", "gru")
ONNX_ONLY = [mq.Config("uint8/channel", "uint8"), mq.Config("int8/full", "uint12"), mq.Config("int12", "int14")]


def export(q, path, **options):
    with warnings.catch_warnings(action="error"):
        return mq.export(q, path, **options)


def most_steps_apart(q, path, inputs):
    """Measured here, and not by the report."""
    pairs = zip(mq.convert(q).outputs, from_file(path, *inputs), trees.leaves(mq.predict(q, inputs)), strict=True)
    return max(np.abs(np.rint((actual - expected) / (value.scale or 1))).max() for value, actual, expected in pairs)


@host
@pytest.mark.parametrize(
    ("name", "suffix"), [(n, s) for n in graphs.OPERATIONS for s in FORMATS if s == "onnx" or n not in RECURRENT]
)
def test_each_operation_is_within_a_step(name, suffix):
    for seed, config in enumerate(CONFIGS + ONNX_ONLY * (suffix == "onnx")):
        q, inputs = graphs.quantized(graphs.OPERATIONS[name], seed, config)
        report = export(q, f"op.{suffix}", check=inputs)
        assert most_steps_apart(q, f"op.{suffix}", inputs) == report.max_lsb <= (name not in RECURRENT), config


@host
@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_layer_in_tflite_is_near(name):
    """The file rounds in more places than eval mode without a target does, and feeds a tipped tie back."""
    q, inputs = graphs.quantized(graphs.OPERATIONS[name], 1, samples=64)
    assert export(q, "op.tflite", check=inputs).mean_lsb < 0.2


@host
@formats
@pytest.mark.parametrize(
    "name", ["conv1d", "conv2d", "max_pool2d", "avg_pool2d", "upsample", "reshape", "slice", "mean"]
)
def test_a_file_with_free_sizes_is_within_a_step_at_other_sizes(name, suffix):
    """ONNX refuses some windows, so seeds are drawn until six files have run."""
    files_run = 0
    for seed in range(12):
        q, (x,) = graphs.quantized(graphs.OPERATIONS[name], seed)
        shapes = {"input": (None,) * (x.ndim - 1) + x.shape[-1:]}
        try:
            assert export(q, f"op.{suffix}", shapes=shapes).inputs[0].shape == shapes["input"]
        except mq.Error as error:
            assert suffix == "onnx" and name.startswith(("conv", "max_pool", "avg_pool")), error
            assert "gaps between or within its windows" in str(error)
            continue
        for size in (11, 12, 13):
            assert most_steps_apart(q, f"op.{suffix}", (random(2, *[size] * (x.ndim - 2), x.shape[-1]),)) <= 1
        files_run += 1
        if files_run == 6:
            break
    assert files_run == 6


@formats
@pytest.mark.parametrize("io", ["float", "int8"])
def test_a_net_from_this_backend_exports_and_agrees_with_its_file(suffix, io):
    x, _ = few_digits(200)
    q = calibrated(small_net(), x, mq.Config("int4/channel", "uint4", overrides={"input": {"activations": "uint3"}}))
    before = mq.state_dict(q)
    report = export(q, f"net.{suffix}", check=3 * x, io=io)
    assert (report.samples, report.changed, report.bytes) == (200, 0, Path(f"net.{suffix}").stat().st_size)
    assert report.identical > 0.99
    assert q.training and all(np.array_equal(value, before[name]) for name, value in mq.state_dict(q).items())
    (start,), (end,), program = report.inputs, report.outputs, mq.convert(q)
    assert (start.name, start.shape, end.name, end.shape) == ("input", (None, 8, 8, 1), "output", (None, 10))
    if io == "int8":  # codes beyond the input's own range are clipped to it
        assert (start.dtype, start.zero_point, start.scale) == ("int8", -128, program.inputs[0].scale)
        codes = np.random.default_rng(0).integers(0, 12, x.shape)
        (y,) = from_file(f"net.{suffix}", (codes - 128).astype(np.int8))
        assert np.mean(y.astype(int) + 128 == program.run(np.minimum(codes, 7))) > 0.99


@host
@formats
def test_inputs_that_are_all_ties_round_as_in_predict(suffix):
    """Bytes normalised to -1..1 lie halfway between codes, where x / scale and x * (1 / scale) part."""
    x = ((np.arange(256, dtype=np.float32) - 127.5) / np.float32(127.5))[:, None]
    q = calibrated(model(lambda self, x: x[:, None]), [x], mq.Config(activations="uint8/minmax"))
    export(q, f"ties.{suffix}")
    assert most_steps_apart(q, f"ties.{suffix}", (x,)) == 0


def optimized_ops(path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "optimized.onnx", 3
    onnxruntime.InferenceSession(path, options)
    return Counter(node.op_type for node in onnx.load("optimized.onnx").graph.node)


@host
@pytest.mark.parametrize("config", CONFIGS[:6], ids=lambda config: config.weights)
def test_onnx_runtime_leaves_no_layer_in_float(config):
    layers = [nn.Conv2d(2, 4, 3, padding="same"), nn.BatchNorm(4), nn.ReLU6(), nn.Conv2d(4, 4, 3, groups=4)]
    rows = graphs.Lambda(lambda x: x[:, 0])
    net = nn.Sequential(*layers, rows, nn.Conv1d(4, 6, 2), nn.ReLU(), nn.Linear(6, 4), nn.Flatten(), nn.Linear(12, 3))
    export(calibrated(net, random(16, 6, 6, 2), config), "net.onnx")
    onnx.checker.check_model("net.onnx", full_check=True)
    found = optimized_ops("net.onnx")
    assert (found["QLinearConv"], found["QGemm"]) == (3, 2)
    assert not any("Conv" in op or "Gemm" in op or "MatMul" in op for op in set(found) - {"QLinearConv", "QGemm"})


@host
def test_no_onnx_weight_can_saturate_a_cpu_without_vnni():
    """Its kernels add two products of a uint8 and an int8 in 16 bits."""
    for spec in ("int8", "int8/full", "int7/full", "int4", "dorefa7"):
        export(calibrated(with_state(nn.Linear(64, 2), {"weight": [1, -1]}), span(0, 1, 64), mq.Config(spec)), "w.onnx")
        (weight,) = (x for x in onnx.load("w.onnx").graph.initializer if list(x.dims) == [64, 2])
        codes = onnx.numpy_helper.to_array(weight)
        assert codes.dtype == np.uint8 or 2 * 255 * np.abs(codes.astype(int)).max() < 2**15


@host
def test_a_tflite_file_keeps_to_the_int8_spec():
    q, _ = graphs.quantized(lambda g: graphs.net(g, recurrent=False), 0, mq.Config("int4/channel", "uint8"))
    mq.export(q, "net.tflite", io="int8")
    content = Path("net.tflite").read_bytes()
    file = schema.ModelT.InitFromPackedBuf(content)
    (graph,), kinds, ops = file.subgraphs, schema.TensorType, schema.BuiltinOperator
    assert {tensor.type for tensor in graph.tensors} <= {kinds.INT8, kinds.INT4, kinds.INT32}
    layers = {ops.CONV_2D: 0, ops.DEPTHWISE_CONV_2D: 3, ops.FULLY_CONNECTED: 0}
    used = [(file.operatorCodes[operator.opcodeIndex].builtinCode, operator) for operator in graph.operators]
    assert layers.keys() <= {code for code, _ in used}
    for code, operator in used:
        if code in layers:
            x, weight, bias = (graph.tensors[index].quantization for index in operator.inputs)
            assert not weight.zeroPoint.any() and not bias.zeroPoint.any()
            assert len(weight.scale) == 1 or weight.quantizedDimension == layers[code]
            np.testing.assert_array_equal(bias.scale, x.scale * weight.scale)
    packed = schema.Model.GetRootAs(content)
    start = np.frombuffer(content, np.uint8).ctypes.data
    offsets = [packed.Buffers(i).DataAsNumpy().ctypes.data - start for i in range(1, packed.BuffersLength())]
    assert offsets and not any(offset % 16 for offset in offsets)


@host
@formats
@pytest.mark.parametrize(
    ("size", "spec", "most"),
    [
        (512, "int8/channel", 280_000),
        (512, "int4/channel", 150_000),
        (1024, "int8/channel", 0.28 * 2**22),
        (1024, "int4/channel", 0.16 * 2**22),
    ],
)
def test_files_are_small(size, spec, most, suffix):
    q = calibrated(nn.Linear(size, size, bias=False), random(64, size), mq.Config(spec))
    report = export(q, f"net.{suffix}")
    assert report.bytes < most
    assert report.identical > 0.999


def attention(self, tokens):
    x = self.norm(self.embed(tokens))
    scores = x @ ops.transpose(self.keys(x), (0, 2, 1)) / 3
    weights = ops.softmax(ops.where(scores > 1.2345, -1e9, scores))
    return ops.log_softmax(self.head(ops.gelu(weights @ x)))


@host
@pytest.mark.parametrize(
    "config",
    [
        mq.Config("float", "float"),
        mq.Config("int4/group4", "float"),
        mq.Config("uint4/group3", "uint8"),
        mq.Config("int8/group4", "int8/token/dynamic"),
        mq.Config("int8/channel", "uint8/dynamic"),
        mq.Config("int8/channel", "uint6/dynamic/pow2"),
        mq.Config("float", "uint8"),
        mq.Config("int8/channel", "uint8/channel"),
        mq.Config(overrides={"1": "float", "keys": {"weights": "float"}}),
    ],
    ids=lambda config: f"{config.weights},{config.activations}",
)
def test_onnx_has_float_islands_groups_and_dynamic_ranges(config):
    members = {"embed": nn.Embedding(9, 8), "norm": nn.LayerNorm(8), "keys": nn.Linear(8, 8), "head": nn.Linear(8, 3)}
    members["1"], tokens = nn.ReLU(), np.random.default_rng(0).integers(9, size=(32, 5))
    layers = [
        nn.Conv2d(2, 8, 3),
        nn.BatchNorm(8),
        nn.ReLU6(),
        nn.AvgPool2d(3, stride=1),
        nn.Flatten(),
        nn.Linear(32, 32),
    ]
    last = graphs.Lambda(lambda x, lstm: lstm(ops.reshape(x, (-1, 4, 8)))[0], nn.LSTM(8, 4))
    nets = [(nn.Sequential(*layers, last), random(32, 6, 6, 2)), (model(attention, **members), tokens)]
    for net, x in nets:
        names = {row["name"] for row in mq.summary(mq.trace(net, x)).rows}
        overrides = {name: value for name, value in (config.overrides or {}).items() if name in names}
        q = calibrated(net, x, mq.Config(config.weights, config.activations, overrides=overrides))
        export(q, "net.onnx", check=x)
        expected = mq.predict(q, x)
        assert np.mean(np.abs(from_file("net.onnx", x)[0] - expected) < 1e-5 * np.ptp(expected)) > 0.98


@host
def test_grouped_weights_are_blocked_and_packed():
    export(calibrated(nn.Linear(70, 4), random(8, 70), mq.Config("int4/group32", "float")), "net.onnx")
    graph = onnx.load("net.onnx").graph
    assert [x.i for node in graph.node for x in node.attribute if x.name == "block_size"] == [32]
    assert [len(x.raw_data) for x in graph.initializer if x.data_type == onnx.TensorProto.INT4] == [140]


@host
def test_binary_activations_in_onnx_are_within_a_step():
    net = nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 8), nn.Linear(8, 3))
    q = calibrated(net, random(64, 4), mq.Config("binary", "binary"))
    assert export(q, "net.onnx", check=random(64, 4)).max_lsb <= 1


@host
@pytest.mark.parametrize(
    ("net", "settings", "phrases"),
    [
        (lambda: nn.Linear(4, 2), {"weights": "float"}, ["'linear' has float weights", '{"weights": "int8/channel"}']),
        (lambda: nn.Linear(4, 2), {"weights": "int4/group2"}, ["'linear' has a scale for each group"]),
        (lambda: nn.Linear(4, 2), {"weights": "int12"}, ["'linear'", "-127 to 127", '"int8/channel"']),
        (lambda: nn.Linear(4, 2), {"activations": "uint16"}, ["'input'", "more than 8 bits", '"uint8"']),
        (lambda: graphs.Lambda(mq.quant.binary), {}, ["'binary'", "nn.Quantizer"]),
        (lambda: graphs.Lambda(ops.softmax), {"overrides": {"softmax": {"activations": "uint8"}}}, ["1/256"]),
    ],
)
def test_what_tflite_cannot_express_is_refused_and_an_older_file_stays(net, settings, phrases):
    Path("net.tflite").write_text("older")
    with refused(ValueError, *phrases):
        mq.export(calibrated(net(), random(8, 3, 4), mq.Config(**settings)), "net.tflite")
    assert [path.read_text() for path in Path().iterdir()] == ["older"]


@host
@formats
def test_bad_arguments_are_refused_and_write_nothing(suffix, monkeypatch):
    q, path = calibrated(nn.Linear(4, 2), random(8, 4)), f"net.{suffix}"
    for kind, options, phrases in [
        (ValueError, {"io": "int4"}, ["'int4'"]),
        (ValueError, {"shapes": {"x": (1, 4)}}, ["'x'", "'input'"]),
        (ValueError, {"shapes": {"input": (1, 0)}}, ["(1, 0)"]),
        (ValueError, {"shapes": {"input": (1, None)}}, ["'linear'", "4 features"]),
        (TypeError, {"shapes": (1, 4)}, ["dict"]),
        (ValueError, {"check": random(2, 5)}, ["(2, 5)", "(None, 4)"]),
        (ValueError, {"check": array([[0, 0, 0, np.nan]])}, ["NaN"]),
    ]:
        with refused(kind, *phrases):
            mq.export(q, path, **options)
    with refused(ValueError, "'net.pb'", ".onnx"):
        mq.export(q, "net.pb")
    with refused(OSError, "absent"):
        mq.export(q, f"absent/{path}")
    with refused(ValueError, "mq.calibrate"):
        mq.export(mq.quantize(nn.Linear(4, 2), example=random(1, 4)), path)
    monkeypatch.setitem(sys.modules, {"onnx": "onnxruntime", "tflite": "ai_edge_litert"}[suffix], None)
    with refused(ImportError, f'pip install ".[{suffix}]"'):
        mq.export(q, path)
    assert not list(Path().iterdir())


@host
@formats
def test_a_fixed_batch_and_outputs_that_repeat_export_exactly(suffix):
    q = calibrated(model(lambda self, x: {"a": x, "b": self.output(x), "c": x}, output=nn.Linear(4, 2)), random(8, 4))
    report = export(q, f"net.{suffix}", check=random(7, 4), shapes={"input": (3, 4)}, io="int8")
    assert [(x.name, x.shape) for x in report.outputs] == [
        ("output", (3, 4)),
        ("output_1", (3, 2)),
        ("output_2", (3, 4)),
    ]
    assert (report.samples, report.max_lsb) == (7, 0)


@host
def test_a_wrong_file_gets_a_warning_that_names_the_node(monkeypatch):
    right = tflite_layers._codes
    monkeypatch.setattr(
        tflite_layers, "_codes", lambda writer, step: right(writer, step) // (2 if step.name == "1" else 1)
    )
    q = calibrated(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 3)), random(64, 4))
    with pytest.warns(UserWarning, match="first node that differs is '1'"):
        report = mq.export(q, "net.tflite")
    assert not report.agrees and report.max_lsb > 10


@formats
def test_export_warns_of_a_delay(suffix):
    with pytest.warns(UserWarning, match="delay"):
        mq.export(calibrated(nn.Linear(2, 2), random(8, 2), mq.Config(delay=5)), f"net.{suffix}")


@host
@formats
def test_a_dead_layer_exports(suffix):
    net = with_state(nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 2)), {"0.bias": -100, "2.bias": [1, -2]})
    export(calibrated(net, random(8, 6)), f"net.{suffix}")
    np.testing.assert_allclose(from_file(f"net.{suffix}", 500 * random(8, 6))[0], [[1, -2]] * 8, atol=3 / 255)


@host
@pytest.mark.parametrize(("first_bias", "weights"), [(-100, "int8/channel"), (-100, "int4/channel"), (1, "int4")])
@pytest.mark.parametrize("last_bias", [0, 2, 1e7])
def test_tflite_layers_stay_within_what_every_xnnpack_kernel_takes(first_bias, weights, last_bias):
    """Read from the file, since only CPUs with VNNI run the kernels that hold 16 times a 4-bit layer's sum."""
    net = nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 2))
    with_state(net, {"0.bias": first_bias, "2.bias": [0, last_bias]})
    export(calibrated(net, random(8, 6), mq.Config(weights)), "net.tflite")
    file = schema.ModelT.InitFromPackedBuf(Path("net.tflite").read_bytes())
    (graph,) = file.subgraphs
    layers = [[graph.tensors[i] for i in (*op.inputs, *op.outputs)] for op in graph.operators if len(op.inputs) == 3]
    assert len(layers) == 2
    for x, weight, bias, y in layers:
        multipliers = x.quantization.scale * weight.quantization.scale / y.quantization.scale
        assert multipliers.min() >= 2.0**-32 and multipliers.max() < 256
        if weight.type == schema.TensorType.INT4:
            most_bias = np.abs(file.buffers[bias.buffer].data.view("<i4").astype(int)).max()
            assert 16 * (most_bias + 255 * 7 * weight.shape[1]) < 2**31


@host
def test_tflite_takes_a_huge_slice_end_and_refuses_empty_or_dead_values():
    x = span(1, 2, 3)
    assert export(calibrated(graphs.Lambda(lambda x: x[:, 1 : sys.maxsize]), x), "net.tflite").outputs[0].shape == (
        None,
        2,
    )
    with refused(ValueError, "'slice' has no values"):
        mq.export(calibrated(graphs.Lambda(lambda x: ops.concat([x[:, :0], x])), x), "net.tflite")
    dead = graphs.Lambda(lambda x: ops.relu(-x - x[:, :1]))
    with refused(ValueError, "'subtract'", "uint8/fixed(0,1)"):
        mq.export(calibrated(dead, x), "net.tflite")


@pytest.mark.parametrize("rule", ["last", "last/full", pytest.param("learned", marks=pytest.mark.trains)])
def test_the_files_hold_the_very_scale_and_codes(rule):
    weight, x = array([[-1.4], [-0.55], [0.25], [0.65]]), span(0, 1, 4)
    q = calibrated(with_state(nn.Linear(4, 1), {"weight": weight}), x, mq.Config(f"int4/{rule}"))
    scale, codes = {"last/full": (0.175, [-8, -3, 1, 4])}.get(rule, (0.2, [-7, -3, 1, 3]))
    if rule == "learned":
        mq.fit(q, (x, x[:, :1]), epochs=3, lr=0.02, loss=ops.mse, progress=False)
        state = mq.state_dict(q)
        scale = state["linear.weight_quant.step"]
        codes = np.clip(np.rint(state["weight"][:, 0] / scale), -7, 7).tolist()
    (step,) = mq.convert(q).steps
    assert step.arrays["weight"].ravel().tolist() == codes
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(mq.export(q, "q.onnx").path).graph.initializer}
    assert [x.astype(int).ravel().tolist() for x in stored.values() if x.shape == (4, 1)] == [codes]
    assert any(x.shape == () and x == pytest.approx(scale, rel=1e-7) for x in stored.values())
    file = schema.ModelT.InitFromPackedBuf(Path(mq.export(q, "q.tflite").path).read_bytes())
    (tensor,) = (x for x in file.subgraphs[0].tensors if list(x.shape) == [1, 4] and x.buffer)
    data = file.buffers[tensor.buffer].data.view(np.int8)
    assert (data if len(data) == 4 else np.stack([data << 4 >> 4, data >> 4], 1).ravel()).tolist() == codes
    assert tensor.quantization.scale.item() == pytest.approx(scale, rel=1e-7)


def test_sums_of_large_products_do_not_saturate():
    q = calibrated(with_state(nn.Linear(64, 1), {"weight": 1}), array([[0] * 64, [1] * 64]))
    assert_near(q, np.ones((1, 64)), [[64]])


@pytest.mark.trains
@pytest.mark.slow
def test_a_depthwise_net_keeps_its_accuracy_after_a_few_steps():
    def block(*sizes, **options):
        return nn.Conv2d(*sizes, **options), nn.BatchNorm(sizes[1]), nn.ReLU6()

    (x, y), (x_test, y_test) = mq.datasets.digits()
    blocks = *block(1, 8, 1), *block(8, 8, 3, stride=2, padding="same", groups=8), *block(8, 8, 1)
    net = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(128, 10))
    mq.fit(net, (x, y), epochs=4, lr=0.02, progress=False)
    q = mq.quantize(net, example=x)
    mq.fit(q, (x[:1280], y[:1280]), progress=False)
    accuracy = mq.evaluate(q, (x_test, y_test))["accuracy"]
    assert accuracy > 0.9
    for suffix in FORMATS:
        (scores,) = from_file(mq.export(q, f"net.{suffix}").path, x_test)
        assert abs(np.mean(scores.argmax(1) == y_test) - accuracy) <= 0.01
