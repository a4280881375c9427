"""The ops of vision, audio and recurrent models, as each framework spells them. The oracle is the framework."""

import importlib
import warnings

import numpy as np
import pytest
from helpers import FRAMEWORKS, calibrated, everywhere, from_file, native, random, refused
from hypothesis import given, settings
from hypothesis import strategies as st
from native_layers import framework, in_eval, subclassed

import multiquant as mq

pytestmark = pytest.mark.only(*FRAMEWORKS)
CASES = {}
if mq.backend() in FRAMEWORKS:
    framework()
    CASES = importlib.import_module(f"native_ops.on_{mq.backend()}").CASES
WITH_MANY_ARGUMENTS = [name for name in CASES if name.startswith(("conv_transpose", "resize", "gru"))]


def built(name, seed):
    g = np.random.default_rng(seed)
    net, shape = CASES[name](g)
    x = random(16, *shape, seed=seed)
    in_eval(net, mq.tensor(x))
    state = mq.state_dict(net)
    mq.load_state_dict(net, state | {key: g.normal(0.1, 0.4, state[key].shape) for key in mq.parameters(net)})
    return net, x


def values_and_gradients(net, x):
    """A parameter's layout may differ, so the values of its gradient are sorted."""
    y = mq.to_numpy(in_eval(net, mq.tensor(x)))

    def total(x):
        return mq.ops.sum(in_eval(net, x) * mq.tensor(random(*y.shape, seed=1)))

    (by_input,) = mq.value_and_grad(total)(mq.tensor(x))[1]
    by_name = mq.value_and_grad(total, net)(mq.tensor(x))[1] if mq.parameters(net) else {}
    return [y, mq.to_numpy(by_input), *(np.sort(mq.to_numpy(by_name[key]), None) for key in sorted(by_name))]


def check_in_float(name, seed):
    net, x = built(name, seed)
    with warnings.catch_warnings(action="ignore"):  # of the masks and hooks that a graph does not keep
        traced = mq.trace(net, x[:1])
    assert name.partition(",")[0] in [node.op for node in traced._graph.nodes]
    for found, expected in zip(values_and_gradients(traced, x[:3]), values_and_gradients(net, x[:3]), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5 * max(np.abs(expected).max(), 1), strict=True)
    return traced, x


@pytest.mark.parametrize("name", CASES)
def test_an_op_has_the_frameworks_values_and_gradients_and_reaches_both_files(name):
    traced, x = check_in_float(name, 0)
    q, expected = calibrated(traced, x), mq.predict(traced, x)
    for found in everywhere(q, x):
        # The median, since a rounded input may tip a comparison or a maximum.
        assert np.median(np.abs(found - expected)) <= 2 * mq.convert(q).outputs[0].scale


@pytest.mark.parametrize("name", WITH_MANY_ARGUMENTS)
@settings(max_examples=3 if mq.backend() == "tensorflow" else 8)
@given(seed=st.integers(1, 10**6))
def test_an_op_follows_its_arguments(name, seed):
    check_in_float(name, seed)


def decoder():
    """It follows a skip connection's size, and then doubles it twice."""
    f = framework()
    if mq.backend() == "tensorflow":
        import tensorflow as tf

        def call(self, x):
            return tf.nn.depth_to_space(self.up(x + tf.image.resize(self.down(x), tf.shape(x)[1:3], "nearest")), 2)

        return subclassed(call, down=f.layers.Conv2D(2, 1, 2), up=f.layers.Conv2DTranspose(4, 3, 2, "same"))
    interpolate = (f.nn.functional if mq.backend() == "torch" else f.ops).interpolate
    up = f.nn.ConvTranspose2d(2, 4, 4, 2, 1) if mq.backend() == "torch" else f.nn.Conv2dTranspose(2, 4, 4, 2, "pad", 1)
    return subclassed(
        lambda self, x: self.shuffle(self.up(x + interpolate(self.down(x), x.shape[2:]))),
        down=f.nn.Conv2d(2, 2, 1, 2),
        up=up,
        shuffle=f.nn.PixelShuffle(2),
    )


def images(*size):
    return random(4, *size, 2) if mq.backend() == "tensorflow" else random(4, 2, *size)


@pytest.mark.parametrize("name", ["decoder", "gru"])
def test_sizes_stay_free_up_to_the_files(name):
    net, x = (decoder(), images(6, 6)) if name == "decoder" else built(name, 0)
    other = images(5, 9) if name == "decoder" else random(4, 9, 4)
    q = calibrated(traced := mq.trace(net, x[:1]), x)
    np.testing.assert_allclose(mq.predict(traced, other), mq.predict(net, other), atol=1e-5)
    free = [size if size == also else None for size, also in zip(x.shape[1:], other.shape[1:], strict=True)]
    for path in ("net.onnx", "net.tflite"):
        (found,) = from_file(mq.export(q, path, shapes={"input": (None, *free)}).path, other)
        assert np.abs(found - mq.predict(q, other)).mean() < mq.convert(q).outputs[0].scale


