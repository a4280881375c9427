"""Each target's arithmetic and limits, against its real runtime."""

import functools
import importlib
import json
import runpy
import warnings
from pathlib import Path

import numpy as np
import plain_integers
import pytest
from ai_edge_litert.interpreter import Interpreter
from helpers import FRAMEWORKS, ROOT, array, calibrated, few_digits, model, random, refused, small_net, with_state
from hypothesis import given, settings
from hypothesis import strategies as st
from micro_tensors import differing_steps
from node_by_node import float_slack, in_simulation, steps_off
from odd_graphs import odd_graph
from tflite_micro import runtime as micro

import multiquant as mq
from multiquant import nn, ops
from multiquant._base import trees
from multiquant.cli import main
from multiquant.conformance import graphs
from multiquant.integer.arithmetics.kernels import KERNELS
from multiquant.ir.operations import OPERATIONS
from multiquant.targets.catalog import TARGETS, Support

host = pytest.mark.only("numpy")
FROZEN = ROOT / "tests/frozen"
# 7-bit weights, since the tests may run on a CPU without VNNI.
SPECS = [("int7/channel", "uint8"), ("int4/channel", "uint4"), ("int7/pow2", "int8/pow2"), ("ternary/channel", "int5")]
NOT_ON_MICRO = ("cumsum", "cumsum of whole numbers", "normalize", "group_norm", "divide")
ON_COMPUTERS = ("onnxruntime", "litert", "openvino")
# On ONNX Runtime, the manual promises the same bits only for two computed tensors.
WITH_CONSTANTS = [("onnxruntime", "add a constant"), ("onnxruntime", "multiply by a constant")]


def export(q, **options):
    target = TARGETS[options.get("target") or q._graph.target]
    with warnings.catch_warnings(action="ignore", category=mq.AccuracyWarning):
        return mq.export(q, f"net.{target.format}", **options)


def on_micro(path, *inputs):
    """A file's outputs, with TFLite Micro used as its own docs say."""
    interpreter, rows = micro.Interpreter.from_file(path, arena_size=2**22), []
    count = len(Interpreter(path).get_output_details())
    for sample in zip(*inputs, strict=True):
        for index, x in enumerate(sample):
            interpreter.set_input(x[None].astype(np.int32 if x.dtype == np.int64 else x.dtype), index)
        interpreter.invoke()
        rows.append([interpreter.get_output(index).copy() for index in range(count)])
    return [np.concatenate(parts) for parts in zip(*rows, strict=True)]


def assert_same_on_micro(q, *inputs):
    np.testing.assert_equal(on_micro(export(q).path, *inputs), trees.leaves(mq.predict(q, inputs)))


def supports(q):
    target = TARGETS[q._graph.target]
    return {target.ops[node.op] for node in q._graph.nodes}


def taken_by(*targets):
    return [(name, x) for x in targets for name in graphs.OPERATIONS if name not in NOT_ON_MICRO or x in ON_COMPUTERS]


@host
@pytest.mark.parametrize("target", ["tflite-micro", "ethos-u"])
@pytest.mark.parametrize("name", NOT_ON_MICRO)
def test_what_micro_lacks_is_refused_with_a_target_that_has_it(name, target):
    with refused(ValueError, name.split()[0], "'c'"):
        graphs.quantized(graphs.OPERATIONS[name], 0, mq.Config(target=target))


@host
@pytest.mark.parametrize("name", [name for name, _ in taken_by("tflite-micro")])
def test_each_operation_has_the_bits_of_tflite_micro(name):
    for seed, specs in enumerate([*SPECS, ("int8/channel", "int16")]):
        try:
            q, inputs = graphs.quantized(graphs.OPERATIONS[name], seed, mq.Config(*specs, target="tflite-micro"), 4)
        except mq.Error as error:
            assert specs[1] == "int16" and "only for up to 8 bits" in str(error)
            continue
        np.testing.assert_equal(on_micro(export(q, check=inputs).path, *inputs), trees.leaves(mq.predict(q, inputs)))


