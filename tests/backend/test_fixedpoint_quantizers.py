import copy

import numpy as np
import pytest
from helpers import array, assert_same_state, few_digits, model, random, refused

import multiquant as mq
from multiquant import nn, ops
from multiquant.fixedpoint import (
    AlignedWeightQuantizer,
    Dequantizer,
    FixedPoint,
    OutputQuantizer,
    QFloat,
    WeightQuantizer,
    record_quantization_variables,
    recording,
)

WEIGHTS = array([[0.7, -0.1], [-0.32, 0.35]])


def listed(x):
    return mq.to_numpy(x).tolist()


def parts(x):
    return listed(x.values), x.value_bits, listed(x.frac_bits)


class Dense(nn.Module):
    def __init__(self, inputs, outputs, axis="per-tensor"):
        super().__init__()
        self.weight, self.bias = nn.Parameter(random(inputs, outputs) / inputs**0.5), nn.Parameter(np.zeros(outputs))
        self.weights_, self.biases, self.out = WeightQuantizer(4), AlignedWeightQuantizer(), OutputQuantizer(axis=axis)

    def forward(self, x):
        total = x.promote(24) @ self.weights_(self.weight)
        return self.out(total + self.biases(self.bias, total))


def net():
    def forward(self, x):
        hidden = self.first(FixedPoint.quantize(ops.flatten(x), 7, 6))
        return self.floats(self.second(hidden.clamp(FixedPoint(0, 7, hidden.frac_bits))))

    return model(forward, first=Dense(64, 24), second=Dense(24, 10), floats=Dequantizer())


def test_a_weight_quantizer_scales_each_channel_to_its_greatest_magnitude():
    q = WeightQuantizer()(WEIGHTS)
    assert parts(q) == ([[7, -2], [-3, 7]], 3, 0)
    np.testing.assert_array_equal(mq.to_numpy(q.scales), array([0.7, 0.35]) / 7)
    assert parts(WeightQuantizer(axis=None)(WEIGHTS))[0] == [[7, -1], [-3, 4]]
    assert parts(WeightQuantizer(3, signed=False)(WEIGHTS[1])) == ([-6, 7], 3, 0)
    assert parts(WeightQuantizer(fp_quantizer=True)(WEIGHTS * array([8, 1]))) == ([[6, -1], [-3, 3]], 3, [0, 3])
    assert listed(WeightQuantizer()(np.zeros((2, 1))).scales) == listed(array([1e-6]))
    depthwise = WeightQuantizer(axis=-2)(WEIGHTS[None, :, :, None])
    assert (parts(depthwise)[0], tuple(depthwise.scales.shape)) == ([[[[7], [-2]], [[-3], [7]]]], (2, 1))


def test_an_aligned_weight_quantizer_takes_the_format_of_the_other_operand():
    other, bias = QFloat(FixedPoint(np.zeros((1, 2)), 20, 4), 0.5), array([0.3, 100.3])
    quantizer = AlignedWeightQuantizer()
    with recording(True):
        q = quantizer(bias, other)
    # In steps of the scale 0.6 and 200.6, which 7 bits span with 7 (capped at 4) and -1 fractional bits.
    assert parts(q) == parts(quantizer.qweights.value) == ([10, 3200], 20, 4)
    assert (listed(quantizer.shift.value), listed(q.scales)) == ([0, 5], 0.5)
    assert parts(AlignedWeightQuantizer(4)(bias, other)) == ([0, 3072], 20, 4)


def test_an_output_quantizer_rescales_to_its_range_and_records_the_shift():
    quantizer, x = OutputQuantizer(), FixedPoint([[100, -102, 3000]], 15, 9)
    assert parts(quantizer(x)) == ([[25, -25, 127]], 7, 7)
    mq.load_state_dict(quantizer, {"range_max": array(3), "rescaling_rate": array(2)})
    with recording(True):
        assert parts(quantizer(QFloat(x, 0.15))) == ([[2, -2, 56]], 7, 5)
    assert (parts(quantizer.qscales.value), listed(quantizer.shift.value)) == ((154, 8, 9), -13)
    assert parts(OutputQuantizer(buffer_bitwidth=15)(QFloat(x, 0.3))) == ([[8, -8, 16]], 7, 7)


def test_the_product_with_the_scales_is_exact_past_float32():
    code = 2**23 + (2**18 - 1) * pow(193, -1, 2**19) % 2**19  # its product is 1 below a tie
    x = QFloat(FixedPoint([code], 24, 26), 193 / 256)
    assert parts(OutputQuantizer(16)(x)) == ([code * 193 >> 19], 15, 15)


