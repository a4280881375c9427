"""Attention and norms as models write them, their masks and lengths, inputs by name, and where the bits go."""

import numpy as np
import pytest
from helpers import calibrated, model, random, refused, with_state
from hypothesis import given, settings
from hypothesis import strategies as st
from native_layers import framework, subclassed

import multiquant as mq
from multiquant import nn, ops
from multiquant.backend_api import selection

MICRO = mq.Config(target="tflite-micro")


def nodes(q):
    return [node.op for node in q._graph.nodes]


def sqnr(found, expected):
    return 10 * np.log10(np.sum(np.square(expected)) / np.sum(np.square(found - expected)))


def attended(q, k, v, seen=True, bias=0.0):
    """In float64. A query that sees no key gives zeros."""
    scores = np.float64(q) @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5 + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True)) * seen
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ v


def padding(count, length):
    return np.arange(length) < np.random.default_rng(length).integers(1, length + 1, (count, 1))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 16), nn.Parameter(random(24, 16))
        self.norm, self.attention = nn.LayerNorm(16), nn.MultiheadAttention(16, 4)
        self.up, self.down, self.last = nn.Linear(16, 32), nn.Linear(32, 16), nn.RMSNorm(16)

    def forward(self, tokens, mask):
        x = self.words(tokens) + self.places[: tokens.shape[1]]
        x = x + self.attention(self.norm(x), mask=mask)
        return {"states": self.last(x + self.down(ops.gelu(self.up(x))))}


def text(count, length):
    tokens = np.random.default_rng(length).integers(50, size=(count, length))
    return {"tokens": tokens, "mask": padding(count, length).astype(np.int64)}


def states(module, batch):
    return mq.predict(module, batch)["states"]


SPELLINGS = {
    "where": lambda s, m: ops.softmax(ops.where(m, s * 0.5, -1e9), -1),
    "where, then scaled": lambda s, m: ops.softmax(ops.where(m, s, float("-inf")) / 2.0, -1),
    "a sum": lambda s, m: ops.softmax(s / 2.0 + ops.where(m, 0.0, -1e4), -1),
    "a product": lambda s, m: ops.softmax(s * 0.5 + (1.0 - ops.where(m, 1.0, 0.0)) * -1e9, -1),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_attention_that_is_written_out_is_one_node_and_hides_keys_exactly(spelling):
    def forward(self, q, k, v, mask):
        return SPELLINGS[spelling](q @ ops.transpose(k, (0, 2, 1)), mask) @ v

    (q, k, v), mask = random(3, 32, 6, 4), padding(32, 6)[:, None]
    quantized = calibrated(model(forward), (q, k, v, mask))
    assert nodes(quantized).count("attention") == 1 and "matmul" not in nodes(quantized)
    found = mq.predict(quantized, (q, k, v, mask))
    assert sqnr(found, attended(q, k, v, mask)) > 30
    other_k, other_v = (np.where(mask.swapaxes(1, 2), x, -x) for x in (k, v))
    np.testing.assert_array_equal(mq.predict(quantized, (q, other_k, other_v, mask)), found)


@pytest.mark.parametrize("config", [None, MICRO])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_query_that_sees_no_key_gets_what_the_float_model_gives_it(spelling, config):
    def forward(self, q, k, v, mask):
        return SPELLINGS[spelling](q @ ops.transpose(k, (0, 2, 1)), mask) @ v

    (q, k, v), mask = random(3, 32, 6, 4), np.arange(32).reshape(-1, 1, 1) % 2 * np.ones(6) > 0
    quantized = calibrated(model(forward), (q, k, v, mask), config)
    hidden = {"where, then scaled": 0 * v, "a sum": attended(q, k, v)}.get(spelling, v.mean(1, keepdims=True) + 0 * v)
    np.testing.assert_allclose(mq.predict(quantized, (q, k, v, mask))[::2], hidden[::2], atol=0.1)


def native_attention():
    f = framework()
    if mq.backend() == "tensorflow":
        x, mask = f.Input((None, 8), name="x"), f.Input((None,), dtype="bool", name="mask")
        y = f.layers.MultiHeadAttention(2, 4)(x, x, attention_mask=mask[:, None, :], use_causal_mask=True)
        return f.Model({"x": x, "mask": mask}, f.layers.LayerNormalization()(x + y))

    def forward(self, x, mask):
        return self.norm(x + self.attention(x, x, x, key_padding_mask=~mask)[0])

    return subclassed(forward, attention=f.nn.MultiheadAttention(8, 2, batch_first=True), norm=f.nn.LayerNorm((8,)))


@pytest.mark.trains
def test_the_frameworks_attention_is_the_same_node_with_named_inputs_at_any_length():
    net, batches = native_attention(), [{"x": random(128, n, 8), "mask": padding(128, n)} for n in (6, 1, 2, 19)]
    traced, q = mq.trace(net, batches[0]), calibrated(net, batches[0])
    assert nodes(q).count("attention") == 1 and "softmax" not in nodes(q)
    for batch in batches:
        expected = mq.predict(net, batch)
        np.testing.assert_allclose(mq.predict(traced, batch), expected, atol=1e-5)
        assert sqnr(mq.predict(q, batch), expected) > 25
        np.testing.assert_array_equal(mq.convert(q)(batch), mq.predict(q, batch))


def test_norms_that_are_written_out_are_one_node_each():
    def forward(self, x):
        centered = x - ops.mean(x, -1, keepdims=True)
        y = centered / ops.sqrt(ops.mean(centered * centered, -1, keepdims=True) + 0.25) * self.gain + self.shift
        return self.gain * (y / ops.sqrt(ops.mean(y * y, -1, keepdims=True) + 0.5))

    gain, shift, x = random(8, seed=1), random(8, seed=2), random(32, 3, 8)
    traced = mq.trace(model(forward, gain=nn.Parameter(gain), shift=nn.Parameter(shift)), x)
    assert [op for op in nodes(traced) if op not in ("input", "parameter")] == ["layer_norm", "rms_norm"]
    y = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.25) * gain + shift
    np.testing.assert_allclose(
        mq.predict(traced, x), gain * y / np.sqrt((y * y).mean(-1, keepdims=True) + 0.5), atol=1e-5
    )


