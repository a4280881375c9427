"""Faults that users of other quantization tools have met."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as schema
from helpers import (
    FORMATS,
    array,
    assert_same_state,
    calibrated,
    everywhere,
    few_digits,
    from_file,
    model,
    random,
    refused,
    rows,
    small_net,
    span,
    with_state,
)

import multiquant as mq
from multiquant import nn, ops


def assert_near(q, inputs, expected, weights="int8"):
    """Within two steps of the output's grid, by predict, by convert and from both files."""
    for result in everywhere(q, inputs, weights):
        np.testing.assert_allclose(result, expected, rtol=0, atol=2 * mq.convert(q).outputs[0].scale)


def test_relu_survives_symmetric_activations():
    net = with_state(nn.Sequential(nn.Linear(1, 1), nn.ReLU()), {"0.weight": 1})
    q = calibrated(net, span(-1, 1, 1), mq.Config(activations="int8"))
    assert [y.tolist() for y in everywhere(q, array([[-1], [-0.5]]))] == [[[0], [0]]] * 4
    assert_near(q, array([[1]]), [[1]])


def test_concatenated_inputs_share_one_scale():
    q = calibrated(model(lambda self, a, b: ops.concat([a, b])), (span(0, 1, 1), span(-4, 12, 2)))
    assert q.concat.output_quant.scale == np.float32(16 / 255)
    assert {row["range"] for row in rows(q).values()} == {(-4, 12)}
    for result in everywhere(q, (array([[1]]), array([[-4, 12]]))):
        np.testing.assert_allclose(result, np.array([[16, -64, 191]]) * 16 / 255, rtol=1e-6)


@pytest.mark.parametrize(
    ("spec", "scale", "codes"), [("last", 0.2, [-7, -3, 1, 3]), ("last/full", 0.175, [-8, -3, 1, 4])]
)
def test_weights_have_the_stated_scale_and_codes(spec, scale, codes):
    net = with_state(nn.Linear(4, 1), {"weight": [[-1.4], [-0.55], [0.25], [0.65]]})
    q = calibrated(net, span(0, 1, 4), mq.Config(f"int4/{spec}", "float"))
    assert q.linear.weight_quant.scale == pytest.approx(scale)
    np.testing.assert_allclose(mq.predict(q, np.eye(4))[:, 0], np.multiply(codes, scale), rtol=1e-6)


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


@pytest.mark.parametrize("rule", ["minmax", "ema", "percentile", "mse", "learned"])
def test_all_zero_calibration_does_not_collapse_a_range(rule):
    quantizer, zeros = nn.Quantizer(f"uint8/{rule}"), np.zeros((8, 4), np.float32)
    mq.calibrate(quantizer, [zeros, zeros])
    assert not mq.predict(quantizer, zeros).any()
    assert 0 < quantizer.scale < np.inf
    mq.calibrate(quantizer, [zeros, zeros, span(0, 3, 4)])
    assert quantizer.range == (0, 3) if rule == "minmax" else quantizer.range[1] > 0.9


@pytest.mark.parametrize("rule", ["minmax", "ema", "percentile", "mse", "learned"])
def test_calibration_ignores_what_is_not_finite(rule):
    dirty = mq.calibrate(nn.Quantizer(f"uint8/{rule}"), array([-np.inf, -1, 2, np.inf, np.nan]))
    assert dirty.range == mq.calibrate(nn.Quantizer(f"uint8/{rule}"), array([-1, 2])).range
    np.testing.assert_allclose(dirty.range, (-1, 2), atol=0 if rule in ("minmax", "ema") else 1e-3)


@pytest.mark.trains
def test_a_learned_step_stays_positive():
    quantizer, x = nn.Quantizer("int4"), np.linspace(-0.01, 0.01, 41, dtype=np.float32)[None]
    optimizer = mq.optim.SGD(quantizer, lr=1)
    for _ in range(100):
        optimizer.step(mq.value_and_grad(lambda: ops.sum(ops.abs(quantizer(x))), quantizer)()[1])
        assert 0 < quantizer.scale < np.inf
        assert (mq.to_numpy(quantizer(x)) * x >= 0).all()


def applied_twice():
    return model(lambda self, x: self.fc(self.fc(x)), fc=nn.Linear(2, 2, bias=False))


def sharing_a_parameter():
    net = model(lambda self, x: self.b(self.fc(x)), fc=nn.Linear(2, 2, bias=False), b=nn.Linear(2, 2, bias=False))
    net.b.weight = net.fc.weight
    return net


