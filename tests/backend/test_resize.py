"""Bilinear `ops.resize`, from each framework's own models to the integer program and both files."""

import importlib
import tracemalloc

import numpy as np
import pytest
from helpers import FORMATS, array, calibrated, everywhere, from_file, native, random, refused, rows
from hypothesis import given, settings
from hypothesis import strategies as st

import multiquant as mq
from multiquant import ops
from multiquant.conformance.graphs import Lambda

natively = pytest.mark.only("torch", "tensorflow", "mindspore")
host = pytest.mark.only("numpy")


def framework_resize(x, size, align_corners=False):
    """The framework's own function, in its own layout."""
    framework = importlib.import_module(mq.backend())
    if mq.backend() == "tensorflow":
        return framework.compat.v1.image.resize_bilinear(x, size, align_corners, half_pixel_centers=not align_corners)
    functions = framework.nn.functional if mq.backend() == "torch" else framework.ops
    return functions.interpolate(x, size=tuple(size), mode="bilinear", align_corners=align_corners)


def doubling_layer():
    mq.tensor(0)
    framework = importlib.import_module(mq.backend())
    if mq.backend() == "tensorflow":
        return framework.keras.Sequential([framework.keras.layers.UpSampling2D(interpolation="bilinear")])
    if mq.backend() == "torch":
        return framework.nn.Upsample(scale_factor=2, mode="bilinear")
    return framework.nn.Upsample(scale_factor=2.0, mode="bilinear", recompute_scale_factor=True)


def in_layout(x):
    return np.ascontiguousarray(np.moveaxis(x, -1, -1 if mq.backend() == "tensorflow" else 1))


@natively
@settings(max_examples=10)
@given(st.tuples(*[st.integers(1, 9)] * 4), st.booleans())
def test_values_and_gradients_are_the_frameworks(sizes, align_corners):
    x, upstream = random(2, *sizes[:2], 3), random(2, *sizes[2:], 3, seed=1)

    def ours(x):
        return ops.sum(ops.resize(x, sizes[2:], align_corners=align_corners) * mq.tensor(upstream))

    def theirs(x):
        return ops.sum(framework_resize(x, sizes[2:], align_corners) * mq.tensor(in_layout(upstream)))

    (value, (grad,)), (expected, (expected_grad,)) = mq.value_and_grad(ours)(x), mq.value_and_grad(theirs)(in_layout(x))
    np.testing.assert_allclose(mq.to_numpy(value), mq.to_numpy(expected), atol=1e-4)
    np.testing.assert_allclose(in_layout(mq.to_numpy(grad)), mq.to_numpy(expected_grad), atol=1e-4)


@natively
@pytest.mark.parametrize("name", ["layer", "aligned", "smaller"])
def test_a_native_resize_reaches_the_integer_program_and_both_files(name):
    net = {
        "layer": doubling_layer,
        "aligned": lambda: native(lambda x: framework_resize(x, (13, 9), True)),
        "smaller": lambda: native(lambda x: framework_resize(x, (3, 4))),
    }[name]()
    x = in_layout(np.random.default_rng(0).integers(0, 256, (4, 6, 5, 2)).astype(np.float32))
    q = calibrated(net, x, mq.Config(activations="uint8/fixed(0,255)"))
    assert [step.op for step in mq.convert(q).steps if step.op != "transpose"] == ["resize"]
    ours, converted, *files = everywhere(q, x)
    np.testing.assert_array_equal(ours, converted)
    assert np.abs(ours - mq.to_numpy(net(mq.tensor(x)))).max() <= 0.501
    assert all(np.abs(y - ours).max() <= 1 for y in files)