@pytest.mark.parametrize("config", [None, MICRO])
@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm])
@settings(max_examples=4)
@given(eps=st.sampled_from([1e-12, 1e-5, 0.5]), width=st.sampled_from([3, 8, 768]), seed=st.integers(0, 99))
def test_a_norm_takes_any_eps_any_gain_and_constant_rows(kind, config, eps, width, seed):
    gain, x = random(width, seed=seed), np.rint(random(16, width, seed=seed + 1).clip(-2, 2) * 50) / 50
    gain[:2], x[0], x[1], x[2, :2] = (0, -1.5), 0, 1, (-2.56, 2.54)  # the input is on its quantizer's grid
    q = calibrated(with_state(nn.Sequential(kind(width, eps=eps)), {"0.weight": gain}), x, config)
    centered = np.float64(x) - np.float64(x).mean(1, keepdims=True) * (kind is nn.LayerNorm)
    expected = centered / np.sqrt((centered**2).mean(1, keepdims=True) + eps) * gain
    np.testing.assert_allclose(mq.predict(q, x), expected, atol=1.01 * mq.convert(q).outputs[0].scale)


def test_a_long_sequence_keeps_its_small_weights():
    q, (k, v) = random(2, 4, 8) * 0.3, random(2, 2, 4096, 8, seed=1)
    quantized = calibrated(model(lambda self, q, k, v: ops.attention(q, k, v)), (q, k, v))
    assert sqnr(mq.predict(quantized, (q, k, v)), attended(q, k, v)) > 30


def test_the_residual_stream_has_16_bits_and_dense_layers_read_8():
    q = calibrated(Encoder(), text(32, 8))
    by_name, steps = q._graph.by_name(), mq.convert(q).steps
    specs = {
        name: str(q._graph.quantizers[node.output_quant].spec) for name, node in by_name.items() if node.output_quant
    }
    assert all(specs[node.inputs[0]].startswith("int16") for node in by_name.values() if node.op.endswith("_norm"))
    assert specs["up.narrow"].startswith("uint8") and specs["norm"].startswith("uint8")
    assert sum(step.op == "linear" for step in steps) == 6