@pytest.mark.trains
@pytest.mark.parametrize("build", [applied_twice, sharing_a_parameter])
def test_tied_weights_stay_tied_after_save_and_load(build):
    w, x = array([[1, -0.5], [0.5, 1]]) * 127 / 128, array([[1, 2]])
    q = mq.quantize(with_state(build(), {"fc.weight": w}), mq.Config("int16", "float"), example=x)
    assert list(mq.parameters(q)) == ["fc.weight"]
    _, grads = mq.value_and_grad(lambda: ops.sum(q(x)), q)()
    ones = np.ones((1, 2))
    np.testing.assert_allclose(grads["fc.weight"], (x @ w).T @ ones + x.T @ ones @ w.T, rtol=1e-4)
    mq.optim.SGD(q, 0.1).step(grads)
    mq.save(q, "tied")
    loaded = mq.load("tied")
    assert list(mq.parameters(loaded)) == ["fc.weight"]
    assert build is applied_twice or loaded.b.weight is loaded.fc.weight
    stepped = w - 0.1 * mq.to_numpy(grads["fc.weight"])
    np.testing.assert_allclose(mq.predict(loaded, x), x @ stepped @ stepped, rtol=1e-3)


def test_nested_layers_are_quantized_and_can_be_overridden():
    net = model(lambda self, x: self.body(x), body=nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)))
    plain = rows(mq.quantize(net, example=random(1, 3)))
    kept = rows(mq.quantize(net, mq.Config(overrides={"body.*": "float"}), example=random(1, 3)))
    for name in ("body.0", "body.1"):
        assert (plain[name]["weights"], plain[name]["activations"]) == ("int8/channel", "uint8")
        assert (kept[name]["weights"], kept[name]["activations"]) == ("float", "float")


def test_conv1d_pads_at_the_end():
    q = calibrated(with_state(nn.Conv1d(1, 1, 2, padding="same"), {"weight": 1}), span(0, 4, 4, 1))
    assert rows(q)["conv1d"]["weights"] == "int8/channel"
    assert_near(q, array([[[1], [2], [3], [4]]]), [[[3], [5], [7], [4]]])


def test_a_skip_connection_written_in_place_becomes_an_add():
    def forward(self, x):
        h = self.fc(x)
        h += x
        return h

    q = calibrated(with_state(model(forward, fc=nn.Linear(1, 1)), {"fc.weight": 2}), span(0, 1, 1))
    assert rows(q)["add"]["activations"] == "uint8"
    assert_near(q, array([[0.5]]), [[1.5]])


@pytest.mark.parametrize("restore", [lambda q, saved: mq.load("q", into=q), mq.load_state_dict])
def test_state_loads_into_a_model_that_never_ran(restore):
    x = random(32, 2)
    q = calibrated(nn.Linear(2, 3), x)
    mq.save(q, "q")
    fresh = mq.quantize(nn.Linear(2, 3), example=x)
    restore(fresh, mq.state_dict(q))
    np.testing.assert_array_equal(mq.predict(fresh, x), mq.predict(q, x))


@pytest.mark.trains
def test_learned_steps_do_not_start_again_after_loading():
    x, y = few_digits()
    q = mq.quantize(small_net(), mq.Config("int4", "uint4"), example=x)
    mq.fit(q, (x, y), batch_size=64)
    mq.save(q, "q")
    loaded = mq.load("q").train()
    loaded(10 * x)
    saved, after = ({k: v for k, v in mq.state_dict(m).items() if k.endswith(".step")} for m in (q, loaded))
    assert len(saved) == 3
    assert_same_state(after, saved)


@pytest.mark.parametrize(("spec", "size"), [("int8/channel", 262_144), ("int4/channel", 131_072)])
def test_summary_counts_packed_weights(spec, size):
    q = mq.quantize(nn.Linear(512, 512, bias=False), mq.Config(spec), example=random(1, 512))
    assert rows(q)["linear"]["bytes"] == size + 4 * 512


@pytest.mark.trains
def test_ranges_do_not_move_in_eval():
    x, y = few_digits()
    states = []
    for validation in (None, (100 * x, y)):
        mq.seed(0)
        q = mq.quantize(small_net(), mq.Config(delay=2), example=x)
        mq.fit(q, (x, y), epochs=2, validation=validation)
        states.append(mq.state_dict(q))
    assert_same_state(states[1], states[0])
    mq.predict(q, 100 * x)
    mq.evaluate(q, (100 * x, y))
    mq.export(q, "net.onnx", check=100 * x)
    assert q.training
    q.eval()(100 * x)
    assert_same_state(mq.state_dict(q), states[0])