def test_a_dequantizer_gives_floats_and_records_each_format():
    x, one, several = FixedPoint([3, -1], 7, 1), Dequantizer(), Dequantizer()
    with recording(True):
        assert listed(one(x)) == [1.5, -0.5]
        assert [listed(y) for y in several([QFloat(x, 4), array([0.25])])] == [[6, -2], [0.25]]
    assert type(one(x)) is type(mq.tensor(1.0))
    assert (listed(one.frac_bits.value), one.scales) == (1, None)
    assert (listed(several.frac_bits[0].value), listed(several.scales[0].value), several.scales[1]) == (1, 4, None)


@pytest.mark.parametrize(
    ("mistake", "kind", "phrase"),
    [
        (lambda x: WeightQuantizer(1), ValueError, "bitwidth"),
        (lambda x: WeightQuantizer()(x), ValueError, "float weights"),
        (lambda x: WeightQuantizer(axis=0)(WEIGHTS), ValueError, "axis=0"),
        (lambda x: AlignedWeightQuantizer()(WEIGHTS, x), ValueError, "QFloat"),
        (lambda x: OutputQuantizer()(WEIGHTS), TypeError, "FixedPoint.quantize"),
        (lambda x: OutputQuantizer()(x), ValueError, "only 7"),
        (lambda x: OutputQuantizer(axis="channel"), ValueError, "'channel'"),
        (lambda x: OutputQuantizer(4, axis="per-axis")(x), ValueError, "three or more"),
        (lambda x: OutputQuantizer(4, buffer_bitwidth=6)(QFloat(x, 1)), ValueError, "buffer_bitwidth"),
        (lambda x: mq.predict(WeightQuantizer(), WEIGHTS), TypeError, "Dequantizer"),
        (lambda x: mq.trace(WeightQuantizer(), WEIGHTS), ValueError, "without tracing"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(mistake, kind, phrase):
    with refused(kind, phrase):
        mistake(FixedPoint([[1, 2]], 7, 0))


def test_calibrate_finds_the_greatest_magnitudes_through_unclipped_layers():
    def forward(self, x):
        first = self.first(FixedPoint.quantize(x, 20, 8))
        return self.second(first.promote(15) << 1).to_float()

    made = model(forward, first=OutputQuantizer(axis="per-axis"), second=OutputQuantizer())
    x = array([[[-12, 0.5]], [[3, 1.5]], [[1, -0.25]]])
    mq.calibrate(made, x, batch_size=2)
    found = {name: value.tolist() for name, value in mq.state_dict(made).items()}
    assert found == {
        "first.range_max": [12, 1.5],
        "first.rescaling_rate": [1, 1],
        "second.range_max": 24,
        "second.rescaling_rate": 1,
    }
    assert listed(made.first.frac_bits) == [3, 6]
    np.testing.assert_array_equal(mq.predict(made, x), x * 2)
    mq.save(made, "ranges.safetensors")
    fresh = model(forward, first=OutputQuantizer(axis="per-axis"), second=OutputQuantizer())
    np.testing.assert_array_equal(mq.predict(mq.load("ranges.safetensors", into=fresh), x), x * 2)


@pytest.mark.trains
def test_a_model_of_them_trains_and_is_saved_without_its_records():
    x, y = few_digits(128)
    made = mq.calibrate(net(), x)
    made.second.out.assign("range_max", 16.0)  # room for the logits to grow
    assert mq.evaluate(made, (x, y))["accuracy"] < 0.3
    mq.fit(made, (x, y), epochs=18, batch_size=128, lr=0.04)
    assert mq.evaluate(made, (x, y))["accuracy"] > 0.9
    before = mq.state_dict(made)
    record_quantization_variables(made)
    assert made.first.weights_.qweights.value.shape == (64, 24)
    assert_same_state(mq.state_dict(made), before)
    mq.save(made, "net.safetensors")
    loaded = mq.load("net.safetensors", into=net())
    assert loaded.first.weights_.qweights.value is None
    for twin in (loaded, copy.deepcopy(made)):
        np.testing.assert_array_equal(mq.predict(twin, x), mq.predict(made, x))


@pytest.mark.only("tensorflow")
@pytest.mark.slow
def test_tf_function_gives_the_eager_bits_and_records():
    import tensorflow as tf

    x = few_digits(16)[0]
    made = net()
    with recording(True):
        compiled = tf.function(made, input_signature=[tf.TensorSpec((None, 8, 8, 1))])
        compiled.get_concrete_function()
    made.first.weight.assign(random(64, 24, seed=1) / 8)
    np.testing.assert_array_equal(compiled(x), made(x))
    assert parts(made.first.weights_.qweights.value) == parts(WeightQuantizer()(made.first.weight))
    assert len(made.weights) == 8
