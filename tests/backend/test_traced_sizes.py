"""A traced model equals its original at every size that it accepts, and refuses the others."""

import contextlib
import json
import math

import numpy as np
import pytest
from helpers import FORMATS, calibrated, from_file, model, native, random, refused
from hypothesis import given, settings
from hypothesis import strategies as st
from native_layers import framework, is_keras_before, sequential, subclassed

import multiquant as mq
from multiquant import nn, ops
from multiquant.conformance.graphs import Lambda

host = pytest.mark.only("numpy")
on_frameworks = pytest.mark.only("torch", "tensorflow", "mindspore")
RANGE = range(1, 26)
SQUARES = [(size, size) for size in RANGE]
SIZES = [*SQUARES, (41, 41), (12, 13), (13, 12), (13, 7), (9, 20), (20, 9), (20, 23), (45, 4)]


def image(height, width, channels_first=False):
    return random(2, 2, height, width) if channels_first else random(2, height, width, 2)


def accepted(net, example, sizes=SIZES, channels_first=False):
    """The sizes that the traced model takes, after checking it against `net` at each of them."""
    traced, taken = mq.trace(net, image(example, example, channels_first)), []
    for size in sizes:
        x, y = mq.tensor(image(*size, channels_first)), None
        with contextlib.suppress(mq.Error):
            y = mq.to_numpy(traced(x))
        if y is not None:
            np.testing.assert_allclose(y, mq.to_numpy(net(x)), atol=1e-5, err_msg=f"at {size}", strict=True)
            taken.append(size)
    return taken


def written(function):
    """As a native model where there is a framework, and else with mq.nn."""
    return Lambda(function) if mq.backend() == "numpy" else native(function)


def either(condition):
    return lambda x: x * 2.0 if condition(x.shape[1], x.shape[2]) else x + 1.0


def same_padding(sizes):
    """For a kernel of 3 and a stride of 2."""
    totals = [max((math.ceil(size / 2) - 1) * 2 + 3 - size, 0) for size in sizes]
    return [(total // 2, total - total // 2) for total in totals]


def self_padding():
    if mq.backend() == "numpy":
        conv = nn.Conv2d(2, 2, 3, stride=2)
        return Lambda(lambda x, f: f(ops.pad(x, [(0, 0), *same_padding([x.shape[1], x.shape[2]]), (0, 0)])), conv)
    f = framework()
    if mq.backend() == "tensorflow":
        return subclassed(
            lambda self, x: self.conv(f.ops.pad(x, [(0, 0), *same_padding(x.shape[1:3]), (0, 0)])),
            conv=f.layers.Conv2D(2, 3, 2),
        )
    is_torch = mq.backend() == "torch"
    pad, conv = (
        (f.nn.functional.pad, f.nn.Conv2d(2, 2, 3, 2)) if is_torch else (f.ops.pad, f.nn.Conv2d(2, 2, 3, 2, "valid"))
    )
    return subclassed(lambda self, x: self.conv(pad(x, sum(same_padding(x.shape[2:])[::-1], ()))), conv=conv)


def is_channels_first():
    return mq.backend() in ("torch", "mindspore")


def test_a_convolution_that_pads_itself_takes_the_sizes_that_pad_alike():
    taken = accepted(self_padding(), 13, channels_first=is_channels_first())
    assert taken == [(h, w) for h, w in SIZES if h % 2 and w % 2]


@pytest.mark.only("torch", "mindspore")
@pytest.mark.parametrize(
    ("kind", "window", "stride", "example", "fits"),
    [
        ("Avg", 3, 2, 13, lambda size: size % 2 and size > 1),
        ("Max", 2, 3, 12, lambda size: size % 3 != 1),
        ("Max", 3, 2, 12, lambda size: size > 1),
    ],
)
def test_a_pool_with_ceil_mode(kind, window, stride, example, fits):
    options = {"pad_mode": "pad"} if mq.backend() == "mindspore" else {}
    pool = getattr(framework().nn, f"{kind}Pool2d")(window, stride, ceil_mode=True, **options)
    sizes = SIZES[2:]
    assert accepted(pool, example, sizes, channels_first=True) == [size for size in sizes if all(map(fits, size))]


@on_frameworks
def test_a_scale_factor_is_whole_only_at_some_sizes():
    f = framework()
    if mq.backend() == "tensorflow":
        import tensorflow as tf

        net = native(
            lambda x: tf.image.resize(x, tf.cast(tf.cast(tf.shape(x)[1:3], "float32") * 2.05, "int32"), "nearest")
        )
    elif mq.backend() == "torch":
        net = f.nn.Upsample(scale_factor=2.05)
    else:
        net = native(lambda x: f.ops.interpolate(x, scale_factor=2.05, recompute_scale_factor=True))
    assert accepted(net, 12, channels_first=is_channels_first()) == [size for size in SIZES if max(size) < 20]


@pytest.mark.only("mindspore")
@pytest.mark.parametrize("shift", [3, 7, -3, 14])
def test_mindspore_numpy_roll(shift):
    import mindspore.numpy

    taken = accepted(native(lambda x: mindspore.numpy.roll(x, shift, 1)), 12)
    assert {(size, size) for size in range(shift, 26)} <= set(taken) if 0 < shift < 12 else (12, 12) in taken


DECISIONS = {
    "a threshold": lambda h, w: h > 40,
    "a threshold below": lambda h, w: w < 6,
    "one size": lambda h, w: h == 20,
    "a remainder": lambda h, w: w % 10 == 0,
    "a set": lambda h, w: h in {9, 20},
    "a conversion": lambda h, w: int(h) % 10 == 0,
    "NumPy": lambda h, w: np.ceil(h / 40) > 1,
}


@pytest.mark.parametrize("name", DECISIONS)
def test_a_branch_on_one_size_is_followed_exactly(name):
    condition = DECISIONS[name]
    assert accepted(written(either(condition)), 12) == [size for size in SIZES if not condition(*size)]


@pytest.mark.parametrize(
    "condition",
    [lambda h, w: h > w, lambda h, w: h - w == 11, lambda h, w: (h, w) == (20, 23), lambda h, w: h * w > 1100],
)
def test_a_branch_on_two_sizes_keeps_the_squares(condition):
    assert set(SQUARES) - {(20, 20)} <= set(accepted(written(either(condition)), 12))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:, :40],
        lambda x: x[:, x.shape[1] // 40 :],
        lambda x: sum(x[:, start : start + 40] for start in range(0, x.shape[1], 40)),
        lambda x: x * 2.0 if len(x[0]) == 41 else x + 1.0,
    ],
)
def test_what_changes_only_at_a_larger_size(function):
    assert set(SQUARES) <= set(accepted(written(function), 12))


