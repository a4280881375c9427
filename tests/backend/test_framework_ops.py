"""Our quantizers against the frameworks' own. Conformance holds every backend to the same formulas."""

import numpy as np
import pytest

import multiquant as mq
from multiquant import nn, ops
from multiquant.conformance import formulas


def awkward(steps):
    columns = [formulas.awkward_values(1_000_000 // len(steps), step, seed) for seed, step in enumerate(steps)]
    x = np.stack(columns, 1)
    return np.where(np.abs(x) < 1e20, x, 0)


def value_and_input_gradient(function, x):
    _, (grad,) = mq.value_and_grad(lambda x: ops.sum(function(x)))(x)
    return mq.to_numpy(function(mq.tensor(x))), mq.to_numpy(grad)


@pytest.mark.only("torch")
@pytest.mark.parametrize(("qmin", "qmax", "zero"), [(0, 255, 131), (-127, 127, 0), (-8, 7, 2)])
@pytest.mark.parametrize("scales", [[0.1], [0.037], [0.1, 0.5, 1 / 3, 7.3]])
def test_fake_quant_equals_torch(qmin, qmax, zero, scales):
    import torch

    x, scales = awkward(scales), np.float32(scales)
    zeros = np.full(len(scales), zero, np.int32)

    def own(x):
        if len(scales) == 1:
            return torch.fake_quantize_per_tensor_affine(x, float(scales[0]), zero, qmin, qmax)
        return torch.fake_quantize_per_channel_affine(x, torch.tensor(scales), torch.tensor(zeros), 1, qmin, qmax)

    expected = value_and_input_gradient(own, x)
    ours = value_and_input_gradient(lambda x: mq.quant.fake_quant(x, scales, zeros, qmin, qmax, axis=1), x)
    np.testing.assert_array_equal(ours, expected)
    np.testing.assert_array_equal(formulas.fake_quant(x, scales, zeros, qmin, qmax)[:2], expected)


@pytest.mark.only("torch")
def test_a_learned_step_equals_torchs_learnable_op():
    import torch

    x = mq.tensor(np.random.default_rng(0).normal(size=(50, 40)))
    quantizer = nn.Quantizer("int3/full", role="weights")
    quantizer(x).square().sum().backward()
    step = torch.tensor([quantizer.scale.item()], requires_grad=True)
    expected = torch._fake_quantize_learnable_per_tensor_affine(x, step, torch.zeros(1), -4, 3, (2000 * 3) ** -0.5)
    expected.square().sum().backward()
    assert torch.equal(quantizer(x), expected)
    assert quantizer.step.grad.item() == pytest.approx(step.grad.item(), rel=1e-4)


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize(("bits", "narrow"), [(8, False), (8, True), (3, False), (16, False)])
@pytest.mark.parametrize("ranges", [[(-6, 6)], [(-1.2, 1.8)], [(1, 4)], [(-6, 6), (0, 6), (-0.1, 63.65), (-3, -1)]])
@pytest.mark.slow
def test_fake_quant_min_max_equals_tensorflow(bits, narrow, ranges):
    import tensorflow as tf

    low, high = np.float32(ranges).T
    by_channel = len(ranges) > 1
    x = awkward((high - low) / (2**bits - 1 - narrow))

    def own(x):
        if by_channel:
            return tf.quantization.fake_quant_with_min_max_vars_per_channel(x, low, high, bits, narrow)
        return tf.quantization.fake_quant_with_min_max_vars(x, low[0], high[0], bits, narrow)

    def ours(x):
        return mq.quant.fake_quant_min_max(x, low, high, bits=bits, narrow_range=narrow, per_channel=by_channel)

    expected = value_and_input_gradient(own, x)
    np.testing.assert_array_equal(value_and_input_gradient(ours, x), expected)
    values, below, above = formulas.fake_quant_min_max(x, low, high, bits, narrow, by_channel)
    np.testing.assert_array_equal((values, ~(below | above)), expected)
