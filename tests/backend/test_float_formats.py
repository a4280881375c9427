"""FP8, FP4, NF4, MX and NVFP4. Their bits and gradients in each mode are in the conformance suite."""

import ml_dtypes
import numpy as np
import pytest
from helpers import ROOT, calibrated, few_digits, from_file, model, random, refused, rows, small_net
from hypothesis import given
from hypothesis import strategies as st
from native_layers import dense, framework, sequential

import multiquant as mq
from multiquant import nn, ops
from multiquant.conformance import float_formulas
from multiquant.conformance.float_formulas import ELEMENTS, in_blocks

TYPES = {
    "fp8e4m3": ml_dtypes.float8_e4m3fn,
    "fp8e5m2": ml_dtypes.float8_e5m2,
    "fp4e2m1": ml_dtypes.float4_e2m1fn,
    "fp6e2m3": ml_dtypes.float6_e2m3fn,
}
BLOCKS = ("mxfp8", "mxfp6", "mxfp4", "mxint8", "nvfp4")
WEIGHTS = ("fp8e4m3", "fp8e5m2/channel", "fp4e2m1/group16/mse", "nf4/group32", *BLOCKS)


def cast(x, name):
    largest = float(ml_dtypes.finfo(TYPES[name]).max)
    return np.clip(x, -largest, largest).astype(TYPES[name]).astype(np.float32)


def rounded(spec, x, **options):
    return mq.to_numpy(nn.Quantizer(spec, **options)(x))


def awkward(name):
    every = np.arange(2 ** ml_dtypes.finfo(TYPES[name]).bits, dtype=np.uint8).view(TYPES[name]).astype(np.float32)
    values = np.unique(every[np.isfinite(every)])
    ties = (values[1:] + values[:-1]) / 2
    spread = random(4000) * 2 ** np.random.default_rng(1).uniform(-18, 18, 4000).astype(np.float32)
    return np.concatenate([values, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), spread])


@pytest.mark.parametrize("name", TYPES)
def test_elements_are_those_of_ml_dtypes(name):
    x, largest = awkward(name), float(ml_dtypes.finfo(TYPES[name]).max)
    np.testing.assert_array_equal(float_formulas.rounded(name, x), cast(x, name))
    if name == "fp6e2m3":  # only MX has it, and the block's other value makes the scale 1
        x = x[np.abs(x) < 8]
        found = rounded("mxfp6", np.stack([x, np.full_like(x, largest)], 1))[:, 0]
    else:
        found = rounded(f"{name}/fixed(-{largest},{largest})", x)
    np.testing.assert_array_equal(found, cast(x, name))


@given(st.sampled_from(BLOCKS), st.sampled_from([1, 5, 32, 48, 70]), st.integers(-30, 30), st.integers(0, 99))
def test_blocks_follow_their_definition_at_any_width_and_size(name, width, exponent, seed):
    x = random(6, width, seed=seed) * np.float32(2.0**exponent)
    np.testing.assert_array_equal(rounded(name, x.reshape(2, 3, -1)).reshape(x.shape), in_blocks(name, x))
    np.testing.assert_array_equal(rounded(name, x.T, role="weights", channels=x.T.shape).T, in_blocks(name, x))


@pytest.mark.parametrize("name", BLOCKS[:4])
def test_fused_blocks_follow_the_definition_and_take_their_scale_from_finite_values(name):
    x = random(512, 64) * 2 ** np.linspace(-100, 100, 512, dtype=np.float32)[:, None]
    x[0], x[1:, :2] = 0, 0
    expected = in_blocks(name, x)
    x[1:, 0], x[1:, 1] = np.nan, -np.inf
    found = rounded(name, x)
    np.testing.assert_array_equal(found[:, 2:], expected[:, 2:])
    assert np.isnan(found[1:, 0]).all() and (found[1:, 1] <= found[1:, 2:32].min(1)).all()


@pytest.mark.parametrize("spec", ["fp8e4m3", "nf4/dynamic", "mxfp4", "nvfp4"])
def test_zeros_huge_values_and_empty_batches_stay_finite(spec):
    np.testing.assert_array_equal(rounded(spec, np.zeros((2, 40), np.float32)), 0)
    assert rounded(spec, np.zeros((0, 40), np.float32)).shape == (0, 40)
    huge = np.full((2, 40), 1e38, np.float32)
    np.testing.assert_allclose(rounded(spec, huge), huge, rtol=0.2)