def test_a_size_that_the_model_refuses_stays_refused():
    def forward(x):
        assert x.shape[1] % 4 == 0
        return x * 2.0

    assert accepted(written(forward), 12) == [(h, w) for h, w in SIZES if h % 4 == 0]


@host
@settings(max_examples=15)
@given(st.integers(1, 3), st.integers(2, 12), st.integers(0, 11), st.integers(2, 70), st.booleans(), st.integers(3, 40))
def test_random_decisions(divisor, modulus, rest, threshold, joined, example):
    def condition(h, w):
        first, second = h // divisor % modulus == rest, w > threshold
        return (first and second) if joined else (first or second)

    sizes = [(h, w) for h in range(1, 80) for w in (h, example)]
    assert (example, example) in accepted(Lambda(either(condition)), example, sizes)


@on_frameworks
def test_a_model_that_decides_nothing_is_free_after_a_few_runs():
    f, runs = framework(), []
    if mq.backend() == "tensorflow":
        layers = f.layers.Conv2D(2, 3, 2, "same"), f.layers.MaxPool2D(2, padding="same"), f.layers.UpSampling2D()
    elif mq.backend() == "torch":
        layers = f.nn.Conv2d(2, 2, 3, 2, 1), f.nn.MaxPool2d(3, 2, 1), f.nn.Upsample(scale_factor=2)
    else:
        layers = f.nn.Conv2d(2, 2, 3, 2), f.nn.MaxPool2d(2, 2, "same")
    net = subclassed(lambda self, x: runs.append(1) or self.body(x), body=sequential(*layers))
    sizes = SIZES[::3]
    assert accepted(net, 12, sizes, is_channels_first()) == sizes
    assert len(runs) - len(sizes) <= (33 if is_keras_before("3.13") else 11)  # whose UpSampling2D reads sizes


def odd_only():
    return calibrated(self_padding(), image(13, 13, is_channels_first()))


def test_the_limits_reach_every_way_to_run_the_model():
    q, first = odd_only(), is_channels_first()
    mq.save(q, "net.safetensors")
    right, wrong = image(9, 15, first), image(12, 15, first)
    expected = mq.predict(q, right)
    for run in (lambda x: mq.predict(q, x), lambda x: mq.predict(mq.load("net.safetensors"), x), mq.convert(q)):
        np.testing.assert_array_equal(run(right), expected)
        with refused(ValueError, "12, 15", "The nearest that this model takes", "13, 15"):
            run(wrong)
    with refused(ValueError, "12, 15"):
        q.train()(mq.tensor(wrong))


