"""`mq.ops` inside a native model, or beside a native layer, is traced as it is in an `mq.nn` model."""

import numpy as np
import pytest
from helpers import ROOT, calibrated, from_file, native, random, refused, rows
from native_layers import subclassed

import multiquant as mq
from multiquant import nn, ops, quant
from multiquant.compat.tensorlayer import functions as tensorlayer
from multiquant.conformance import graphs
from multiquant.nn.state import mode

pytestmark = pytest.mark.only("torch", "tensorflow", "mindspore")

OF_ONE_TENSOR = """abs cos cumsum exp flatten flip floor gelu hardswish leaky_relu log_softmax normalize relu relu6
    round sigmoid sign silu sin softmax stop_gradient tanh zeros_like"""
SCALES, ZERO_POINTS = np.float32([0.25, 0.5, 0.125, 1]), np.float32([0, 1, 0, -1])
CALLS = {
    **{name: getattr(ops, name) for name in OF_ONE_TENSOR.split()},
    "attention under a mask": lambda x: ops.attention(x, x, x, mask=ops.where(x > -1.0, 1.0, 0.0)),
    "argmax": lambda x: ops.where(ops.argmax(x, keepdims=True) == 1, x, 0.0),
    "attention": lambda x: ops.attention(x, x * 0.5, x + 1.0, causal=True),
    "channel_shuffle": lambda x: ops.channel_shuffle(x, 2),
    "clip": lambda x: ops.clip(x, -0.5, max=0.25),
    "concat": lambda x: ops.concat([x, x * 2.0]),
    "depth_to_space": lambda x: ops.depth_to_space(x, 2),
    "log": lambda x: ops.log(x * x + 1.0),
    "matmul": lambda x: ops.matmul(x, x),
    "max": lambda x: ops.max(x, 1),
    "maximum": lambda x: ops.maximum(x, 0.1),
    "mean": lambda x: ops.mean(x, (1, 2), keepdims=True),
    "min": lambda x: ops.min(x, -1),
    "minimum": lambda x: ops.minimum(x, x * x),
    "pad": lambda x: ops.pad(x, [(0, 0), (1, 0), (0, 2), (0, 0)], constant_values=1.0),
    "reshape": lambda x: ops.reshape(x, (x.shape[0], -1, 2)),
    "resize": lambda x: ops.resize(x, (6, 7)),
    "roll": lambda x: ops.roll(x, 1, 1),
    "space_to_depth": lambda x: ops.space_to_depth(x, 2),
    "split": lambda x: ops.split(x, 2)[1],
    "sqrt": lambda x: ops.sqrt(x * x + 1.0),
    "stack": lambda x: ops.stack([x, x * 2.0], 1),
    "straight_through": lambda x: ops.straight_through(ops.round(x), ops.tanh(x)),
    "sum": lambda x: ops.sum(x, 2),
    "take": lambda x: ops.take(x, np.array([3, 0, 0])),
    "transpose": lambda x: ops.transpose(x, (0, 3, 1, 2)),
    "upsample": lambda x: ops.upsample(x, 2),
    "where": lambda x: ops.where(x > 0.0, x, x * x),
    "resize to the nearest": lambda x: ops.resize(x, (6, 7), mode="nearest"),
    "resize by cubics": lambda x: ops.resize(x, factor=2, mode="bicubic"),
    "binary": quant.binary,
    "ternary": quant.ternary,
    "dorefa_activation": lambda x: quant.dorefa_activation(x, 2),
    "dorefa_weight": lambda x: quant.dorefa_weight(x, 2),
    "fake_quant": lambda x: quant.fake_quant(x, 0.25, 0, -4, 3),
    "fake_quant_min_max": lambda x: quant.fake_quant_min_max(x, -1.0, 2.0, bits=3),
    "fake_quant by channel": lambda x: quant.fake_quant(x, SCALES, ZERO_POINTS, -4, 3, axis=1),
    "fake_quant up to code 0": lambda x: quant.fake_quant(x, SCALES, mq.tensor(ZERO_POINTS - 1), -4, 0, axis=-1),
    "fake_quant_min_max by channel": lambda x: quant.fake_quant_min_max(x, -SCALES, 3 * SCALES, per_channel=True),
    "maximum with a list": lambda x: ops.maximum(x, [0.0, 0.5, -1.0, 2.0]),
    "stochastic_round": lambda x: quant.stochastic_round(x, seed=1),
    "TensorLayer's sign": tensorlayer.quantize,
    "TensorLayer's weights": lambda x: tensorlayer.quantize_weight(x, 2),
    "TensorLayer's ternary": tensorlayer.ternary_operation,
}


def value_and_slope(function, x):
    holder = nn.Module()
    holder.x = nn.Parameter(x)
    weights = mq.tensor(random(*function(mq.tensor(x)).shape))
    # The second term gives a gradient to a function that has none.
    loss = mq.value_and_grad(lambda: ops.sum(function(holder.x * 1.0) * weights) + 0.0 * ops.sum(holder.x), holder)
    return mq.to_numpy(function(mq.tensor(x))), mq.to_numpy(loss()[1]["x"])