@host
@pytest.mark.parametrize(("name", "target"), taken_by(*ON_COMPUTERS))
def test_each_operation_is_as_near_as_the_table_says(name, target):
    for seed, specs in enumerate(SPECS[: 1 if target == "openvino" else 3]):
        q, inputs = graphs.quantized(graphs.OPERATIONS[name], seed, mq.Config(*specs, target=target), 4)
        is_near = bool({Support.NEAR, Support.ISLAND} & supports(q)) or (target, name) in WITH_CONSTANTS
        report = export(q, check=inputs)
        assert report.mean_lsb < 0.2 if Support.LOOSE in supports(q) else report.max_lsb <= is_near, specs


@host
@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, _ in taken_by("ethos-u") if name != "power"])  # that is a square
def test_vela_leaves_to_the_cpu_what_the_table_says(name):
    q, inputs = graphs.quantized(graphs.OPERATIONS[name], 1, mq.Config("int4/channel", target="ethos-u"), 2)
    report = export(q, check=inputs, io="int8")
    assert report.identical == 1 and "The NPU itself has not been run" in report.notes[-1]
    if Support.SOME not in supports(q):
        assert ("left no operator" in report.notes[-1]) == supports(q).isdisjoint((Support.CPU, Support.NEAR_ON_CPU))


@host
@pytest.mark.parametrize("activations", ["uint8", "int16"])
@pytest.mark.parametrize("function", ["sigmoid", "tanh", "hardswish", "silu", "abs", "leaky_relu", "softmax"])
@settings(max_examples=5)
@given(st.floats(-3, 2.5), st.floats(0, 1))
def test_micro_gives_a_functions_table_for_every_code_at_any_scale(function, activations, exponent, share):
    x = np.float32(np.linspace(-share, 1 - share, 2**16 if activations == "int16" else 2**9) * 10**exponent)
    x = np.random.default_rng(0).permutation(x).reshape(1, -1, 8)
    q = calibrated(graphs.Lambda(getattr(ops, function)), x, mq.Config(activations=activations, target="tflite-micro"))
    assert export(q, check=x).identical == 1


@host
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_odd_graphs_have_micros_bits_and_stay_near_the_simulation():
    exported = 0
    for seed in range(40):
        try:
            graph = odd_graph(seed, "tflite-micro")
            report = export(graph.model, check=graph.inputs)
        except mq.Error as error:
            assert any(cause in str(error) for cause in ("all but no range", "needs the op", "in steps of")), seed
            continue
        q, program, exported = graph.model, mq.convert(graph.model), exported + 1
        assert report.identical == 1, seed
        slack = float_slack(q, program, graph.inputs)
        dtypes = {step.node: program.values[step.outputs[0]].dtype for step in program.steps}
        for node, steps in steps_off(program, in_simulation(q, graph.inputs)).items():
            assert steps <= (2 + slack.get(node, 0)) * (16 if dtypes[node] == "int16" else 1), (seed, node)
    assert exported >= 30


@functools.cache
def mixtures():
    wide = {"activations": "int16", "overrides": {"resize": {"activations": "uint8"}}}
    configs = [mq.Config(target=name) for name in ("onnxruntime", "litert", "tflite-micro")]
    found = [graphs.quantized(graphs.mixture, 3, x, 2) for x in (*configs, mq.Config(**wide, target="tflite-micro"))]
    return found + [
        graphs.quantized(graphs.OPERATIONS[name], 1, configs[2], 2)
        for name in ("prelu", "lstm", "gru", "layer_norm", "attention", "matmul")
    ]


@host
def test_the_manual_defines_each_kind_of_step():
    kinds = set()
    for q, inputs in mixtures():
        program = mq.convert(q)
        ports = zip(inputs, program.inputs, strict=True)
        codes = [np.int64(np.clip(np.rint(x / at.scale) + at.zero_point, at.qmin, at.qmax)) for x, at in ports]
        expected = plain_integers.run(program, *codes)
        assert [y.tolist() for y in trees.leaves(program.run(*codes))] == [
            expected[name].tolist() for name in program._program.outputs
        ]
        kinds |= {(step.op, step.attrs.get("rounding")) for step in program.steps}
    assert KERNELS.keys() <= kinds