def test_a_model_without_such_blocks_keeps_8_bits_everywhere():
    def forward(self, x):
        return ops.softmax(x + self.b(ops.gelu(self.a(x))), -1)

    q = mq.quantize(model(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4)), example=random(2, 4))
    assert {item.scheme.bits for item in q._graph.quantizers.values()} == {8} and "narrow" not in nodes(q)


def test_a_large_channel_of_the_residual_stream_does_not_erase_the_others():
    net, batch = Encoder(), text(64, 8)
    places = mq.state_dict(net)["places"].copy()
    places[0, 3] = 300
    with_state(net, {"places": places})
    found, expected = (states(item, batch)[:, 1:] for item in (mq.refine(mq.quantize(net, example=batch), batch), net))
    assert sqnr(found, expected) > 15


def test_refine_moves_outliers_into_the_weights_and_keeps_the_float_model():
    net, x, gain = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32)), random(256, 32), np.ones(32, np.float32)
    gain[5] = 64
    with_state(net, {"0.weight": gain, "1.weight": random(32, 32) / gain[:, None]})
    expected, plain = mq.predict(net, x), mq.predict(calibrated(net, x), x)
    refined = mq.refine(mq.quantize(net, example=x), x)
    assert sqnr(mq.predict(refined, x), expected) > sqnr(plain, expected) + 10
    in_float = mq.quantize(refined, mq.Config("float", "float"), example=x)
    np.testing.assert_allclose(mq.predict(in_float, x), expected, atol=1e-5)


@pytest.mark.parametrize("length", [1, 2, 13, 24])
def test_the_length_is_free_up_to_the_table_of_positions(length):
    net, batch = Encoder(), text(8, length)
    q = mq.calibrate(mq.quantize(net, example=text(4, 5)), [text(32, 5), text(32, 24)])
    assert sqnr(states(q, batch), states(net, batch)) > 25
    np.testing.assert_array_equal(mq.convert(q)(batch)["states"], states(q, batch))
    for run in (lambda x: mq.predict(q, x), mq.convert(q)):
        with refused(ValueError, "24", "25"):
            run(text(2, 25))


MEANS = {
    "a product": lambda x, kept: ops.sum(x * kept, 1) / ops.clip(ops.sum(kept, 1), 1e-9, None),
    "where": lambda x, kept: ops.sum(ops.where(kept == 0, 0.0, x), 1) * (1 / ops.sum(kept, 1)),
}


@pytest.mark.parametrize(("form", "config"), [("a product", None), ("where", None), ("a product", MICRO)])
def test_a_mean_under_a_mask_is_right_at_any_length_and_with_any_padding(form, config):
    def forward(self, x, mask):
        return MEANS[form](self.norm(x), ops.where(mask, 1.0, 0.0)[..., None])

    net, padded = model(forward, norm=nn.LayerNorm(8)), np.pad(padding(512, 4), ((0, 0), (0, 12)))
    q = calibrated(net, (random(512, 16, 8) + np.arange(8), padded), config)
    for length in (1, 4, 100):
        inputs = random(8, length, 8) + np.arange(8), padding(8, length)
        assert sqnr(mq.predict(q, inputs), mq.predict(net, inputs)) > 30