def test_every_operation_but_the_losses_is_tried():
    assert {*ops.__all__, *quant.__all__} - CALLS.keys() == {"binary_cross_entropy", "cross_entropy", "mse"}


@pytest.mark.parametrize("name", CALLS)
def test_an_operation_keeps_its_values_and_gradients(name):
    function = CALLS[name]
    traced, x = mq.trace(native(function), random(2, 4, 4, 4)), 2 * random(3, 4, 4, 4)
    for found, expected in zip(value_and_slope(traced, x), value_and_slope(function, x), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["gelu", "silu", "softmax", "relu6", "tanh", "hardswish", "normalize"])
def test_a_tensor_large_enough_for_a_fused_kernel(name):
    function, x = getattr(ops, name), random(2, 2**17)
    found = mq.predict(mq.trace(native(function), x), x)
    np.testing.assert_allclose(found, function(x), rtol=1e-4, atol=1e-5)


def test_a_weight_that_the_model_binarizes_gets_the_straight_through_gradient():
    weight = np.array([[0.5], [-0.25], [2.25]], np.float32)
    holder = nn.Module()
    holder.weight = nn.Parameter(weight)
    net = subclassed(lambda self, x: ops.matmul(x, quant.binary(self.holder.weight)), holder=holder)
    x = random(4, 3)
    traced = mq.trace(net, x)
    np.testing.assert_allclose(mq.predict(traced, x), x @ np.sign(weight), atol=1e-6)
    _, gradients = mq.value_and_grad(lambda: ops.sum(traced(mq.tensor(x))), traced)()
    np.testing.assert_allclose(mq.to_numpy(gradients["holder.weight"]).ravel(), x.sum(0) * [1, 1, 0], atol=1e-6)


@pytest.mark.parametrize(
    "name", ["straight_through", "fake_quant", "fake_quant by channel", "dorefa_activation", "dorefa_weight"]
)
@pytest.mark.parametrize(("target", "suffix"), [(None, "onnx"), ("litert", "tflite"), ("c", "c")])
def test_an_estimator_reaches_a_file_without_its_surrogate(name, target, suffix):
    x = np.clip(np.rint(16 * random(8, 4, 4, 4)), -31, 31) / 16 + 1 / 32  # no value is near a tie
    x = x.astype(np.float32)
    q = calibrated(native(CALLS[name]), x, mq.Config(target=target))
    program, expected = mq.convert(q), CALLS[name](x)
    assert {step.node for step in program.steps}.isdisjoint({"tanh", name.split()[0]} - {"straight_through"})
    np.testing.assert_array_equal(program(x), mq.predict(q, x))
    assert np.abs(program(x) - expected).mean() < 0.03
    path = mq.export(q, f"net.{suffix}", check=x).path
    if suffix != "c":
        np.testing.assert_allclose(from_file(path, x)[0], program(x), rtol=0, atol=1.01 * program.outputs[0].scale)


def test_a_quantized_model_trains_through_an_estimator_and_reports_on_it():
    net, x = native(CALLS["dorefa_activation"]), np.float32([[-0.5, 0.2, 0.6, 1.5], [2, 0.9, 0.4, -1]])
    q = calibrated(net, np.concatenate([x, 1.1 * x]))
    assert "straight_through" in str(mq.summary(q)) and "straight_through" in str(mq.compare(net, q, x))
    np.testing.assert_array_equal(slope_in_training(q, x), [[0, 1, 1, 0], [0, 1, 1, 0]])


def test_a_learned_scale_gets_its_gradient():
    holder, x = nn.Module(), np.float32([[0.3, -0.6, 5.0], [0.1, 0.1, -9.0]])
    holder.scale = nn.Parameter(np.float32([0.25]))
    traced = mq.trace(subclassed(lambda self, x: quant.fake_quant(x, self.holder.scale, 0, -4, 3), holder=holder), x)
    _, gradients = mq.value_and_grad(lambda: ops.sum(traced(mq.tensor(x))), traced)()
    slopes = [1 - 1.2, -2 + 2.4, 3, -0.4, -0.4, -4]
    np.testing.assert_allclose(mq.to_numpy(gradients["holder.scale"]), [sum(slopes)], rtol=1e-5)


@pytest.mark.only("torch")
def test_a_checkpoint_whose_graph_lacks_the_estimator_still_loads_into_the_model():
    path, x = ROOT / "tests/frozen/without-estimator.safetensors", random(8, 4)
    with pytest.warns(UserWarning, match="now has the file's nodes"):
        q = mq.load(path, into=mq.quantize(native(CALLS["dorefa_activation"]), example=x))
    np.testing.assert_array_equal(mq.predict(q, x), mq.predict(mq.load(path), x))
    assert np.abs(mq.predict(q, x) - np.rint(np.clip(x, 0, 1) * 3) / 3).mean() < 0.02
    fresh = mq.quantize(native(CALLS["dorefa_activation"]), example=x)
    with pytest.warns(UserWarning, match="straight-through.*Calibrate"):
        mq.load_state_dict(fresh, mq.state_dict(q))
    np.testing.assert_allclose(mq.predict(mq.calibrate(fresh, x), x), mq.predict(q, x), atol=0.01)