def conv_and_norm(**state):
    net = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm(2))
    return with_state(net, {"0.weight": 0.8, "1.bias": [0.5, 0]} | {f"1.{name}": x for name, x in state.items()})


WEIGHT_SPECS = ["int8/channel", "int8", "uint8/channel", "int4/channel", "int8/pow2", "binary", "dorefa3"]


@pytest.mark.parametrize("spec", WEIGHT_SPECS)
def test_a_zero_gamma_gives_its_bias(spec):
    q = calibrated(conv_and_norm(weight=[0, 1]), span(0, 1, 2, 2, 1), mq.Config(spec))
    for result in everywhere(q, span(0, 1, 2, 2, 1), spec):
        np.testing.assert_allclose(result[..., 0], 0.5, atol=2 / 255)


@pytest.mark.trains
@pytest.mark.parametrize("spec", WEIGHT_SPECS)
@pytest.mark.parametrize("training", [True, False])
def test_a_zero_gamma_gets_a_gradient(spec, training):
    x = span(0, 1, 2, 2, 1)
    q = calibrated(conv_and_norm(weight=[0, 1]), x, mq.Config(spec)).train(training)
    loss, grads = mq.value_and_grad(lambda: ops.mse(q(x), np.repeat(3 * x, 2, -1)), q)()
    assert all(np.isfinite(mq.to_numpy(value)).all() for value in (loss, *grads.values()))
    assert mq.to_numpy(grads["1.weight"])[0] < -0.01


def test_zero_running_variance_stays_finite():
    q = calibrated(conv_and_norm(running_var=[0, 1e-12]), span(0, 1, 2, 2, 1))
    assert_near(q, np.ones((1, 2, 2, 1)), np.broadcast_to(0.8 / np.sqrt(1e-5) + array([0.5, 0]), (1, 2, 2, 2)))
    assert all(np.isfinite(value).all() for value in mq.state_dict(q).values())


def reused_output(self, a, b):
    h = self.conv(a)
    return self.bn(h) + h


@pytest.mark.parametrize("forward", [lambda self, a, b: self.bn(self.conv(a)) + self.conv(b), reused_output])
def test_folding_leaves_other_uses_of_a_layer_alone(forward):
    net = with_state(model(forward, conv=nn.Conv2d(1, 1, 1), bn=nn.BatchNorm(1)), {"conv.weight": 1, "bn.weight": 3})
    x, ones = span(0, 1, 1, 1, 1), np.ones((1, 1, 1, 1))
    assert_near(calibrated(net, (x, x)), (ones, ones), 4 * ones)


@pytest.mark.parametrize("spec", ["int8/channel", "int8", "uint8", "int4/channel", "int8/pow2", "int16"])
def test_a_large_bias_widens_the_weight_scale(spec):
    q = calibrated(with_state(nn.Linear(1, 2), {"weight": 1e-7, "bias": [3, -2]}), span(0, 1, 1), mq.Config(spec))
    assert_near(q, array([[0], [0.3], [1]]), [[3, -2]] * 3, spec)


@pytest.mark.trains
@pytest.mark.parametrize("spec", ["binary", "ternary", "dorefa2"])
def test_low_bit_layers_get_gradients(spec):
    layer = nn.Conv2d(1, 2, 2, weight_quant=spec)
    before = mq.state_dict(layer)["weight"]
    _, grads = mq.value_and_grad(lambda: ops.mse(layer(random(4, 3, 3, 1)), random(4, 2, 2, 2)), layer)()
    assert sorted(grads) == ["bias", "weight"]
    assert all(np.isfinite(grad).all() and grad.all() for grad in map(mq.to_numpy, grads.values()))
    mq.optim.SGD(layer, 0.1).step(grads)
    assert (mq.state_dict(layer)["weight"] != before).all()


def test_a_model_without_ranges_is_refused():
    q = mq.quantize(small_net(), example=few_digits()[0])
    with refused(ValueError, "'input.output_quant'", "mq.calibrate", "mq.fit"):
        mq.predict(q, few_digits()[0])
    with refused(ValueError, "mq.calibrate"):
        mq.evaluate(q, few_digits())
