"""`mq.save(packed=True)`, and the checkpoints of format version 2."""

import json
from pathlib import Path

import native_layers as native
import numpy as np
import odd_graphs
import pytest
import safetensors
import safetensors.numpy
from helpers import FRAMEWORKS, calibrated, model, random, refused, with_state
from refining import conv_net, correlated, quietly

import multiquant as mq
from multiquant import nn

X, FROZEN = correlated(16, 6, 6, 3), Path(__file__).parents[1] / "frozen"
on_numpy = pytest.mark.only("numpy")


def contents(path):
    with safetensors.safe_open(path, "numpy") as file:
        return safetensors.numpy.load_file(path), file.metadata()


def packed_twin(q, into=None):
    mq.save(q, "packed", packed=True)
    return mq.load("packed", into=into)


@pytest.mark.parametrize("name", ["version2", "version2-packed"])
def test_the_frozen_files_predict_their_recorded_bits(name):
    recorded = np.load(FROZEN / "version2.npz")
    q = mq.load(FROZEN / f"{name}.safetensors")
    np.testing.assert_array_equal(mq.predict(q, recorded["x"]), recorded["y"])


@on_numpy
def test_codes_take_their_real_width_and_only_new_content_gets_the_new_version():
    x = random(8, 100)
    q = calibrated(nn.Sequential(nn.Linear(100, 7)), x, mq.Config("int3/channel"))
    mq.save(q, "plain")
    mq.save(q, "packed", packed=True)
    mq.save(quietly(mq.refine, q, x), "refined")
    assert [contents(path)[1]["multiquant.format_version"] for path in ("plain", "packed", "refined")] == [
        "1",
        "2",
        "2",
    ]
    arrays = contents("packed")[0]
    assert arrays["0.weight_quant.codes"].nbytes == 263  # 700 codes of 3 bits
    assert sum(array.nbytes for array in arrays.values()) < 263 + 3 * 7 * 4 + 40


@on_numpy
@pytest.mark.parametrize("seed", range(24))
def test_odd_graphs_predict_the_same_bits(seed):
    graph = odd_graphs.odd_graph(seed)
    q = graph.model if seed % 4 < 2 else quietly(mq.refine, graph.model, graph.inputs)
    if not any(row["bytes"] for row in mq.summary(q).rows):
        with refused(ValueError, "no quantized weights"):
            mq.save(q, "packed", packed=True)
        return
    loaded = packed_twin(q)
    for twin in (loaded, packed_twin(loaded)):
        for found, expected in zip(*(quietly(mq.predict, x, graph.inputs) for x in (twin, q)), strict=True):
            np.testing.assert_array_equal(found, expected)


@on_numpy
@pytest.mark.parametrize("spec", ["int8/channel", "int4", "ternary/channel"])
def test_a_scale_that_a_bias_has_widened_is_kept(spec):
    values = {"0.weight": random(6, 3) * [1e-7, 2e-8, 5e-8], "0.bias": [0.01, 0.7, -0.3]}
    x = random(16, 6)
    q = calibrated(with_state(nn.Sequential(nn.Linear(6, 3)), values), x, mq.Config(spec))
    weights = [next(step.arrays["weight"] for step in mq.convert(m).steps) for m in (q, packed_twin(q))]
    assert "0.weight_quant.widened_scale" in contents("packed")[0] and weights[0].any()
    np.testing.assert_array_equal(*weights)


@pytest.mark.only(*FRAMEWORKS)
@pytest.mark.parametrize("second", ["int3/group2", "float"])
def test_tied_native_weights_are_packed_only_if_each_use_is_rounded(second):
    def build():
        net = native.subclassed(
            lambda self, x: self.c(self.b(self.a(x))), **{name: native.dense(4, 4) for name in "abc"}
        )
        native.tie(net.b, net.a)
        net(mq.tensor(x))
        return mq.quantize_layers(net, mq.Config("int4/channel", "float", overrides={"b": {"weights": second}}))

    x = random(8, 4)
    q = build()
    np.testing.assert_array_equal(mq.predict(packed_twin(q, build()), x), mq.predict(q, x))
    assert sum(name.endswith(".codes") for name in contents("packed")[0]) == (1 if second == "float" else 3)


@on_numpy
def test_a_weight_that_is_also_read_in_float_stays():
    x = random(4, 4)
    net = model(lambda self, x: self.b(self.a(x) * self.a.weight[0]), a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    q = calibrated(net, x)
    np.testing.assert_array_equal(mq.predict(packed_twin(q), x), mq.predict(q, x))
    assert "a.weight" in contents("packed")[0] and "b.weight" not in contents("packed")[0]


@on_numpy
def test_no_report_takes_the_rounded_weights_for_the_float_model():
    net = conv_net()
    q = quietly(mq.refine, mq.quantize(net, mq.Config("int4/channel"), example=X), X)
    mq.save(packed_twin(q), "again")
    loaded = mq.load("again")
    assert mq.export(loaded, "q.onnx", check=X).float_sqnr_db is None
    report = mq.compare(net, loaded, X)
    assert report.sqnr_db == pytest.approx(mq.compare(net, q, X).sqnr_db) and "packed file" in report.notes[-1]
    for call in (
        lambda: mq.compare(None, loaded, X),
        lambda: mq.refine(loaded, X),
        lambda: mq.search(loaded, X, max_bytes=999),
    ):
        with refused(ValueError, "packed file"):
            call()
    for call in (lambda: mq.calibrate(loaded, X), lambda: mq.quantize(loaded, example=X)):
        with pytest.warns(UserWarning, match="packed file"):
            call()


@on_numpy
@pytest.mark.parametrize("damage", ["codes", "shape", "variable", "scale", "quantizer"])
def test_a_damaged_file_is_refused(damage):
    mq.save(calibrated(conv_net(), X), "file", packed=True)
    arrays, metadata = contents("file")
    packed = json.loads(metadata["multiquant.packed"])
    if damage == "codes":
        arrays["6.weight_quant.codes"] = arrays["6.weight_quant.codes"][1:]
    elif damage == "scale":
        arrays["6.weight_quant.widened_scale"] = np.ones((9, 1, 1, 1), np.float32)
    elif damage == "quantizer":
        packed["other"] = packed["6.weight_quant"]
    else:
        packed["6.weight_quant"][damage] = [10**9, 10**9] if damage == "shape" else "6.bias"
    del metadata["multiquant.checksum"]
    safetensors.numpy.save_file(arrays, "file", metadata | {"multiquant.packed": json.dumps(packed)})
    with refused(ValueError, "damaged"):
        mq.load("file")


@on_numpy
def test_what_has_no_codes_is_refused_and_nothing_is_written():
    with refused(ValueError, "no quantized weights"):
        mq.save(conv_net(), "file", packed=True)
    with refused(ValueError, "mq.calibrate"):
        mq.save(mq.quantize(conv_net(), example=X), "file", packed=True)
    with refused(TypeError, "True or False"):
        mq.save(conv_net(), "file", packed="yes")
    assert not Path("file").exists()


@on_numpy
def test_layers_that_share_a_quantizer_stay_in_float():
    def build():
        mq.seed(0)
        net = nn.Sequential(*(nn.Linear(4, 4, weight_quant="int4/channel/last") for _ in range(3)))
        net[1].weight_quant = net[0].weight_quant
        return net

    x = random(4, 4)
    np.testing.assert_array_equal(mq.predict(packed_twin(build(), build()), x), mq.predict(build(), x))
