import operator
from fractions import Fraction

import numpy as np
import pytest
from helpers import array, refused
from hypothesis import given
from hypothesis import strategies as st

import multiquant as mq
from multiquant import ops
from multiquant.fixedpoint import FixedPoint, QFloat


def fixed(values, value_bits, frac_bits):
    return FixedPoint(mq.tensor(values), value_bits, frac_bits)


def listed(x):
    return mq.to_numpy(x).tolist()


def parts(x):
    """Codes, value bits and fractional bits; for a pair, the shift as well."""
    if isinstance(x, tuple):
        return (*parts(x[0]), listed(x[1]))
    assert {mq.to_numpy(x.values).dtype, mq.to_numpy(x.frac_bits).dtype} == {np.dtype("float32")}
    assert type(x.values) is type(x.frac_bits) is type(mq.tensor(1.0))
    return listed(x.values), x.value_bits, listed(x.frac_bits)


@pytest.fixture
def a():
    return fixed([5, -5, 100, -128], 7, 2)


@pytest.fixture
def channels():
    return fixed([[4, 4, 4], [-6, 7, 100]], 7, [0, 1, 3])


def test_construction_saturates_without_rounding(a, channels):
    assert parts(fixed([1.5, 128, -129, np.inf], 7, -1)) == ([1.5, 127, -128, 127], 7, -1)
    assert listed(a.to_float()) == [1.25, -1.25, 25, -32]
    assert listed(channels.to_float()) == [[4, 2, 0.5], [-6, 3.5, 12.5]]
    assert (a.per_tensor, channels.per_tensor, channels.shape) == (True, False, (2, 3))


def test_quantize_chooses_the_most_fractional_bits_that_fit():
    assert parts(FixedPoint.quantize(mq.tensor([0.3, -0.625, 40]), 7, 2)) == ([1, -2, 127], 7, 2)
    assert parts(FixedPoint.quantize(mq.tensor([3.0, -200.0]), 7)) == ([3, -128], 7, 0)
    assert parts(FixedPoint.quantize(mq.tensor([0.3, -2.5]), 7)) == ([10, -80], 7, 5)
    ranges = mq.tensor([0, 2.0**-13, 0.3, 1, 4, 4.5, 1000])
    assert listed(FixedPoint.max_frac_bits(7, ranges)) == [7, 7, 7, 7, 5, 4, -3]
    assert listed(FixedPoint.max_frac_bits(7, ranges[1:], clamp=False)) == [20, 8, 7, 5, 4, -3]


def test_a_change_of_width_rounds_saturates_and_returns_its_shift(a, channels):
    assert parts(a.promote(15)) == ([5, -5, 100, -128], 15, 2)
    assert parts(a.downscale(1)) == ([3, -2, 50, -64], 7, 1, -1)
    assert parts(a.upscale(3)) == ([10, -10, 127, -128], 7, 3, 1)
    assert parts(a.rescale(0, 3)) == ([1, -1, 7, -8], 3, 0, -2)
    assert parts(channels.expand(9)) == ([[32, 16, 4], [-48, 28, 100]], 9, 3, [3, 2, 0])
    assert parts(channels.align(a)) == ([[16, 8, 4], [-24, 14, 100]], 7, [2, 2, 3], [2, 1, 0])


def test_shifts_round_down_and_saturate(a):
    assert parts(a.shift(-1)) == ([2, -3, 50, -64], 7, 2)
    assert parts(a.shift([1, 0, -200, -200])) == ([10, -5, 0, -1], 7, 2)
    assert parts(a << 1) == ([10, -10, 127, -128], 7, 2)
    assert parts(a >> 3) == ([5, -5, 100, -128], 7, 5)