@host
def test_each_target_has_an_answer_for_each_op_and_the_manual_has_its_table():
    never = {name for name in OPERATIONS if hasattr(mq.quant, name)}
    assert TARGETS["onnxruntime"].ops.keys() == OPERATIONS.keys() - never, "see step 5 of Adding an op"
    table = runpy.run_path(str(ROOT / "docs/target_table.py"))["table"]()
    assert table in (ROOT / "docs/targets.md").read_text(), "paste what docs/target_table.py prints"


@pytest.mark.parametrize("specs", [("int8/channel", "uint8"), ("int4/channel", "uint4")])
def test_a_net_from_this_backend_has_micros_tensors_layer_by_layer(specs):
    x, _ = few_digits(32)
    q = calibrated(small_net(), x, mq.Config(*specs, target="tflite-micro"))
    assert_same_on_micro(q, 1.5 * x)
    assert differing_steps(q, export(q, check=x[:1], io="int8").path, x[:4]) == ([], len(mq.convert(q).steps))


@pytest.mark.trains
def test_a_model_trains_for_its_target_and_keeps_it_in_a_checkpoint():
    x, y = few_digits(64)
    q = mq.quantize(small_net(), mq.Config("int7/channel", target="onnxruntime"), example=x)
    history = mq.fit(q, (x, y), epochs=3, lr=0.01, progress=False)
    assert history["loss"][-1] < history["loss"][0]
    mq.save(q, "net.safetensors")
    report = export(mq.load("net.safetensors"), check=x)
    assert (report.target, report.identical) == ("onnxruntime", 1)
    with refused(ValueError, "its target is 'onnxruntime'", "None"):
        mq.load("net.safetensors", into=mq.quantize(small_net(), mq.Config("int7/channel"), example=x))


def test_the_frozen_checkpoint_with_a_target_predicts_its_recorded_bits():
    recorded = np.load(FROZEN / "version3.npz")
    outputs = mq.predict(mq.load(FROZEN / "version3.safetensors"), recorded["x"])
    np.testing.assert_equal(list(outputs), [recorded[f"y{index}"] for index in range(3)])


@host
def test_test_vectors_name_their_arithmetic_and_follow_the_manual():
    np.save("x.npy", np.load(FROZEN / "version3.npz")["x"][:1])
    assert main(["run", str(FROZEN / "version3.safetensors"), "x.npy", "-o", "y.npz", "--record", "now.npz"]) == 0
    for path in (FROZEN / "vectors2.npz", "now.npz"):
        file = np.load(path)
        manifest = json.loads(file["manifest"].item())
        assert (file["format_version"], manifest["arithmetic"]) == (2, "tflite-micro")
        for index, step in enumerate(manifest["steps"]):
            arrays = {name: file[f"{index}/{name}"] for name in step["arrays"]}
            codes = [plain_integers.whole(file[f"{index}/input_{i}"]) for i in range(len(step["inputs"]))]
            (y,), _ = plain_integers.run_step(step["op"], step["attrs"], arrays, codes)
            assert np.asarray(y).tolist() == file[f"{index}/output_0"].tolist()


@pytest.mark.parametrize("target", ["onnxruntime", "litert", "tflite-micro"])
def test_inputs_that_are_all_ties_round_as_the_runtime_does(target):
    x = ((np.arange(256, dtype=np.float32) - 127.5) / np.float32(127.5))[None]
    q = calibrated(model(lambda self, x: x[:, None]), x, mq.Config(target=target))
    np.testing.assert_array_equal(mq.predict(q, x), mq.convert(q)(x))
    assert export(q, check=x).identical == 1


