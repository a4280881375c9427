"""`mq.load` on float ONNX files. ONNX Runtime and the node tests of the onnx package are the oracles."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from helpers import ROOT, calibrated, few_digits, random, refused, rows, small_net
from hypothesis import given
from hypothesis import strategies as st

import multiquant as mq
from multiquant.frontends.onnx import reading
from multiquant.frontends.onnx.interpreter import RULES

host = pytest.mark.only("numpy")


def written(signature, body, opset=17, path="net.onnx", **arrays):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> net {signature} {{ {body} }}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in arrays.items())
    onnx.save(model, path)
    return path


def on_runtime(path, *inputs):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)})[0]


def classifier(batch="N", **options):
    """As torch writes one: channels first, with a Reshape that has any fixed batch size in it."""
    return written(
        f"(float[{batch}, 1, 8, 8] image) => (float[{batch}, 10] scores)",
        """a = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (image, w, b)  c = Relu(a)  d = Reshape(c, flat)
        scores = Gemm <transB = 1> (d, v, e)""",
        **{"w": random(6, 1, 3, 3) / 3, "b": random(6), "v": random(10, 96) / 10, "e": random(10)},
        flat=[-1 if batch == "N" else batch, 96],
        **options,
    )


@host
@pytest.mark.slow
def test_the_node_tests_pass_or_are_refused_and_each_operator_passes_some():
    import onnx_nodes

    cases = onnx_nodes.cases()
    passed = [case for case in cases.values() if onnx_nodes.outcome(case, "case.onnx") is None]
    tested, read = ({x.op_type for case in part for x in case.model.graph.node} for part in (cases.values(), passed))
    # These have cases only with sequences as inputs, with computed places, or with sizes as the only results.
    assert tested - read <= {"ScatterND", "ReverseSequence", "SequenceInsert", "SplitToSequence", "Size"}


@pytest.mark.parametrize("batch", ["N", 1, 4])
def test_a_file_takes_any_batch_and_becomes_integers(batch):
    x, path = random(12, 1, 8, 8), classifier(batch)
    net, size = mq.load(path), 12 if batch == "N" else batch
    expected = np.concatenate([on_runtime(path, x[start : start + size]) for start in range(0, 12, size)])
    np.testing.assert_allclose(mq.predict(net, x), expected, atol=1e-5)
    q = calibrated(net, x)
    np.testing.assert_allclose(mq.convert(q)(x), expected, atol=0.03 * np.abs(expected).max())
    assert mq.export(q, "out.onnx", check=x).agrees
    assert onnx.load("out.onnx").graph.input[0].name == "image"


@pytest.mark.trains
def test_a_file_is_trained_with_quantization():
    x, y = few_digits(256)
    x = x.transpose(0, 3, 1, 2)
    q = mq.quantize(mq.load(classifier()), mq.Config("int4/channel"), example=x[:1])
    mq.fit(q, (x, y), epochs=8, batch_size=64, lr=0.02, progress=False)
    assert mq.evaluate(q, (x, y))["accuracy"] > 0.8


@host
@pytest.mark.parametrize("opset", [11, 13])
def test_decomposed_attention_and_norms_become_single_nodes_at_any_length(opset):
    path = written(
        "(float[N, T, 8] features) => (float[N, T, 8] y)",
        """x = MatMul(features, w)
        m = ReduceMean <axes = [-1]> (x)  c = Sub(x, m)  s = Pow(c, two)  v = ReduceMean <axes = [-1]> (s)
        ve = Add(v, eps)  r = Sqrt(ve)  n = Div(c, r)  g = Mul(n, gain)  h = Add(g, shift)
        q = MatMul(h, w)  k = Transpose <perm = [0, 2, 1]> (h)  qk = MatMul(q, k)  z = Div(qk, two)
        shape = Shape(z)  unknown = Reshape(z, shape)  p = Softmax <axis = 2> (unknown)  y = MatMul(p, h)""",
        opset,
        **{"two": np.float32(2), "eps": np.float32(1e-5), "gain": random(8), "shift": random(8), "w": random(8, 8)},
    )
    net = mq.load(path)
    assert {"layer_norm", "attention"} <= {row["op"] for row in rows(net).values()}
    for x in (random(2, length, 8) for length in (1, 5, 33)):
        np.testing.assert_allclose(mq.predict(net, x), on_runtime(path, x), atol=1e-4)


@host
def test_an_old_softmax_spans_all_later_axes():
    path, x = written("(float[N, 3, 4] x) => (float[N, 3, 4] y)", "y = Softmax <axis = 1> (x)", 11), random(2, 3, 4)
    np.testing.assert_allclose(mq.predict(mq.load(path), x), np.exp(x) / np.exp(x).sum((1, 2), keepdims=True), 1e-5)


@host
@given(st.sets(st.integers(0, 4), min_size=1))
def test_an_assignment_to_columns_is_read_from_a_batch_of_one(columns):
    columns, x = sorted(columns), random(3, 5)
    path = written(
        "(float[1, 5] x) => (float[1, 5] y)",
        "part = Gather <axis = 1> (x, columns)  new = Neg(part)  y = ScatterND(x, places, new)",
        columns=columns,
        places=[[[0, column] for column in columns]],
    )
    expected = x * np.where(np.isin(range(5), columns), -1, 1)
    np.testing.assert_array_equal(mq.predict(mq.load(path), x), expected)


@host
def test_only_whole_sequences_are_reversed():
    signature, x = "(float[2, 3] x) => (float[2, 3] y)", random(2, 3)
    body = "y = ReverseSequence <batch_axis = 0, time_axis = 1> (x, lengths)"
    np.testing.assert_array_equal(mq.predict(mq.load(written(signature, body, lengths=[3, 3])), x), x[:, ::-1])
    with refused(ValueError, "ReverseSequence", "less than the whole axis"):
        mq.load(written(signature, body, lengths=[3, 2]))


@host
def test_unsupported_operators_are_listed_in_one_error():
    body = "[first] a = Tan(x)  [second] b = Hardmax(a)  [third] y = Tan(b)"
    with refused(ValueError, "'Tan', at 'first'", "'third'", "'Hardmax', at 'second'"):
        mq.load(written("(float[N, 3] x) => (float[N, 3] y)", body))


@host
def test_other_files_are_told_what_they_are():
    x = random(4, 8, 8, 1)
    q = calibrated(small_net(), x)
    mq.export(q, "q.onnx", check=x), mq.export(q, "q.tflite", check=x)
    whole = Path(classifier()).read_bytes()
    for name, content, phrase in [
        ("q.onnx", None, "already quantized"),
        ("q.tflite", None, "is a TFLite file"),
        ("cut.onnx", whole[: len(whole) // 2], "cut off"),
        ("empty.onnx", b"", "no ONNX model"),
        ("pointer.onnx", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ]:
        if content is not None:
            Path(name).write_bytes(content)
        with refused(ValueError, name, phrase):
            mq.load(name)


@host
def test_external_data_is_read_only_from_the_files_own_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    x, path = random(2, 1, 8, 8), str(folder / "net.onnx")
    expected = on_runtime(classifier(), x)
    onnx.save(onnx.load("net.onnx"), path, save_as_external_data=True, location="data", size_threshold=100)
    np.testing.assert_allclose(mq.predict(mq.load(path), x), expected, atol=1e-5)
    outside = (folder / "data").rename(tmp_path / "data")
    with refused(ValueError, "'data'", "Copy that file"):
        mq.load(path)
    (folder / "data").write_bytes(outside.read_bytes()[:50])
    with refused(ValueError, "cut off"):
        mq.load(path)
    (folder / "link").symlink_to(outside)
    for location in ("../data", str(outside), "link"):
        model = onnx.load(path, load_external_data=False)
        for entry in (x for tensor in model.graph.initializer for x in tensor.external_data if x.key == "location"):
            entry.value = location
        Path(path).write_bytes(model.SerializeToString())
        with refused(ValueError, "only its own folder"):
            mq.load(path)


@host
def test_files_past_the_limits_are_refused(monkeypatch):
    body = "y = Relu(x)"
    for _ in range(9):
        body = f"y = If <then_branch = g () => (y) {{ {body} }}, else_branch = g () => (y) {{ y = Relu(x) }}> (yes)"
    with refused(ValueError, "more than 8 deep"):
        mq.load(written("(float[N, 3] x) => (float[N, 3] y)", body, yes=True))
    with Path("huge.onnx").open("wb") as file:
        file.truncate(2**31)
    with refused(ValueError, "2,147,483,648 bytes"):
        mq.load("huge.onnx")
    monkeypatch.setattr(reading, "MOST_NODES", 3)
    with refused(ValueError, "has 4 nodes"):
        mq.load(classifier())


@host
def test_a_file_that_mixes_its_samples_keeps_its_batch_size():
    path, x = written("(float[2, 3] x) => (float[2, 3] y)", "y = Softmax <axis = 0> (x)"), random(2, 3)
    with pytest.warns(UserWarning, match="only on a first axis of size 2"):
        net = mq.load(path)
    with warnings.catch_warnings(action="error"):
        np.testing.assert_allclose(mq.predict(net, x), on_runtime(path, x), atol=1e-6)
    with refused(ValueError, "(2, 3)"):
        mq.predict(net, random(4, 3))


@host
def test_the_manual_lists_each_operator():
    listed = set(re.findall(r"\w+", (ROOT / "docs/onnx-files.md").read_text()))
    assert not {op for op in RULES if onnx.defs.has(op)} - listed


@host
@pytest.mark.parametrize("statistic", ["ReduceMax(x)", "ReduceMean <axes = [0, 1]> (x)"])
def test_a_statistic_of_a_whole_batch_of_one_keeps_that_size(statistic):
    path = written("(uint8[1, 4096] u) => (float[1, 4096] y)", f"x = Cast <to = 1> (u)  s = {statistic}  y = Div(x, s)")
    with pytest.warns(UserWarning, match="only on a first axis of size 1"):
        mq.load(path)


@host
@pytest.mark.parametrize(("relation", "size"), [("Equal", 1), ("Greater", 64)])
def test_a_branch_on_the_batch_size_is_refused(relation, size):
    body = f"""s = Shape(x)  n = Gather(s, first)  c = {relation}(n, size)
    y = If <then_branch = a () => (p) {{ p = Neg(x) }}, else_branch = b () => (q) {{ q = Relu(x) }}> (c)"""
    with refused(ValueError, "another branch"):
        mq.load(written("(float[N, 4] x) => (float[N, 4] y)", body, first=0, size=size))


@host
def test_a_float_input_is_taken_for_tokens_only_if_it_is_looked_up():
    table, tokens = random(5, 3), np.array([[4, 0]])
    path = written("(float[N, 2] x) => (float[N, 2, 3] y)", "i = Cast <to = 7> (x)  y = Gather(table, i)", table=table)
    np.testing.assert_array_equal(mq.predict(mq.load(path), tokens), table[tokens])
    with refused(ValueError, "Cast to integers"):
        mq.load(written("(float[N, 2] x) => (float[N, 2] y)", "i = Cast <to = 7> (x)  y = Cast <to = 1> (i)"))


@pytest.mark.trains
def test_masks_after_a_layer_do_not_train():
    masks = {"kept": np.float32([1, 0, 1]), "hidden": np.float32([0, 0, -1e4])}
    body = "a = MatMul(x, w)  b = Mul(a, kept)  y = Add(b, hidden)"
    net, x = mq.load(written("(float[N, 4] x) => (float[N, 3] y)", body, w=random(4, 3), **masks)), random(8, 4)
    mq.fit(net, (x, np.ones(8, int)), lr=0.1, progress=False)
    assert len(mq.parameters(net)) == 1 and not mq.predict(net, x)[:, 1].any()


@host
def test_unsorted_nodes_and_bytes_that_are_moved_before_their_cast_are_read():
    body = "y = Div(f, top)  f = Cast <to = 1> (t)  t = Transpose <perm = [0, 2, 1]> (x)"
    x = np.arange(0, 240, 20, np.uint8).reshape(2, 2, 3)
    net = mq.load(written("(uint8[N, 2, 3] x) => (float[N, 3, 2] y)", body, top=np.float32(255)))
    np.testing.assert_allclose(mq.predict(net, x), x.transpose(0, 2, 1) / 255, atol=1e-6)