@pytest.mark.parametrize("spec", ["fp4e2m1/fixed(-6,6)", "nf4/fixed(-6,6)", "mxfp4", "nvfp4"])
def test_stochastic_rounding_is_unbiased(spec):
    row = np.array([6, 2.3, -0.2, 4.9], np.float32)
    np.testing.assert_allclose(rounded(f"{spec}/stochastic", np.tile(row, (20000, 1))).mean(0), row, atol=0.03)


@pytest.mark.only("numpy")
def test_specs_say_what_a_format_does_not_take():
    for spec in WEIGHTS:
        assert str(mq.Spec.parse(spec.upper())) == spec
    for spec, phrase in [
        ("mxfp4/channel", "its only option is stochastic"),
        ("nvfp4/mse", "each block of 16"),
        ("fp8e4m3/full", "intN"),
        ("fp8", "fp8e4m3"),
    ]:
        with refused(ValueError, phrase):
            mq.Spec.parse(spec)


def test_mse_finds_a_range_with_less_error():
    x = random(4000, 1) ** 3
    errors = [np.mean((rounded(spec, x) - x) ** 2) for spec in ("fp4e2m1/minmax", "fp4e2m1/mse")]
    peak = np.abs(x).max()
    least = min(np.mean((cast(x / s, "fp4e2m1") * s - x) ** 2) for s in np.linspace(0.05, 1, 200) * peak / 6)
    assert errors[1] < min(0.9 * errors[0], 1.03 * least)


def test_a_graph_rounds_each_product_along_the_axis_that_it_sums_over():
    def forward(self, x):
        mixed = self.tokens(ops.transpose(x, (0, 2, 1)))  # the layer sums over the axis of 40
        return mixed, ops.matmul(x, ops.transpose(x, (0, 2, 1)) * 3.0), ops.matmul(ops.transpose(x, (0, 2, 1)), x) + 0.1

    net, x = model(forward, tokens=nn.Linear(40, 3)), random(1, 40, 36) * random(1, 40, 1, seed=1)
    q = mq.quantize(net, mq.Config("mxfp6", "mxfp8"), example=x)
    by_token, by_feature = in_blocks("mxfp8", x[0].T), in_blocks("mxfp8", x[0])
    weight = in_blocks("mxfp6", mq.to_numpy(net.tokens.weight).T).T
    expected = by_token @ weight, by_feature @ in_blocks("mxfp8", x[0] * 3).T, by_token @ by_token.T + 0.1
    for found, wanted in zip(mq.predict(q, x), expected, strict=True):
        np.testing.assert_allclose(found[0], wanted, rtol=1e-5, atol=1e-4)
    again = mq.quantize(q, mq.Config("float", "float"), example=x)
    assert list(rows(again)) == list(rows(mq.trace(net, x)))


def test_attention_has_blocks_along_features_for_keys_and_along_tokens_for_values():
    x = [random(1, 40, 36, seed=seed) * random(1, 40, 1, seed=seed + 3) for seed in range(3)]
    q = mq.quantize(
        model(lambda self, q, k, v: ops.attention(q, k, v)), mq.Config(activations="mxfp8"), example=tuple(x)
    )
    queries, keys, values = in_blocks("mxfp8", x[0][0]), in_blocks("mxfp8", x[1][0]), in_blocks("mxfp8", x[2][0].T).T
    scores = np.exp((queries @ keys.T / 6).astype(float))
    np.testing.assert_allclose(mq.predict(q, tuple(x))[0], scores / scores.sum(1, keepdims=True) @ values, atol=1e-4)


def test_overrides_mix_float_formats_with_integers():
    x, _ = few_digits(16)

    def specs(activations, **overrides):
        q = mq.quantize(small_net(), mq.Config(activations=activations, overrides=overrides), example=x)
        return {name: row["activations"] for name, row in rows(q).items() if row["activations"] != "float"}

    assert specs("mxfp4") == {"0.narrow": "mxfp8", "4.narrow": "mxfp4"}
    assert specs("mxfp4", **{"0": "float"}) == {"0.narrow": "mxfp8"}
    assert specs("nf4", **{"4.narrow": {"activations": "int8"}}) == {"0.narrow": "fp8e4m3", "4.narrow": "int8"}
    assert specs("uint8", **{"0": {"activations": "nvfp4"}}) == {"input": "uint8", "4.narrow": "nvfp4", "4": "uint8"}