@host
def test_a_4_bit_dense_layer_and_a_long_concat_load_on_micro():
    x = random(8, 8)
    assert_same_on_micro(calibrated(nn.Linear(8, 4), x, mq.Config("int4/channel", target="tflite-micro")), x)
    for count in (12, 101):
        joining = graphs.Lambda(lambda x, count=count: ops.concat([x[:, i % 8 :] for i in range(count)]))
        assert_same_on_micro(calibrated(joining, x, mq.Config(target="tflite-micro")), x)


@pytest.mark.parametrize("activations", ["uint8", "int16"])
def test_a_tensor_is_broadcast_to_a_constant_on_micro(activations):
    x, rows = random(4, 1, 3), random(5, 3, seed=1)
    net = graphs.Lambda(lambda x: (x + rows, ops.zeros_like(x[:, 0, :1]) + rows[0], x[:, :, :1] * np.full(4, 2, "f")))
    q = calibrated(net, x, mq.Config(activations=activations, target="tflite-micro"))
    assert_same_on_micro(q, x)
    formulas = x + rows, np.tile(rows[0], (4, 1)), np.repeat(2 * x[:, :, :1], 4, 2)
    for y, expected in zip(mq.predict(q, x), formulas, strict=True):
        np.testing.assert_allclose(y, expected, atol=0.04, strict=True)


@host
def test_a_range_that_a_kernel_cannot_take_gives_a_warning_and_passes():
    net = nn.Sequential(with_state(nn.Linear(3, 4), {"weight": 0.0, "bias": 0.0}), graphs.Lambda(ops.sigmoid))
    q = calibrated(net, x := random(64, 3), mq.Config(activations="int16", target="tflite-micro"))
    with pytest.warns(UserWarning, match="runs the float simulation"):
        mq.predict(q, x)
    mq.load_state_dict(q, mq.state_dict(q) | {"0.weight": random(3, 4)})
    assert_same_on_micro(mq.calibrate(q, x), x)


@host
def test_onnx_runtime_pads_16_bit_codes_and_micro_refuses_to_transpose_indices():
    q, inputs = graphs.quantized(graphs.OPERATIONS["pad"], 0, mq.Config(activations="int16", target="onnxruntime"))
    assert export(q, check=inputs).identical == 1
    net = graphs.Lambda(lambda x, table: table(ops.transpose(x, (0, 2, 1))), nn.Embedding(5, 2))
    with refused(ValueError, "'transpose' reorders the axes of whole numbers"):
        export(calibrated(net, np.ones((1, 2, 3), int), mq.Config(target="tflite-micro")))


@host
def test_five_axes_are_sliced_and_rolled_on_micro():
    x, cutting = random(2, 3, 4, 5, 6), graphs.Lambda(lambda x: (x[:, 1:, -1, ::2, None, :3], ops.roll(x, 2, 3)))
    assert_same_on_micro(calibrated(cutting, x, mq.Config(target="tflite-micro")), x)


@host
@pytest.mark.filterwarnings("ignore::multiquant.AccuracyWarning")
@pytest.mark.parametrize("target", [None, "litert", "tflite-micro"])
def test_2_bit_channels_of_very_different_sizes_keep_their_values_in_tflite(target):
    weight, x = random(6, 6) * np.geomspace(1e-6, 10, 6), np.float32(0.001 * (1 + 0.3 * random(64, 6, seed=1)))
    q = calibrated(with_state(nn.Linear(6, 6), {"weight": weight}), x, mq.Config("int2/channel", target=target))
    assert mq.export(q, "net.tflite", check=x).max_lsb <= (target is None)
    (step,) = mq.convert(q).outputs
    np.testing.assert_allclose(mq.predict(q, x), in_simulation(q, (x,))["linear"], atol=1.01 * step.scale)


