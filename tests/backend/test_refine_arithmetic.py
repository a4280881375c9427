"""The NumPy parts of `refine` and `search`, against their definitions."""

import itertools

import numpy as np
import pytest
from helpers import random
from hypothesis import given
from hypothesis import strategies as st
from refining import correlated

import multiquant as mq
from multiquant.backend_api import Window
from multiquant.ir.packed import from_bits, to_bits
from multiquant.ops import layers
from multiquant.quant.spec import scheme_of
from multiquant.refining import samples
from multiquant.refining.compensation import Loss
from multiquant.refining.damping import Losses
from multiquant.refining.levels import Levels
from multiquant.refining.rows import by_group, patches
from multiquant.searching.frontier import Frontier

pytestmark = pytest.mark.only("numpy")
SEEDS = st.integers(0, 10**6)


def scheme(spec):
    return scheme_of(mq.Spec.parse(spec), "weights")


def problem(inputs, seed):
    x, weight = correlated(200, inputs, seed=seed), random(inputs, 4, seed=seed)
    gram, damping = x.T @ x, np.full(inputs, 20, np.float32)
    levels = Levels.of(scheme("int3/channel"), np.float32([0.5, 0.6, 0.7, 0.8]), np.float32(0), weight.shape, 1)
    return Loss(lambda: (gram + np.diag(damping))[None]), gram.astype(float) + np.diag(damping), weight, levels


def loss_of(gram, errors):
    return np.einsum("io,ij,jo->o", errors, gram, errors)


@pytest.mark.parametrize("inputs", [1, 5, 64, 150])
def test_rounding_is_that_of_optimal_brain_quantization(inputs):
    loss, gram, weight, levels = problem(inputs, seed=inputs)
    scale, left, expected = levels.scale.ravel(), weight.astype(float), np.zeros(weight.shape)
    for i in reversed(range(inputs)):  # round one input, and move the others to their least loss
        expected[i] = np.clip(np.rint(left[i] / scale), -3, 3)
        inverse = np.linalg.inv(gram[: i + 1, : i + 1])
        left[: i + 1] -= np.outer(inverse[i] / inverse[i, i], left[i] - expected[i] * scale)
    codes, losses = loss.round(weight[None], levels)
    np.testing.assert_array_equal(codes[0], expected)
    np.testing.assert_allclose(losses.ravel(), loss_of(gram, weight - expected * scale), rtol=1e-3)


@given(st.integers(1, 80), SEEDS)
def test_descent_ends_where_no_single_code_can_do_better(inputs, seed):
    loss, gram, weight, levels = problem(inputs, seed)
    codes, scale = levels.nearest(weight[None]), levels.scale.ravel()
    while not np.array_equal(codes, after := loss.descend(weight[None], levels, codes)):
        assert (loss_of(gram, weight - after[0] * scale) <= loss_of(gram, weight - codes[0] * scale) * 1.0001).all()
        codes = after
    least = loss_of(gram, weight - codes[0] * scale)
    for i, step in itertools.product(range(inputs), (-1, 1)):
        moved = codes[0].copy()
        moved[i] = np.clip(moved[i] + step, -3, 3)
        assert (loss_of(gram, weight - moved * scale) >= least * 0.999).all()


@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 2), st.sampled_from([1, 2, 4]), st.integers(0, 2))
def test_patches_times_the_weight_are_the_convolution(size, stride, gap, groups, padding):
    x, weight, padding = (
        random(2, 7, 6, 4),
        random(size, 2, 4 // groups, 8),
        ("valid", "same", ((2, 0), (1, 3)))[padding],
    )
    settings = {"stride": (stride, 1), "dilation": (gap, 2), "padding": padding, "groups": groups}
    found = patches(x, Window((size, 2), **settings), 10**6, 0) @ by_group(weight, groups)
    expected = layers.conv(x, weight, **settings)
    np.testing.assert_allclose(found, by_group(expected, groups), atol=1e-4)
    some = patches(x, Window((size, 2), **settings), 5, 3) @ by_group(weight, groups)
    np.testing.assert_allclose(some, by_group(patches(expected, None, 5, 3)[0], groups), atol=1e-4)


@given(
    st.lists(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 30)), min_size=1, max_size=4), min_size=1, max_size=5)
)
def test_every_budget_gets_the_least_error_of_all_combinations(items):
    frontier = Frontier(*([[option[part] for option in item] for item in items] for part in (0, 1)))
    totals = [np.sum(combination, 0) for combination in itertools.product(*items)]
    for budget in range(47):
        fitting, index = [error for size, error in totals if size <= budget], frontier.best_within(budget)
        assert (index >= 0) == bool(fitting)
        if fitting:
            size, error = np.sum([item[at] for item, at in zip(items, frontier.options(index), strict=True)], 0)
            assert size <= budget and error == min(fitting)


def test_a_convolution_is_damped_by_its_correlations_between_taps_and_between_channels():
    by_tap, by_channel = np.float32([[2, 1], [1, 2]]) / 4, np.float32([[5, 2, 0], [2, 4, 1], [0, 1, 3]])
    gram, order = np.kron(by_tap, by_channel), np.array([4, 0, 5, 2, 1, 3])
    loss = Losses(gram[None], np.diag(gram)[None], order, taps=2).for_rounding(3)
    expected = 3 * gram + np.kron(np.full((2, 2), 0.25), by_channel) + 0.2 * np.diag(np.diag(gram))
    np.testing.assert_allclose(loss.times(np.eye(6)[None])[0], expected[order][:, order], rtol=1e-6)


def test_codes_are_packed_lowest_bit_first():
    assert to_bits(scheme("int3/full"), np.array([-4, 3, 1])).tolist() == [0b01_111_000, 0b1]
    assert to_bits(scheme("binary"), np.array([1, -1, 1])).tolist() == [0b101]
    assert to_bits(scheme("dorefa2"), np.array([-3, -1, 1, 3])).tolist() == [0b11_10_01_00]
    assert to_bits(scheme("uint12"), np.array([0xABC, 0x123])).tolist() == [0xBC, 0x3A, 0x12]


@given(st.integers(2, 16), st.sampled_from(["int{}", "int{}/full", "uint{}"]), st.integers(1, 20), SEEDS)
def test_packed_codes_come_back(bits, spec, count, seed):
    own = scheme(spec.format(bits))
    codes = np.append(np.random.default_rng(seed).integers(own.qmin, own.qmax, count), [own.qmin, own.qmax])
    packed = to_bits(own, codes)
    assert packed.size == -(-codes.size * bits // 8)
    np.testing.assert_array_equal(from_bits(own, packed, codes.shape), codes)


def test_kept_samples_are_bounded_and_spread_over_all(monkeypatch):
    monkeypatch.setattr(samples, "_MOST_VALUES", 4000)
    kept = samples.KeptSamples()
    for start in range(0, 10_000, 500):
        kept.add(((np.arange(start, start + 500, dtype=np.float32)[:, None] * np.ones(3, np.float32),), None))
    split = kept.split()
    fitted, held_out = (np.concatenate([x[:, 0] for (x,) in part]) for part in (split.fitted, split.held_out))
    assert len({*fitted, *held_out}) == len(fitted) + len(held_out) == 4000 // 3 and len(held_out) == 1333 // 8
    for part in (fitted, held_out):
        assert np.mean(part) == pytest.approx(5000, rel=0.05) and np.mean(part % 2) == pytest.approx(0.5, abs=0.1)