def test_arithmetic_saturates_and_tracks_the_fractional_bits(a):
    assert parts(a + a.promote(9)) == ([10, -10, 127, -128], 7, 2)
    assert parts(a - 1) == ([1, -9, 96, -128], 7, 2)
    assert parts(a + 10**9) == ([127] * 4, 7, 2)
    assert parts(a.promote(13) * a) == ([25, 25, 8191, 8191], 13, 4)
    assert parts(a / 2) == ([2, -2, 50, -64], 7, 2)
    assert parts(a / fixed(-3, 3, 1)) == ([-1, 1, -33, 42], 7, 1)
    assert parts(fixed([[1, 2]], 4, 1) @ fixed([[3, 7], [-4, 7]], 3, [0, 2])) == ([[-5, 15]], 4, [1, 3])
    assert parts(abs(a)) == parts(a.abs()) == ([5, 5, 100, 127], 7, 2)
    assert parts(a.sign) == ([1, -1, 1, -1], 7, 0)
    assert parts(a.floor()) == ([1, -2, 25, -32], 7, 0)
    assert parts(a.clamp(FixedPoint(0, 7, 2), FixedPoint(24, 7, 2))) == ([5, 0, 24, 0], 7, 2)
    assert parts(a.clamp(FixedPoint(0, 7, 2))) == ([5, 0, 100, 0], 7, 2)


def test_arrays_join_the_framework_of_the_other_operand(a):
    plain = FixedPoint([1, 2, 3, 4], 7, 2)
    assert isinstance(plain.values, np.ndarray)
    assert parts(plain + a) == parts(a + plain) == ([6, -3, 103, -124], 7, 2)
    assert parts(QFloat(plain, mq.tensor(0.5))) == ([1, 2, 3, 4], 7, 2)


def test_indexing_slices_what_belongs_to_the_channels(channels):
    assert parts(channels[1]) == ([-6, 7, 100], 7, [0, 1, 3])
    assert parts(channels[..., 1]) == ([4, 7], 7, 1)
    assert parts(channels[None, 1:, ::2]) == ([[[-6, 100]]], 7, [0, 3])
    assert listed(channels[..., None][1, 1:].to_float()) == [[3.5], [12.5]]
    assert listed(QFloat(channels, [1, 2, 4])[1, 1:].to_float()) == [7, 50]
    assert len(list(channels)) == 2


codes, bits = st.integers(-(2**24), 2**24 - 1), st.integers(-30, 30)


@given(codes, bits, codes, bits, st.integers(1, 24))
def test_comparing_rescaling_and_dividing_agree_with_rational_numbers(v, f, w, g, n):
    x, y = fixed([v], 24, f), fixed([w], 24, g)
    real_x, real_y = v / Fraction(2) ** f, w / Fraction(2) ** g
    for name in ("lt", "le", "eq", "ne", "ge", "gt"):
        compare = getattr(operator, name)
        assert listed(compare(x, y)) == [compare(real_x, real_y)]
    if g - f < n:
        nearest = (real_x * Fraction(2) ** g + Fraction(1, 2)) // 1
        assert parts(x.rescale(g, n)) == ([min(max(nearest, -(2**n)), 2**n - 1)], n, g, g - f)
    if w:
        assert parts(x / y) == ([min(int(Fraction(v, w)), 2**24 - 1)], 24, f - g)


def test_equal_numbers_of_different_widths_compare_equal():
    assert listed(fixed([127, 3], 7, 0) == fixed([127 * 64, 191], 15, 6)) == [True, False]


def test_values_past_the_reach_of_float32_are_refused_by_value():
    top = fixed([2**24], 31, 0)
    assert listed((top - 1).values) == [2**24 - 1]
    for past in (lambda: top + 1, lambda: fixed([2**24 + 1], 31, 0), lambda: FixedPoint(-(2**24) - 1, 31, 0)):
        with refused(ValueError, "16777217", "2^24"):
            past()
    with refused(ValueError, "16785409"):
        fixed([4097], 31, 0) * fixed([4097], 31, 0)
    # Only the result counts: 4097 * 4097 - 4096 * 4098.
    assert listed((fixed([[4097, 4096]], 31, 0) @ fixed([[4097], [-4098]], 31, 0)).values) == [[1]]