@host
@pytest.mark.parametrize("target", ["litert", "tflite-micro"])
def test_widths_can_be_mixed(target):
    wide, x = {"activations": "int16"}, random(16, 5)
    net = nn.Sequential(
        nn.Linear(5, 6), nn.Linear(6, 6), graphs.Lambda(ops.gelu), nn.Linear(6, 3), graphs.Lambda(ops.tanh)
    )
    q = calibrated(net, x, mq.Config(overrides={"0": wide, "1": wide, "3": wide}, target=target))
    assert export(q, check=x).max_lsb <= (target == "litert")
    np.testing.assert_allclose(mq.predict(q, x), mq.predict(net, x), atol=0.03)


@host
def test_a_target_places_the_quantizers_that_its_kernels_need():
    net = graphs.Lambda(lambda x: (ops.sigmoid(x), ops.tanh(x), ops.softmax(x), -x))
    for activations, expected in {
        "int8": [(1 / 256, 0, 255), (1 / 128, -128, 127), (1 / 256, 0, 255)],
        "uint16": [(1 / 32768, -32768, 32767)] * 3,
    }.items():
        *fixed, free = mq.convert(
            calibrated(net, random(8, 4), mq.Config(activations=activations, target="litert"))
        ).outputs
        assert [(x.scale, x.qmin, x.qmax) for x in fixed] == expected
        assert (free.zero_point, free.qmin) == (0, expected[1][1])


@pytest.mark.parametrize(
    ("net", "settings", "phrases"),
    [
        (lambda: nn.GroupNorm(2, 4), {}, ["'group_norm' needs the op group_norm", "'litert'"]),
        (lambda: nn.Linear(4, 2), {"weights": "float"}, ["'linear' has float weights"]),
        (lambda: nn.Linear(4, 2), {"weights": "int4/group2"}, ["'int4/group2' weights", '"int4/channel"']),
        (lambda: nn.Linear(4, 2), {"weights": "uint8"}, ["'uint8' weights"]),
        (lambda: nn.Linear(4, 2), {"activations": "uint8/dynamic"}, ["'input' has 'uint8/dynamic' activations"]),
        (lambda: nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 2)), {"activations": "binary"}, ["'binary' activations"]),
        (lambda: nn.Linear(4, 2), {"overrides": {"linear": {"activations": "float"}}}, ["'linear' has a float output"]),
        (lambda: graphs.Lambda(ops.gelu), {"activations": "int16"}, ['{"gelu": {"activations": "uint8"}}']),
        (lambda: graphs.Lambda(lambda x: x / ops.max(x, 1, keepdims=True)), {}, ["'divide'", "'c' or 'litert'"]),
        (lambda: graphs.Lambda(lambda x: ops.mean(ops.upsample(x, 2**15), 1)), {"activations": "int16"}, ["int32"]),
        (lambda: graphs.Lambda(ops.softmax), {"overrides": {"softmax": {"activations": "uint8"}}}, ["1/256"]),
    ],
)
def test_quantize_refuses_what_the_target_cannot_run(net, settings, phrases):
    with refused(ValueError, "The target 'tflite-micro' cannot run this model", *phrases):
        mq.quantize(net(), mq.Config(**settings, target="tflite-micro"), example=random(1, 3, 4))


@host
def test_another_target_changes_the_arithmetic_but_not_the_quantizers():
    x, _ = few_digits(64)
    q = calibrated(small_net(), x, mq.Config("int4/channel", "uint4"))
    with pytest.warns(UserWarning, match="not exactly those of mq.predict"):
        program = mq.convert(q, target="tflite-micro")
    assert (program.arithmetic, program.outputs) == ("tflite-micro", mq.convert(q).outputs)
    report = export(q, check=x, target="tflite-micro")
    assert any("not exactly those of mq.predict" in note for note in report.notes)
    np.testing.assert_array_equal(on_micro(report.path, x)[0], program(x))
    assert report.identical == np.mean(program(x) == mq.predict(q, x))
    with refused(ValueError, "'litert' cannot run", "'uint12' activations", "int16/full"):
        mq.convert(calibrated(nn.Linear(2, 2), random(4, 2), mq.Config(activations="uint12")), target="litert")