def test_a_fixed_size_is_blamed_on_the_module_that_fixed_it():
    f = framework()
    steps = f.layers.SimpleRNN(3) if mq.backend() == "tensorflow" else f.nn.RNN(4, 3, batch_first=True)
    q = calibrated(subclassed(lambda self, x: self.steps(x), steps=steps), random(2, 2, 4))
    assert "'steps" in str(mq.summary(q)).splitlines()[-1]
    with refused(ValueError, "(None, 2, 4)", "'steps"):
        mq.predict(q, random(2, 3, 4))
    with refused(ValueError, "'steps"):
        mq.export(q, "net.onnx", shapes={"input": (None, None, 4)})


def test_an_image_of_bytes_goes_in_as_its_own_codes():
    x, f = np.random.default_rng(0).integers(20, 200, (8, 3, 3, 3), np.uint8), framework()
    if mq.backend() == "tensorflow":
        net = f.Sequential([f.Input((3, 3, 3), dtype="uint8"), f.layers.Rescaling(1 / 255), f.layers.Conv2D(2, 3)])
    else:
        net = subclassed(lambda self, x: self.conv(x.float() / 255), conv=f.nn.Conv2d(3, 2, 3))
    is_declared = mq.backend() == "tensorflow"
    q = calibrated(
        net, x, None if is_declared else mq.Config(overrides={"input": {"activations": "uint8/fixed(0,255)"}})
    )
    (start,), (end,) = mq.convert(q).inputs, mq.convert(q).outputs
    assert (start.dtype, start.scale, start.zero_point) == ("uint8", 1, 0)
    np.testing.assert_allclose(mq.predict(q, x), mq.predict(net, x), atol=3 * end.scale)
    assert mq.export(q, "net.tflite", check=x, io="uint8").max_lsb <= 1


@pytest.mark.only("tensorflow")
@pytest.mark.filterwarnings("ignore:.*Keras mask")
def test_tokens_stay_whole_although_keras_casts_them_to_floats():
    layers, x = framework().layers, np.array([[1, 4999, 0, 0], [2, 3, 2500, 0]])
    net = framework().Sequential([layers.Embedding(5000, 2, mask_zero=True), layers.GlobalAvgPool1D()])
    expected = mq.predict(net, x)
    for found in everywhere(calibrated(net, x), x):
        np.testing.assert_allclose(found, expected, atol=2e-3)


@pytest.mark.only("tensorflow")
def test_a_stateful_layer_is_refused_with_the_way_to_carry_its_state():
    net = framework().Sequential([framework().layers.GRU(2, stateful=True, name="memory")])
    with refused(ValueError, "'memory'", "return_state=True", "initial_state"):
        mq.trace(net, random(1, 2, 2))


@pytest.mark.only("tensorflow")
def test_predict_switches_off_a_layer_that_trains_by_default():
    x = random(16, 2, 2, 1)
    np.testing.assert_array_equal(mq.predict(framework().Sequential([framework().layers.RandomFlip()]), x), x)


@pytest.mark.only("torch")
def test_weight_standardization_is_computed_from_the_weight():
    torch = framework()

    def forward(self, x):
        weight = torch.nn.functional.batch_norm(self.fc.weight[None], None, None, training=True)
        return torch.nn.functional.linear(x, weight[0])

    net, x = subclassed(forward, fc=torch.nn.Linear(5, 3)), random(2, 5)
    np.testing.assert_allclose(mq.predict(mq.trace(net, x), x), mq.predict(net, x), atol=1e-5)
    with refused(ValueError, "without running statistics"):
        mq.trace(native(lambda x: torch.nn.functional.batch_norm(x, None, None, training=True)), x)


@pytest.mark.only("torch")
def test_a_u_net_that_pads_its_skip_connection_takes_each_size_that_needs_no_padding():
    nn = framework().nn

    def forward(self, x):
        y = self.up(self.down(x))
        rows, columns = x.shape[2] - y.shape[2], x.shape[3] - y.shape[3]
        return x + nn.functional.pad(y, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])

    net = subclassed(forward, down=nn.Conv2d(2, 2, 2, 2), up=nn.ConvTranspose2d(2, 2, 2, 2))
    traced = mq.trace(net, images(12, 12))
    for x in (images(16, 16), images(6, 40)):
        np.testing.assert_allclose(mq.predict(traced, x), mq.predict(net, x), atol=1e-5)
    with refused(ValueError, "13"):
        mq.predict(traced, images(13, 12))


@pytest.mark.only("mindspore")
def test_a_write_into_a_slice_is_not_lost():
    def construct(x):
        y = x * 2
        part = y[:, :2]
        part[part > 7] = 0
        return y

    with refused(ValueError, "another view"):
        mq.trace(native(construct), random(2, 4))


@pytest.mark.only("tensorflow")
def test_float_tokens_with_a_mask_stay_whole_before_a_gru():
    layers, x = framework().layers, np.float32([[1, 499], [2, 0], [250, 3]])
    gru = layers.GRU(2, bias_initializer="random_normal")
    net = framework().Sequential([layers.Embedding(500, 2, "random_normal", mask_zero=True), gru])
    expected, q = mq.predict(net, x), calibrated(net, x, mq.Config(target="tflite-micro"))
    np.testing.assert_allclose(mq.predict(q, x), expected, atol=0.01)
    assert mq.export(q, "net.tflite", check=x).identical == 1