def test_a_qfloat_carries_its_scales_through_arithmetic(a):
    q = QFloat.quantize(mq.tensor([[0.5, 1.0], [-4.5, 0.3]]), 3, [0.5, 0.25])
    assert parts(q) == ([[1, 4], [-8, 1]], 3, 0)
    assert listed(q.to_float()) == [[0.5, 1], [-4, 0.25]]
    assert listed(QFloat.optimal_scales(mq.tensor([7.0, 3.5]), 3)) == [1, 0.5]
    product, scales = QFloat(a.promote(16), 0.3).to_fixed_point()
    assert (parts(scales), parts(product)) == ((154, 8, 9), ([770, -770, 15400, -19712], 16, 11))
    assert parts(QFloat.quantize_scales(mq.tensor([2.0**-13, 1e-37]), 8)) == ([255, 136], 8, [21, 130])
    assert parts(q.upscale(1, 7)) == ([[2, 8], [-16, 2]], 7, 1, 1)
    assert parts(q.expand(5)) == ([[1, 4], [-8, 1]], 5, 0, 0)
    assert (parts(q + q)[0], parts(q - q)[0]) == ([[2, 7], [-8, 2]], [[0, 0], [0, 0]])
    left = fixed([[2, 1]], 7, 1)
    assert listed((left * q).to_float()) == [[0.5, 0.5], [-4, 0.125]]
    assert listed((left @ q).to_float()) == [[-1.5, 1.125]]
    assert listed((QFloat(left, 4) @ q).scales) == listed((QFloat(left, 4) * q).scales) == [2, 1]
    assert (parts(q / 2), listed((q / 2).scales)) == (parts(q), [0.25, 0.125])
    assert parts(q / fixed(3, 3, 1)) == ([[0, 1], [-2, 0]], 3, -1)


@pytest.mark.parametrize(
    ("mistake", "kind", "phrase"),
    [
        (lambda a, c: a.promote(6), ValueError, "has 7 already"),
        (lambda a, c: a.promote(8.0), TypeError, "8.0"),
        (lambda a, c: a.expand(6), ValueError, "has 7 already"),
        (lambda a, c: a.rescale(9), ValueError, "from 2 to 9"),
        (lambda a, c: a.upscale(1), ValueError, "from 2 to 1"),
        (lambda a, c: c.downscale(2), ValueError, "from [0, 1, 3] to 2"),
        (lambda a, c: a.align(2), ValueError, "FixedPoint"),
        (lambda a, c: a << -1, ValueError, "-1"),
        (lambda a, c: a >> -1, ValueError, "-1"),
        (lambda a, c: a >> [1, 1, 1, 1], ValueError, "shift(-s)"),
        (lambda a, c: a + (a >> 1), ValueError, "2 and 3"),
        (lambda a, c: a.clamp(a, a >> 1), ValueError, "equal frac_bits"),
        (lambda a, c: a + c, ValueError, "broadcast"),
        (lambda a, c: a @ a, ValueError, "two or more axes"),
        (lambda a, c: c @ fixed(np.ones((3, 1)), 7, 0), ValueError, "expand"),
        (lambda a, c: a / 0, ValueError, "divisor"),
        (lambda a, c: a / (a - a), ValueError, "divisor"),
        (lambda a, c: a + 0.5, TypeError, "0.5"),
        (lambda a, c: a * 2, TypeError, "FixedPoint or a QFloat"),
        (lambda a, c: a == 5, TypeError, "comparison"),
        (lambda a, c: a.clamp(0, 6), TypeError, "clamp"),
        (lambda a, c: a[4], IndexError, "(4,)"),
        (lambda a, c: a[[0, 1]], TypeError, "[0, 1]"),
        (lambda a, c: mq.to_numpy(a), TypeError, "to_float"),
        (lambda a, c: fixed([1], 7, 0.5), ValueError, "whole"),
        (lambda a, c: fixed([[1, 2], [3, 4]], 7, [[1], [2]]), ValueError, "last axis"),
        (lambda a, c: FixedPoint("one", 7, 0), TypeError, "'one'"),
        (lambda a, c: FixedPoint.max_frac_bits(7, -1.0), ValueError, "negative"),
        (lambda a, c: QFloat(a.values, 1), TypeError, "QFloat.quantize"),
        (lambda a, c: QFloat(a, [1, 2]), ValueError, "(2,)"),
        (lambda a, c: QFloat(a, 0).to_fixed_point(), ValueError, "scale of 0"),
        (lambda a, c: QFloat.quantize(a.values, 7, 0.0), ValueError, "scale of 0"),
        (lambda a, c: QFloat(a, 1) + QFloat(a, 2), ValueError, "1 and 2"),
        (lambda a, c: QFloat(a, 1) + a, TypeError, "a QFloat"),
        (lambda a, c: c * QFloat(c, 1), ValueError, "per-tensor"),
        (lambda a, c: QFloat(c, 1) / c, ValueError, "per-tensor"),
        (lambda a, c: QFloat(a, 1) / 0, ValueError, "divisor"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(a, channels, mistake, kind, phrase):
    with refused(kind, phrase):
        mistake(a, channels)


@pytest.mark.trains
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a: a, [1, 1, 1]),
        (lambda a: a.downscale(0)[0], [1, 1, 1]),
        (lambda a: a.shift(-1), [0.5, 0.5, 0.5]),
        (lambda a: a + a - 1, [2, 2, 2]),
        (lambda a: a * a, [0.5, -1, 63.5]),
        (lambda a: a / 4, [0.25, 0.25, 0.25]),
        (lambda a: abs(a), [1, -1, 1]),
        (lambda a: a.floor(), [1, 1, 1]),
        (lambda a: a.clamp(FixedPoint(0, 7, 2), FixedPoint(24, 7, 2)), [1, 0, 0]),
        (lambda a: a[1], [0, 1, 0]),
    ],
)
def test_gradients_pass_rounding_and_saturation(function, expected):
    total = mq.value_and_grad(lambda x: ops.sum(function(FixedPoint.quantize(x, 7, 2)).to_float()))
    assert listed(total(array([0.3, -0.625, 40]))[1][0]) == expected