def test_a_mean_with_weights_stays_one():
    def forward(self, x, weights):
        return ops.sum(self.norm(x) * weights, 1) / ops.clip(ops.sum(weights, 1), 1.0, None)

    net, x = model(forward, norm=nn.LayerNorm(8)), random(2, 6, 8)
    traced = mq.trace(net, {"x": x, "weights": np.ones((2, 6, 1), np.float32)})
    batch = {"x": x, "weights": random(2, 6, 1) * 0.1}
    np.testing.assert_allclose(mq.predict(traced, batch), mq.predict(net, batch), atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_a_16_bit_value_times_whole_numbers_keeps_them(seed):
    net = model(lambda self, x, n: self.norm(self.dense(x) * n), dense=nn.Linear(8, 8), norm=nn.LayerNorm(8))
    inputs = random(32, 6, 8, seed=seed), np.int64(padding(32, 6))[..., None]
    expected = mq.predict(net, (inputs[0], np.float32(inputs[1])))
    assert sqnr(mq.convert(calibrated(net, inputs))(*inputs), expected) > 30


def scored(function):
    def forward(self, q, k, v, extra):
        return ops.softmax(function(self, q @ ops.transpose(k, (0, 2, 1)) * 0.5, extra), -1) @ v

    return forward


CAUSAL = np.tri(6, dtype=np.float32)


@pytest.mark.parametrize(
    "function",
    [
        lambda self, scores, kept: scores + (1 - kept * CAUSAL) * -1e9,
        lambda self, scores, kept: scores + ops.maximum(1 - kept, 1 - CAUSAL) * -1e9,
        lambda self, scores, kept: scores + self.hiding + (1 - kept) * -1e9,
    ],
)
def test_masks_that_are_joined_or_stored_leave_the_scores_their_bits(function):
    (q, k, v), kept = random(3, 32, 6, 4), np.float32(padding(32, 6))[:, None]
    quantized = calibrated(model(scored(function), hiding=nn.Parameter((1 - CAUSAL) * -1e9)), (q, k, v, kept))
    assert sqnr(mq.convert(quantized)(q, k, v, kept), attended(q, k, v, kept * CAUSAL)) > 30


def test_a_bias_that_also_hides_is_refused_and_not_erased():
    bias, inputs = nn.Parameter(np.where(CAUSAL, random(6, 6), -1e9)), (*random(3, 8, 6, 4), random(8, 1))
    with refused(ValueError, "bias so large", "mask of booleans"):
        mq.convert(calibrated(model(scored(lambda self, scores, _: scores + self.bias), bias=bias), inputs))


@pytest.mark.parametrize(
    "function",
    [
        lambda self, scores, kept: ops.where(CAUSAL > 0, scores + mq.tensor(np.arange(-1003.0, -997)), -1e9),
        lambda self, scores, kept: ops.where(kept > 0, scores, -1e3) / 512.0,
    ],
)
def test_low_scores_that_hide_nothing_are_no_mask(function):
    net, inputs = model(scored(function)), (*random(3, 8, 6, 4), np.float32(padding(8, 6))[:, None])
    np.testing.assert_allclose(mq.predict(mq.trace(net, inputs), inputs), mq.predict(net, inputs), atol=1e-3)


def test_a_mask_of_another_length_is_refused():
    q = calibrated(Encoder(), batch := text(8, 6))
    with refused(ValueError, "mask of shape (8, 1, 1, 5)", "each token"):
        mq.predict(q, batch | {"mask": batch["mask"][:, :5]})


def test_sequences_that_had_one_length_by_chance_never_share_their_positions():
    def forward(self, source, target):
        source, target = (x + self.places[: x.shape[1]] for x in (source, target))
        return ops.attention(target, source, source)

    net, (source, target) = model(forward, places=nn.Parameter(random(16, 4))), (random(2, n, 4) for n in (9, 1))
    apart = mq.trace(net, (source[:, :6], source[:, :4]))
    np.testing.assert_allclose(mq.predict(apart, (source, target)), mq.predict(net, (source, target)), atol=1e-5)
    with refused(ValueError, "(2, 1, 4)"):
        mq.predict(mq.trace(net, (source[:, :6], source[:, :6])), (source, target))


@pytest.mark.only("torch")
def test_a_native_model_reaches_the_last_row_of_its_table():
    torch = framework()

    def forward(self, x):
        x = self.dense(x) + self.places[:, : x.shape[1]]
        hiding = torch.full((x.shape[1], x.shape[1]), -torch.inf).triu(1)
        return (x @ x.mT + hiding).softmax(-1) @ x

    places, x = torch.nn.Parameter(torch.randn(1, 32, 4)), random(2, 32, 4)
    net = subclassed(forward, places=places, dense=torch.nn.Linear(4, 4))
    np.testing.assert_allclose(mq.predict(mq.trace(net, x[:, :5]), x), mq.predict(net, x), atol=1e-5)


def test_a_written_norm_over_time_keeps_its_length_free():
    def forward(self, x):
        return self.conv((x / ops.sqrt(ops.mean(x * x, -1, keepdims=True) + 1e-5))[..., None])

    net = model(forward, conv=nn.Conv1d(1, 2, 3))
    np.testing.assert_allclose(
        mq.predict(mq.trace(net, random(2, 8)), x := random(2, 20)), mq.predict(net, x), atol=1e-5
    )


@pytest.mark.filterwarnings("error::UserWarning")
def test_compare_and_search_pass_a_dict_by_its_keys():
    net, batch = Encoder(), dict(reversed(text(16, 6).items()))
    assert len(mq.compare(net, calibrated(net, batch), batch).rows) > 5
    found = mq.search(net, batch, max_bytes=4000, progress=False)
    assert sqnr(states(found.model, batch), states(net, batch)) > 15


def test_inputs_go_by_name_in_any_order_and_a_wrong_name_is_refused():
    batch = text(8, 6)
    q = calibrated(Encoder(), batch)
    expected, turned = states(q, batch), dict(reversed(batch.items()))
    mq.save(q, "encoder")
    with nn.state.mode(q, False):
        called = q(**{key: mq.tensor(x) for key, x in turned.items()})
    for found in (
        states(q, turned),
        states(q, tuple(batch.values())),
        states(mq.load("encoder"), turned),
        called.states,
    ):
        np.testing.assert_array_equal(mq.to_numpy(found), expected)
    with refused(TypeError, "'mask'"):
        mq.predict(q, {"tokens": batch["tokens"], "masks": batch["mask"]})


@pytest.mark.trains
def test_fit_takes_dicts():
    net = model(lambda self, tokens, mask: self.body(tokens, mask)["states"][:, 0], body=Encoder())
    batch = text(32, 6)
    data = batch, batch["tokens"][:, 0] % 2
    losses = mq.fit(mq.quantize(net, example=batch), data, epochs=12, batch_size=32, lr=3e-2)["loss"]
    assert losses[-1] < 0.5 * losses[0]


@pytest.mark.trains
@pytest.mark.compiles
def test_a_compiler_takes_the_inputs_by_name():
    q, batch = calibrated(Encoder(), text(16, 6)), text(4, 9)

    def call(tokens, mask):
        return q(mask=mask, tokens=tokens)["states"]

    with nn.state.mode(q, False):
        compiled = next(iter(selection.runtime().COMPILERS.values()))(call)
        found = compiled(*map(mq.tensor, batch.values()))
    assert sqnr(mq.to_numpy(found), states(q, batch)) > 30


def from_named_file(path, batch):
    if path.endswith(".onnx"):
        import onnxruntime

        return onnxruntime.InferenceSession(path).run(["states"], batch)[0]
    from ai_edge_litert.interpreter import Interpreter

    return Interpreter(path).get_signature_runner()(**{key: np.int32(x) for key, x in batch.items()})["states"]


@pytest.mark.only("numpy")
@pytest.mark.parametrize(
    ("target", "path"), [(None, "a.onnx"), (None, "a.tflite"), ("onnxruntime", "a.onnx"), ("litert", "a.tflite")]
)
def test_a_file_keeps_the_names_and_runs_at_any_length(target, path):
    net = Encoder()
    # ONNX Runtime's sums of 8-bit weights overflow on a CPU without VNNI.
    config = mq.Config("int7/channel" if target == "onnxruntime" else "int8/channel", target=target)
    q = mq.calibrate(mq.quantize(net, config, example=text(4, 5)), [text(32, 5), text(32, 24)])
    assert ("simulation" in str(mq.export(q, path, check=text(8, 5)))) == (target is not None)
    for batch in (text(3, 1), text(2, 9), text(5, 24)):
        assert sqnr(from_named_file(path, batch), states(net, batch)) > 25


@pytest.mark.trains
@pytest.mark.only("torch")
def test_dropout_draws_the_same_mask_with_and_without_its_kernel():
    from multiquant.ops import noise

    x, draw = mq.tensor(random(3, 70, 5)), mq.tensor(np.array(12345))
    found = mq.backend_api.backend_of(x).dropout_mask(x, draw, 0.3)
    np.testing.assert_array_equal(mq.to_numpy(found), mq.to_numpy(noise.uniform(x, draw)) >= np.float32(0.3))
