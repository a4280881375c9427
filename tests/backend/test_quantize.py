import dataclasses

import numpy as np
import pytest
from helpers import (
    array,
    assert_near,
    assert_same_state,
    calibrated,
    everywhere,
    few_digits,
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

IMAGE = random(1, 8, 8, 1)


def specs(q):
    return {name: (row["weights"], row["activations"]) for name, row in rows(q).items()}


def test_a_layer_its_norm_and_relu_have_one_quantizer():
    q = calibrated(small_net(), few_digits()[0])
    assert specs(q) == {
        "input": (None, "uint8"),
        "0": ("int8/channel", "uint8"),
        "3": (None, "uint8"),
        "4": ("int8/channel", "uint8"),
    }
    assert rows(q)["0"]["fused"] == {"1": "batch_norm", "2": "relu"}
    assert rows(q)["0"]["range"][0] == 0


def test_pooling_and_reshapes_keep_their_inputs_grid():
    def forward(self, x):
        return ops.transpose(ops.reshape(self.average(self.most(x)), (-1, 2, 2)), (0, 2, 1))

    x = random(16, 8, 8, 1)
    q = calibrated(model(forward, most=nn.MaxPool2d(2), average=nn.AvgPool2d(2)), x)
    assert [name for name in mq.state_dict(q) if name.endswith(".max")] == ["input.output_quant.max"]
    codes = mq.predict(q, x) / q.input.output_quant.scale
    np.testing.assert_allclose(codes, np.rint(codes), atol=1e-4)


def test_a_branch_that_others_read_keeps_its_own_grid():
    def forward(self, x):
        shared = self.a(x)
        return ops.concat([shared, self.pool(self.b(shared)), ops.concat([self.c(x), self.d(x)])])

    layers = {name: nn.Conv2d(1, 1, 1) for name in "abcd"}
    q = calibrated(model(forward, pool=nn.MaxPool2d(1), **layers), random(8, 2, 2, 1))
    ranges = {name: row["range"] for name, row in rows(q).items()}
    assert len({ranges[name] for name in ("b", "pool", "c", "d", "concat", "concat_1")}) == 1
    assert [name for name in mq.state_dict(q) if name.endswith("output_quant.max")] == [
        f"{name}.output_quant.max" for name in ("a", "input", "concat_1")
    ]


def test_a_bias_is_rounded_to_its_accumulators_grid():
    net = with_state(nn.Linear(1, 1), {"weight": 127, "bias": 2.4})
    q = calibrated(net, span(0, 255, 1), mq.Config(overrides={"output": {"activations": "float"}}))
    assert mq.predict(q, array([[0], [1]])).tolist() == [[2], [129]]


def test_inputs_and_outputs_get_eight_bits_unless_named():
    found = specs(mq.quantize(small_net(), mq.Config("int4", "uint4"), example=IMAGE))
    assert [found[name][1] for name in ("input", "0", "4")] == ["uint8/ema", "uint4", "uint8/ema"]
    named = {"input": {"activations": "uint3"}, "output": {"activations": "int5"}}
    found = specs(mq.quantize(small_net(), mq.Config("int4", "uint4", overrides=named), example=IMAGE))
    assert [found[name][1] for name in ("input", "0", "4")] == ["uint3", "uint4", "int5"]


def test_a_final_softmax_has_a_fixed_scale_and_is_unrounded_in_training():
    q, x = mq.quantize(model(lambda self, x: ops.softmax(x)), example=random(1, 5)), random(9, 5)
    assert q.softmax.output_quant.scale == 1 / 256
    np.testing.assert_allclose(mq.to_numpy(q(x)).sum(-1), 1, atol=1e-6)
    assert not (mq.predict(q, x) * 256 % 1).any()


def test_later_overrides_win_key_by_key_and_any_member_names_a_unit():
    overrides = {"[04]": {"weights": "int4", "activations": "uint6"}, "2": {"activations": "uint5"}, "4": "float"}
    found = specs(mq.quantize(small_net(), mq.Config(overrides=overrides), example=IMAGE))
    assert (found["0"], found["4"]) == (("int4", "uint5"), ("float", "float"))


def test_an_override_that_matches_nothing_lists_the_nearest_names():
    net = model(lambda self, x: self.body(x), body=small_net())
    assert specs(mq.quantize(net, mq.Config(overrides={"body/4": "float"}), example=IMAGE))["body.4"][0] == "float"
    with refused(ValueError, "'bdy.4'", "'body.4'"):
        mq.quantize(net, mq.Config(overrides={"bdy.4": "float"}), example=IMAGE)


def test_a_config_is_frozen_and_checked_at_once():
    with pytest.raises(dataclasses.FrozenInstanceError):
        mq.Config().delay = 3
    with refused(ValueError, "activations", "group"):
        mq.Config(activations="uint8/group32")
    with refused(ValueError, "'weight'", "'weights'"):
        mq.Config(overrides={"a": {"weight": "int8"}})
    with refused(ValueError, "'int8'", "{'weights'"):
        mq.Config(overrides={"a": "int8"})


def test_written_quantizers_are_kept_and_a_configs_are_replaced():
    net = nn.Sequential(
        nn.Linear(4, 4, weight_quant="int5", input_quant="uint6"),
        nn.BatchNorm(4),
        nn.Quantizer("uint7"),
        nn.Linear(4, 2),
    )
    first = calibrated(net, random(32, 4))
    again = mq.quantize(first, mq.Config("int4/channel", "uint4"), example=random(1, 4))
    assert specs(again) == {
        "input": (None, "float"),
        "0.input_quant": (None, "uint6"),
        "0": ("int5", "float"),
        "2": (None, "uint7"),
        "3": ("int4/channel", "uint8/ema"),
    }
    kept = mq.state_dict(net).keys()
    assert_same_state(*({name: mq.state_dict(q)[name] for name in kept} for q in (again, first)))
    assert rows(again)["3"]["note"] == "has seen no data"


def test_children_may_be_called_input_and_output():
    net = model(lambda self, x: self.output(self.input(x)), input=nn.Linear(3, 4), output=nn.Linear(4, 2))
    q = calibrated(net, random(32, 3))
    mq.save(q, "q")
    assert list(mq.parameters(mq.load("q"))) == ["input.weight", "input.bias", "output.weight", "output.bias"]
    np.testing.assert_allclose(mq.predict(mq.load("q"), random(32, 3)), mq.predict(net, random(32, 3)), atol=0.03)


def test_summary_shows_names_as_text():
    net = model(lambda self, x: getattr(self, "[bold]<b>")(x), **{"[bold]<b>": nn.Linear(2, 2)})
    for shown in (net, mq.quantize(net, example=random(1, 2))):
        assert "[bold]<b>" in str(mq.summary(shown))
        assert "[bold]&lt;b&gt;" in mq.summary(shown)._repr_html_()


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int32", "float32"])
def test_indices_are_never_quantized(dtype):
    net, tokens = nn.Sequential(nn.Flatten(), nn.Embedding(200, 4)), np.arange(200).reshape(50, 2, 2).astype(dtype)
    np.testing.assert_allclose(mq.predict(calibrated(net, tokens), tokens), mq.predict(net, tokens), atol=1e-3)


def test_a_softmax_is_final_through_a_reshape_too():
    q = mq.quantize(model(lambda self, x: ops.flatten(ops.softmax(x))), example=random(1, 2))
    assert mq.to_numpy(q(array([[4, -4]])))[0, 1] == pytest.approx(np.exp(-8), rel=0.1)


def test_a_quantizer_in_place_of_a_spec_takes_the_role_and_a_stream_of_its_own():
    given = nn.Quantizer("int8/stochastic")
    assert nn.Linear(2, 2, weight_quant=given).weight_quant.role == "weights"
    assert len({int(mq.state_dict(nn.Linear(2, 2, input_quant=given))["input_quant.draws"]) for _ in range(2)}) == 2
    assert "1" in rows(mq.quantize(small_net(), mq.Config(given), example=IMAGE))["0"]["fused"]


@pytest.mark.parametrize(
    "masked",
    [
        lambda x: ops.where(x > 0, x, -1e9),
        lambda x: ops.where(x > 0, x, -np.inf),
        lambda x: x + ops.where(x > 0, 0.0, 1.0) * -1e4,
        lambda x: x + mq.tensor([0, 0, 0, -1e9]),
    ],
)
def test_a_mask_does_not_flatten_its_softmax(masked):
    q, x = calibrated(model(lambda self, x: ops.softmax(masked(x))), array([[3, 1, 0.5, -1]])), array([[3, 1, 0.5, -1]])
    np.testing.assert_allclose(mq.predict(q, x)[0], [*np.exp(x[0, :3]) / np.exp(x[0, :3]).sum(), 0], atol=2 / 256)
    assert mq.convert(q)(x)[0, 3] == 0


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


@pytest.mark.parametrize(("spec", "size"), [("int8/channel", 262_144), ("int4/channel", 131_072)])
def test_summary_counts_packed_weights(spec, size):
    q = mq.quantize(nn.Linear(512, 512, bias=False), mq.Config(spec), example=random(1, 512))
    assert rows(q)["linear"]["bytes"] == size + 4 * 512


@pytest.mark.parametrize("spec", ["int8/channel", "int8", "uint8", "int4/channel", "int8/pow2", "int16"])
def test_a_large_bias_widens_the_weight_scale(spec):
    q = calibrated(with_state(nn.Linear(1, 2), {"weight": 1e-7, "bias": [3, -2]}), span(0, 1, 1), mq.Config(spec))
    assert_near(q, array([[0], [0.3], [1]]), [[3, -2]] * 3, spec)