@pytest.mark.trains
def test_scales_pass_gradients_and_computed_bits_do_not():
    def total(x, scale):
        return ops.sum(QFloat.quantize(x, 3, scale).to_float()) + ops.sum(FixedPoint.quantize(x, 7).to_float())

    by_x, by_scale = mq.value_and_grad(total)(array([0.625, 5]), array(0.5))[1]
    assert (listed(by_x), listed(by_scale)) == ([2, 2], (1 - 1.25) + (7 - 10))


@pytest.mark.only("tensorflow")
@pytest.mark.slow
def test_tf_function_takes_and_returns_them_and_keeps_the_checks(channels):
    import tensorflow as tf

    @tf.function
    def step(x, y):
        return QFloat((x + y).downscale(0)[0] / 3, 0.5)

    result = step(channels, channels)
    assert (parts(result), listed(result.scales)) == (([[2, 1, 0], [-4, 2, 5]], 7, 0), 0.5)
    with pytest.raises(tf.errors.InvalidArgumentError, match="equal frac_bits"):
        step(channels, channels >> 1)


@pytest.mark.only("tensorflow")
@pytest.mark.slow
@pytest.mark.parametrize("xla", [False, True])
def test_powers_of_two_and_quotients_are_exact_in_a_graph(xla):
    import tensorflow as tf

    @tf.function(jit_compile=xla, autograph=False)
    def step(ranges, codes):
        bits = FixedPoint.max_frac_bits(7, ranges, clamp=False)
        return bits, FixedPoint.quantize(ranges, 8, bits).values, (FixedPoint(codes, 24, 0) / 49).values

    exponents = np.arange(-125, 127)
    powers = np.ldexp(np.float32(1), exponents)
    bits, codes, quotients = step(np.append(powers, np.nextafter(powers, np.inf)), array(np.arange(4000) * 49))
    assert listed(bits) == [*(7 - exponents), *(6 - exponents)]
    assert (listed(codes), listed(quotients)) == ([128] * 252 + [64] * 252, list(range(4000)))