@natively
def test_a_whole_factor_leaves_the_size_free_and_another_ratio_fixes_it():
    x, larger = in_layout(random(1, 4, 6, 2)), in_layout(random(2, 7, 10, 2))
    layer, axes = doubling_layer(), slice(1, 3) if mq.backend() == "tensorflow" else slice(2, 4)
    np.testing.assert_allclose(mq.predict(mq.trace(layer, x), larger), mq.to_numpy(layer(mq.tensor(larger))), atol=1e-5)
    half_more = native(lambda x: framework_resize(x, [size * 3 // 2 for size in x.shape[axes]]))
    with refused(ValueError, "this model takes"):
        mq.predict(mq.trace(half_more, x), larger)


@pytest.mark.only("torch")
def test_a_torch_factor_that_gives_no_whole_size_is_refused():
    import torch

    with refused(ValueError, "aten.upsample_bilinear2d", "2.05", "size="):
        mq.trace(torch.nn.Upsample(scale_factor=2.05, mode="bilinear"), random(1, 2, 12, 12))


def test_codes_keep_their_scale_and_ties_go_to_even():
    x = array([0, 2, 4, 10]).reshape(1, 1, 4, 1)
    q = calibrated(Lambda(lambda x: ops.resize(x, factor=(1, 2))), x, mq.Config(activations="uint8/fixed(0,255)"))
    assert rows(q)["resize"]["range"] == rows(q)["input"]["range"]
    assert mq.predict(q, x).ravel().tolist() == [0, 0, 2, 2, 4, 6, 8, 10]


@host
@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    ("options", "is_free"),
    [
        ({"factor": 3}, False),
        ({"size": (200, 77), "align_corners": True}, False),
        ({"factor": (2, 4)}, True),
        ({"size": 90}, True),
    ],
)
def test_large_images_are_within_a_step_in_the_files(options, is_free, suffix):
    x = np.random.default_rng(0).integers(0, 256, (1, 67, 70, 2)).astype(np.float32)
    q = calibrated(
        Lambda(lambda x: ops.resize(x, **options)),
        x[:, :8, :8] if is_free else x,
        mq.Config(activations="uint8/fixed(0,255)"),
    )
    path = mq.export(q, f"net.{suffix}", shapes={"input": (1, None, None, 2)} if is_free else None).path
    assert np.abs(from_file(path, x)[0] - mq.predict(q, x)).max() <= 1


@host
def test_tflite_refuses_what_its_kernels_would_get_wrong():
    x, thrice = random(4, 5, 5, 2), Lambda(lambda x: ops.resize(x, factor=3))
    with refused(ValueError, "'resize'", "power of two", "shapes="):
        mq.export(calibrated(thrice, x), "net.tflite", shapes={"input": (1, None, None, 2)})
    with refused(ValueError, "'resize'", "scale is not its input's"):
        mq.export(calibrated(thrice, x, mq.Config(overrides={"resize": {"activations": "int8"}})), "net.tflite")


@pytest.mark.parametrize(
    ("shape", "options", "kind", "phrase"),
    [
        ((1, 2, 2, 1), {}, ValueError, "exactly one"),
        ((1, 2, 2, 1), {"size": 3, "factor": 2}, ValueError, "exactly one"),
        ((1, 2, 2, 1), {"factor": 1.5}, TypeError, "size="),
        ((1, 2, 2, 1), {"size": (0, 2)}, ValueError, "at least 1"),
        ((1, 2, 2, 1), {"size": 4, "mode": "lanczos"}, ValueError, "'bicubic'"),
        ((2, 2, 1), {"size": 4}, ValueError, "height, width"),
        ((1, 0, 2, 1), {"size": 4}, ValueError, "no pixels"),
    ],
)
def test_bad_arguments_are_refused(shape, options, kind, phrase):
    with refused(kind, "ops.resize", phrase):
        ops.resize(mq.tensor(random(*shape)), **options)


@natively
@pytest.mark.parametrize(
    "size_for", [lambda h, w: (h, 2 * h), lambda h, w: (w, h), lambda h, w: (4, 4 * w // max(h, w))]
)
def test_a_size_that_follows_the_aspect_ratio_is_not_taken_for_a_factor(size_for):
    axes = slice(1, 3) if mq.backend() == "tensorflow" else slice(2, 4)
    traced = mq.trace(native(lambda x: framework_resize(x, size_for(*x.shape[axes]))), in_layout(random(1, 8, 8, 2)))
    with refused(ValueError, "this model takes"):
        mq.predict(traced, in_layout(random(1, 10, 6, 2)))


def test_an_infinity_reaches_only_its_neighbours():
    x = random(1, 6, 6, 1)
    x[0, 0, 0] = -np.inf
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(mq.to_numpy(ops.resize(mq.tensor(x), factor=2)))
    assert not finite[0, :3, :3].any() and finite.sum() == 12 * 12 - 9


@host
def test_memory_is_linear_in_the_length_of_an_axis():
    tracemalloc.start()
    ops.resize(np.zeros((1, 1, 4000, 1), np.float32), factor=(1, 2))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**21