@host
def test_targets_that_share_their_arithmetic_convert_without_a_warning():
    q = calibrated(nn.Linear(2, 2), x := random(4, 2), mq.Config(target="tflite-micro"))
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(mq.convert(q, target="ethos-u")(x), mq.predict(q, x))


@host
def test_a_target_is_checked_and_saved_with_its_config():
    assert mq.Config(target=" TFLite_Micro").target == "tflite-micro"
    with refused(ValueError, "'tflite-mirco'", "closest is 'tflite-micro'"):
        mq.Config(target="tflite-mirco")
    with refused(TypeError, "target must be a name"):
        mq.Config(target=3)
    for suffix in ("toml", "json", "yaml"):
        mq.Config(target="litert").save(f"config.{suffix}")
        assert mq.Config.load(f"config.{suffix}") == mq.Config(target="litert")
    Path("bad.toml").write_text('weights = "int8"\ntarget = "npu"\n')
    with refused(ValueError, "bad.toml", "2", "no target 'npu'"):
        mq.Config.load("bad.toml")
    with refused(ValueError, "'litert'", "mq.quantize"):
        mq.quantize_layers(nn.Linear(2, 2), mq.Config(target="litert"))


@host
def test_the_advice_of_an_accuracy_warning_suits_the_target():
    net = nn.Sequential(nn.Linear(1, 2), nn.Linear(2, 1))
    with_state(net, {"0.weight": [[1000, 1]], "0.bias": 0, "1.weight": [[0], [1]], "1.bias": 0})
    x = array(np.linspace(0, 1, 64)[:, None])
    with pytest.warns(mq.AccuracyWarning, match="overrides=") as caught:
        q = mq.calibrate(mq.quantize(net, mq.Config(target="tflite-micro"), example=x), x)
    assert "'float'" not in str(caught[0].message)
    better = calibrated(net, x, mq.Config(overrides=mq.compare(None, q, x).overrides, target="tflite-micro"))
    np.testing.assert_allclose(on_micro(export(better).path, x)[0], x, atol=0.03)


def native_convolution():
    if mq.backend() == "tensorflow":
        import keras

        return keras.Sequential([keras.Input((6, 5, 3)), keras.layers.Conv2D(2, 3, activation="relu")]), random(
            4, 6, 5, 3
        )
    layers = importlib.import_module(f"{mq.backend()}.nn")
    if mq.backend() == "torch":
        return layers.Sequential(layers.Conv2d(3, 2, 3), layers.ReLU()), random(4, 3, 6, 5)
    return layers.SequentialCell(layers.Conv2d(3, 2, 3, pad_mode="valid"), layers.ReLU()), random(4, 3, 6, 5)


@pytest.mark.only("torch", "tensorflow")
def test_a_native_gru_reaches_micro():
    x = random(4, 3, 5)
    if mq.backend() == "torch":
        gru = importlib.import_module("torch.nn").GRU(5, 4, batch_first=True)
        net = model(lambda self, x: self.gru(x)[0], gru=gru)
    else:
        keras = importlib.import_module("keras")
        net = keras.Sequential([keras.Input((3, 5)), keras.layers.GRU(4)])
    q = calibrated(net, x, mq.Config(target="tflite-micro"))
    assert_same_on_micro(q, x)
    np.testing.assert_allclose(mq.predict(q, x), mq.predict(net, x), atol=0.05)


@pytest.mark.only(*FRAMEWORKS)
def test_a_native_model_reaches_each_runtime_channels_last():
    net, x = native_convolution()
    for target in ("onnxruntime", "tflite-micro"):
        q = calibrated(net, x, mq.Config("int7/channel", target=target))
        report = export(q, check=x, layout="channels_last", names={"input": "image"})
        assert (report.inputs[0].name, report.inputs[0].shape[1:], report.identical) == ("image", (6, 5, 3), 1)
        assert report.outputs[0].shape[1:] == (4, 3, 2)