def test_native_convolutions_have_blocks_along_their_channels():
    f, x = framework() if mq.backend() != "numpy" else None, random(2, 3, 40) * random(2, 3, 1, seed=1)
    is_first = mq.backend() in ("torch", "mindspore")
    layer = f.nn.Conv1d(40, 4, 1) if is_first else f.layers.Conv1D(4, 1) if f else nn.Conv1d(40, 4, 1)

    def output(module, x):
        return mq.predict(module, x.transpose(0, 2, 1) if is_first else x)

    expected = output(layer, in_blocks("mxfp4", x.reshape(6, 40)).reshape(x.shape))
    np.testing.assert_allclose(output(mq.quantize_layers(layer, mq.Config("float", "mxfp4")), x), expected, atol=1e-5)


@pytest.mark.trains
@pytest.mark.parametrize("spec", ["mxfp4", "fp8e4m3"])
def test_a_net_trains_and_moves_in_a_file(spec):
    x, y = few_digits(256)
    q = mq.quantize(small_net(), mq.Config(spec, spec), example=x[:1])
    losses = mq.fit(q, (x, y), epochs=3, batch_size=64, lr=0.03)["loss"]
    assert losses[-1] < 0.6 * losses[0]
    for packed in (False, True):
        mq.save(q, "net.safetensors", packed=packed)
        np.testing.assert_array_equal(mq.predict(mq.load("net.safetensors"), x), mq.predict(q, x))