@pytest.mark.compiles
@on_frameworks
def test_a_compiled_model_keeps_the_limits():
    first = is_channels_first()
    traced, f = mq.trace(self_padding(), image(13, 13, first)).eval(), framework()
    if mq.backend() == "torch":
        compiled = f.compile(traced, fullgraph=True, backend="eager")
    elif mq.backend() == "tensorflow":
        import tensorflow as tf

        compiled = tf.function(traced)
    else:

        @f.jit
        def compiled(x):
            return traced(x)

    x = image(9, 15, first)
    np.testing.assert_allclose(mq.to_numpy(compiled(mq.tensor(x))), mq.predict(traced, x), atol=1e-6)
    with pytest.raises(Exception, match="cannot take"):
        compiled(mq.tensor(image(12, 15, first)))


@host
def test_a_model_inherits_the_limits_of_a_traced_part():
    net = model(lambda self, x: self.part(x[:, 2:]), part=mq.trace(self_padding(), image(13, 13)))
    traced, x = mq.trace(net, random(2, 15, 13, 2)), image(11, 7)
    np.testing.assert_allclose(mq.predict(traced, x), mq.predict(net, x), atol=1e-6)
    with refused(ValueError, "14, 13"):
        mq.predict(traced, image(14, 13))


@host
@pytest.mark.parametrize("suffix", FORMATS)
def test_export_keeps_to_the_limits(suffix):
    q, x = odd_only(), image(9, 15)
    with refused(ValueError, "cannot take", "12, 15"):
        mq.export(q, f"net.{suffix}", shapes={"input": (None, 12, 15, 2)})
    with pytest.warns(UserWarning, match="cannot refuse"):
        path = mq.export(q, f"net.{suffix}", shapes={"input": (None, None, 15, 2)}).path
    np.testing.assert_allclose(from_file(path, x)[0], mq.predict(q, x), atol=1.01 * mq.convert(q).outputs[0].scale)


@host
@pytest.mark.parametrize("rule", [{"axes": [[0, 7]]}, {"ranges": [[1, None, 0]]}, {"ranges": []}, {"axes": []}])
def test_impossible_limits_in_a_file_are_refused(rule):
    from multiquant.ir import codec

    data = json.loads(json.dumps(codec.encode(odd_only()._graph)))
    data["size_limits"][0][0] |= rule
    with refused(ValueError, "size_limits"):
        codec.decode(data)


def gated(x):
    return x * (x.mean(1).unsqueeze(1) * 4).sigmoid()


def centred(x):
    return x - x.mean(0)


def scrambled(x):
    height, width = x.shape[2:]
    return x * x.mean(1).reshape(-1, width, height).swapaxes(1, 2).unsqueeze(1)


@pytest.mark.only("torch", "mindspore")
@pytest.mark.parametrize("function", [gated, centred, scrambled])
def test_a_square_example_does_not_mix_up_height_and_width(function):
    sizes = [(2, 8), (8, 2), (6, 10), (8, 8), (12, 12)]  # a feature map of one row would broadcast
    conv = framework().nn.Conv2d(2, 3, 2, 2)
    taken = accepted(subclassed(lambda self, x: function(self.conv(x)), conv=conv), 8, sizes, channels_first=True)
    assert set(taken) >= set(sizes[3:] if function is scrambled else sizes)


@on_frameworks
def test_a_reshape_that_swaps_equal_sizes_is_not_taken_for_one_that_keeps_them():
    def swapped(x):
        f, (height, width) = getattr(framework(), "ops", None), x.shape[1:3]
        if mq.backend() == "tensorflow":
            return x * f.swapaxes(f.reshape(x, (-1, width, height, 2)), 1, 2)
        return x * x.reshape(-1, width, height, 2).swapaxes(1, 2)

    assert (8, 8) in accepted(native(swapped), 8, [(1, 4), (4, 1), (8, 8)])


@pytest.mark.only("torch")
def test_axes_that_are_mixed_up_unnoticed_still_limit_the_sizes(monkeypatch):
    monkeypatch.setattr("multiquant.passes.generalize._at_another_aspect", lambda graph, free, *_: free)
    net = subclassed(lambda self, x: gated(self.conv(x)), conv=framework().nn.Conv2d(2, 3, 2, 2))
    assert accepted(net, 8, [(2, 8), (8, 2), (12, 12)], channels_first=True) == [(12, 12)]