def test_the_framework_can_go_on_with_a_result_of_whole_numbers():
    table, x = random(4, 3), random(5, 4)
    picked = mq.trace(native(lambda x: ops.take(mq.tensor(table), ops.argmax(x), axis=0)), x)
    np.testing.assert_array_equal(mq.predict(picked, x), table[x.argmax(-1)])
    ids = np.int32([[-2, 3], [1, 0]])
    clipped = mq.trace(native(lambda ids: ops.maximum(ids, 1) + ids), ids)
    np.testing.assert_array_equal(mq.predict(clipped, ids), np.maximum(ids, 1) + ids)


def test_stochastic_rounding_needs_a_seed():
    with refused(ValueError, "stochastic_round", "seed="):
        mq.trace(native(quant.stochastic_round), random(2, 4))


def test_an_estimator_whose_value_is_a_constant_is_not_converted():
    q = calibrated(native(lambda x: x + ops.straight_through(mq.tensor(1.0), ops.mean(x))), random(8, 4))
    with refused(ValueError, "'straight_through' has a value that does not depend on the inputs"):
        mq.convert(q)
    x = random(8, 4)
    np.testing.assert_allclose(from_file(mq.export(q, "net.onnx").path, x)[0], x + 1, atol=0.05)


def slope_in_training(q, x):
    holder = nn.Module()
    holder.x = nn.Parameter(x)
    with mode(q, True):
        return mq.to_numpy(mq.value_and_grad(lambda: ops.sum(q(holder.x * 1.0)), holder)()[1]["x"])


@pytest.mark.parametrize("host", [native, graphs.Lambda])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: quant.fake_quant(x, 0.7, 0, -1, 1),
        quant.binary,
        lambda x: ops.straight_through(ops.sign(x) * 0.7, ops.clip(x, -0.99, 0.99)),
        lambda x: x + ops.stop_gradient(ops.sign(x) * 0.7 - x),
        lambda x: (ops.stop_gradient(ops.sign(x)) - ops.stop_gradient(x) + x) * 0.7 + 0.0 * x,
    ],
    ids=["fake_quant", "binary", "straight_through", "written out", "written out in a chain"],
)
def test_an_estimators_values_at_the_ends_of_their_range_keep_their_gradient(host, function):
    x = np.float32([[-0.9, 0.8], [0.6, -0.5]])
    q = calibrated(host(function), np.float32([[-1, 1], [0.1, -0.1]]))
    np.testing.assert_allclose(slope_in_training(q, x), slope_in_training(host(function), x), rtol=1e-5)
    assert slope_in_training(q, x).min() > 0.69


@pytest.mark.parametrize("bound", [0.4, 0.7])
def test_a_learned_bound_gets_the_gradient_of_both_sides(bound):
    holder, x = nn.Module(), np.float32([[-2, -1, 0], [1, 1.5, 2]])
    holder.k = nn.Parameter(np.float32(bound))
    q = calibrated(subclassed(lambda self, x: ops.clip(x, -self.holder.k, self.holder.k), holder=holder), x)
    with mode(q, True):
        _, gradients = mq.value_and_grad(lambda: ops.sum(ops.abs(q(mq.tensor(x)))), q)()
    assert mq.to_numpy(gradients["holder.k"]) == 5


def test_a_weight_with_a_computed_surrogate_is_deployed():
    holder, x = nn.Module(), random(8, 3)
    holder.w = nn.Parameter(np.float32([[0.5], [-0.25], [2.25]]))

    def forward(self, x):
        return ops.matmul(x, ops.straight_through(ops.sign(self.holder.w), ops.clip(self.holder.w, -1.0, 1.0)))

    q = calibrated(subclassed(forward, holder=holder), x)
    np.testing.assert_allclose(mq.convert(q)(x), x @ [[1], [-1], [1]], atol=0.05)


def test_an_estimator_of_a_mask_reaches_onnx():
    x = random(8, 4)
    q = calibrated(graphs.Lambda(lambda x: ops.straight_through(x > 0.0, ops.sigmoid(x))), x)
    np.testing.assert_array_equal(from_file(mq.export(q, "net.onnx").path, x)[0], mq.predict(q, x))


def test_a_surrogate_shifts_no_name_and_adds_no_cost():
    def forward(self, x):
        return ops.straight_through(ops.round(x), self.body(x) * 2.0) * 3.0

    q = calibrated(subclassed(forward, body=nn.Linear(4, 4)), random(8, 4))
    assert list(rows(q)) == ["input", "round", "straight_through", "multiply"]