@pytest.mark.parametrize("spec", WEIGHTS)
@pytest.mark.only("numpy", "torch")
def test_refine_lowers_the_error_and_keeps_the_format(spec):
    x = random(600, 8) @ random(8, 64, seed=1) + 0.05 * random(600, 64, seed=2)
    net, config = nn.Sequential(nn.Linear(64, 48, bias=False)), mq.Config(spec, "float")
    for make in (lambda: mq.quantize_layers(net, config), lambda: mq.quantize(net, config, example=x[:1])):
        plain, q = make(), mq.refine(make(), x[:400])
        before, after = (np.std(mq.predict(item, x[400:]) - mq.predict(net, x[400:])) for item in (plain, q))
        assert after < 0.6 * before
        weight, name = mq.predict(q, np.eye(64, dtype=np.float32)), spec.partition("/")[0]
        scale = next(m for m in nn.state.modules(q).values() if isinstance(m, nn.Quantizer)).scale
        steps = weight / (scale[:, 0].repeat(64 // len(scale), 0) if scale.ndim == 3 else scale)
        element = ELEMENTS[float_formulas.MX.get(name, name.replace("nvfp4", "fp4e2m1"))]
        assert (np.abs(steps[..., None] - element).min(-1) <= 1e-6 * np.abs(steps)).all()
        if name.startswith("mx"):
            assert (np.frexp(scale)[0] == 0.5).all()
        if name == "nvfp4":
            factors = scale / scale.max() * 448
            np.testing.assert_allclose(factors, cast(factors, "fp8e4m3"), rtol=1e-6)
        mq.save(q, "packed.safetensors", packed=True)
        np.testing.assert_array_equal(mq.predict(mq.load("packed.safetensors", into=make()), x), mq.predict(q, x))


@pytest.mark.parametrize(
    "spec", [*WEIGHTS, "int4/group32/last", "int3/group8/full/last", "uint4/group32/last", "uint4/group32"]
)
@pytest.mark.only("torch")
def test_a_packed_file_has_the_size_of_the_summary_and_the_same_bits(spec, tmp_path):
    net, x = sequential(dense(512, 384)), random(4, 512)
    q = mq.quantize_layers(net, mq.Config(spec, "float"))
    mq.save(q, "net.safetensors", packed=True)
    counted = sum(row["bytes"] for row in mq.summary(q).rows)
    assert counted < (tmp_path / "net.safetensors").stat().st_size < 1.05 * counted
    twin = mq.load("net.safetensors", into=mq.quantize_layers(sequential(dense(512, 384)), mq.Config(spec, "float")))
    np.testing.assert_array_equal(mq.predict(twin, x), mq.predict(q, x))


@pytest.mark.only("numpy")
@pytest.mark.parametrize("target", [None, "onnxruntime"])
@pytest.mark.parametrize(
    ("weights", "activations"),
    [
        ("fp8e4m3", "fp8e4m3"),
        ("fp8e5m2/channel", "fp8e5m2/channel"),
        ("fp8e4m3/group8", "fp8e4m3/token/dynamic"),
        ("fp8e4m3/channel", "float"),
        ("fp8e4m3", "uint8"),
        ("int8/channel", "fp8e4m3/dynamic/pow2"),
    ],
)
def test_onnx_runtime_runs_fp8(weights, activations, target):
    import onnx

    x, _ = few_digits(32)
    q = calibrated(small_net(), x, mq.Config(weights, activations, target=target))
    report = mq.export(q, "net.onnx", check=x)
    assert report.agrees
    expected = mq.predict(q, x)
    assert np.mean(np.abs(from_file("net.onnx", x)[0] - expected) < 1e-5) > 0.95
    stored = {onnx.helper.tensor_dtype_to_np_dtype(x.data_type) for x in onnx.load("net.onnx").graph.initializer}
    assert weights.startswith("int") or np.dtype(TYPES[weights[:7]]) in stored


@pytest.mark.only("numpy")
def test_fp8_goes_through_recurrent_layers_embeddings_and_transposed_convolutions():
    net = nn.Sequential(nn.Embedding(20, 8), nn.ConvTranspose1d(8, 6, 2, stride=2), nn.LayerNorm(6))
    last = model(
        lambda self, x: self.head(self.cell(self.body(x))[0]), body=net, cell=nn.LSTM(6, 5), head=nn.Linear(5, 3)
    )
    x = np.random.default_rng(0).integers(20, size=(16, 4))
    q = calibrated(last, x, mq.Config("fp8e4m3/channel", "fp8e4m3"))
    assert mq.export(q, "net.onnx", check=x).identical > 0.97
    assert {row["name"] for row in mq.compare(last, q, x).rows} >= {"head", "cell"}


@pytest.mark.only("numpy")
@pytest.mark.parametrize("role", ["weights", "activations"])
@pytest.mark.parametrize("spec", ["fp8e4m3", "fp4e2m1", "nf4", *BLOCKS])
def test_what_cannot_hold_a_format_names_it(spec, role, tmp_path):
    x, _ = few_digits(8)
    q = calibrated(small_net(), x, mq.Config(**{role: spec}))
    with refused(ValueError, spec):
        mq.convert(q)
    for name in ("net.tflite", "net.c", "net.onnx")[: 2 + (spec != "fp8e4m3")]:
        with refused(ValueError, spec):
            mq.export(q, name)
    for target in ("openvino", "litert", "tflite-micro", "ethos-u", "c", "onnxruntime")[: 5 + (spec != "fp8e4m3")]:
        with refused(ValueError, spec, target):
            mq.quantize(small_net(), mq.Config(**{role: spec}, target=target), example=x)
    assert not list(tmp_path.iterdir())


def test_the_frozen_checkpoint_of_version_4_predicts_what_it_did():
    """It is packed, and has each kind of stored scale. Its sums are of floats, so their order may show."""
    recorded = np.load(ROOT / "tests/frozen/version4.npz")
    found = mq.predict(mq.load(ROOT / "tests/frozen/version4.safetensors"), recorded["x"])
    np.testing.assert_allclose(found, recorded["y"], atol=1e-5)


def test_products_after_a_recurrent_layer_are_rounded_along_their_own_axis():
    def forward(self, x):
        outputs, (_, cell) = self.lstm(x)
        return outputs, cell, self.steps(ops.transpose(outputs, (0, 2, 1))), self.head(cell)

    net = model(forward, lstm=nn.LSTM(3, 6), steps=nn.Linear(5, 2, bias=False), head=nn.Linear(6, 2, bias=False))
    x = random(1, 5, 3) * 3
    outputs, cell, by_steps, by_cell = mq.predict(mq.quantize(net, mq.Config("float", "mxfp4"), example=x), x)
    np.testing.assert_allclose(by_steps[0], in_blocks("mxfp4", outputs[0].T) @ mq.to_numpy(net.steps.weight), atol=1e-6)
    np.testing.assert_allclose(by_cell, in_blocks("mxfp4", cell) @ mq.to_numpy(net.head.weight), atol=1e-6)


def test_a_strided_transposed_convolution_is_packed():
    x = random(4, 3, 3, 2)
    q = mq.calibrate(mq.quantize(nn.Sequential(nn.ConvTranspose2d(2, 4, 2, stride=2)), example=x), x)
    mq.save(q, "net.safetensors", packed=True)
    np.testing.assert_array_equal(mq.predict(mq.load("net.safetensors"), x), mq.predict(q, x))
