"""A training step under each framework's own mixed precision."""

import native_layers as native
import numpy as np
import pytest
from helpers import random
from native_layers import framework, in_training, outputs_last, rounded, weight_of

import multiquant as mq
from multiquant import nn, ops
from multiquant.backend_api.dispatch import backend_of
from multiquant.nn.state import variables

pytestmark = pytest.mark.trains


def with_autocast(dtype, build):
    model = build()

    def call(x):
        with framework().autocast("cpu", getattr(framework(), dtype)):
            return in_training(model, x)

    return model, call


def with_policy(dtype, build):
    keras = framework()
    keras.config.set_dtype_policy(f"mixed_{dtype}")
    try:
        model = build()
        outer = native.subclassed(lambda self, x: self.inner(x), inner=model)
    finally:
        keras.config.set_dtype_policy("float32")
    outer.built = True
    return model, lambda x: in_training(outer, x)


def with_amp(level, build):
    model = build()
    outer = framework().amp.auto_mixed_precision(model, level)
    return model, lambda x: in_training(outer, x)


# MindSpore has no bfloat16 matmul on a CPU.
WAYS = {
    "torch": [(with_autocast, "float16"), (with_autocast, "bfloat16")],
    "tensorflow": [(with_policy, "float16"), (with_policy, "bfloat16")],
    "mindspore": [(with_amp, "auto"), (with_amp, "O2"), (with_amp, "O3")],
}


@pytest.fixture(params=WAYS.get(mq.backend(), [None]), ids=lambda way: way and way[1])
def mixed(request):
    """From a function that builds a model, to the model and a call of it in mixed precision."""
    return lambda build: request.param[0](request.param[1], build)


def step(model, call, x):
    outputs = []

    def loss():
        outputs.append(call(mq.tensor(x)))
        return ops.sum(backend_of(outputs[0]).cast(outputs[0], "float32"))

    grads = mq.value_and_grad(loss, wrt=model)()[1]
    return outputs[0].dtype, {name: mq.to_numpy(grad) for name, grad in grads.items()}


def assert_float32(model, grads):
    assert all(value.dtype == np.float32 and np.isfinite(value).all() for value in grads.values())
    for name, variable in variables(model).items():
        assert backend_of(variable).dtype(variable) in ("float32", "int64"), name


@pytest.mark.parametrize("way", ["native layers", "nn layers", "graph"])
def test_a_dense_layer_keeps_its_state_and_gradients_in_float32(mixed, way):
    x, config = random(8, 4), mq.Config(activations="int8/last")
    dense = native.dense if way == "native layers" else nn.Linear

    def build():
        if way == "graph":
            settings = {"input": {"activations": "int8/last"}, "output": {"activations": "int8/last"}}
            return mq.quantize(dense(4, 2), mq.Config(overrides=settings), example=x)
        return mq.quantize_layers(dense(4, 2), config)

    q, call = mixed(build)
    weight = outputs_last(q, mq.to_numpy(weight_of(q)))
    dtype, grads = step(q, call, x)
    assert dtype == step(*mixed(lambda: dense(4, 2)), x)[0]
    assert_float32(q, grads)
    (grad,) = [outputs_last(q, value) for value in grads.values() if value.ndim == 2]
    np.testing.assert_allclose(grad, rounded(x, 127).T @ np.ones((8, 2)), rtol=0.02, atol=0.04)
    # The range is that of the float32 weights, not of their half-precision casts.
    (highest,) = [value for name, value in mq.state_dict(q).items() if name.endswith("weight_quant.max")]
    np.testing.assert_array_equal(highest, weight.max(0, initial=0))


@pytest.mark.parametrize("config", [mq.Config(), mq.Config("int4/channel", "uint4")], ids=["default", "learned"])
def test_a_convolution_with_batch_norm_gets_about_the_float32_gradients(mixed, config):
    x = random(4, 3, 3, 1)

    def layers():
        mq.seed(0)
        return nn.Sequential(nn.Conv2d(1, 2, 2), nn.BatchNorm(2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 2))

    q, call = mixed(lambda: mq.quantize(layers(), config, example=x))
    dtype, grads = step(q, call, x)
    assert dtype == step(*mixed(layers), x)[0]
    assert_float32(q, grads)
    full = mq.quantize(layers(), config, example=x)
    expected = step(full, lambda x: in_training(full, x), x)[1]["4.weight"]
    np.testing.assert_allclose(grads["4.weight"], expected, atol=0.1 * np.abs(expected).max())


@pytest.mark.compiles
@pytest.mark.only("mindspore")
def test_to_float_leaves_compiled_quantizers_in_float32():
    ms, x = framework(), random(8, 4)
    q = mq.quantize_layers(native.dense(4, 2), mq.Config("int8", "float")).set_train().to_float(ms.float16)

    def run(x):
        return q(x)

    assert ms.jit(run)(mq.tensor(x)).dtype == ms.float16
    assert q.weight_quant.range[1] == pytest.approx(mq.to_numpy(q.weight).max(), rel=1e-3)
    assert q.weight_quant.max.dtype == ms.float32


@pytest.mark.only("torch")
def test_a_model_is_quantized_inside_autocast_and_cast_to_bfloat16_afterwards():
    torch, x = framework(), random(8, 4)
    net = native.sequential(native.dense(4, 3))
    with torch.autocast("cpu", torch.bfloat16):
        q = mq.quantize(net, example=x[:1])
    found = mq.calibrate(q, x).bfloat16().eval()(mq.tensor(x).bfloat16())
    np.testing.assert_allclose(mq.to_numpy(found), mq.predict(net, x), atol=0.05)


@pytest.mark.only("tensorflow")
def test_a_model_of_whole_layers_in_half_precision_is_traced():
    keras, x = framework(), random(8, 16)
    layers = [keras.layers.Dense(16, dtype="mixed_bfloat16") for _ in range(3)]
    net = keras.Sequential([keras.Input((16,)), *layers])
    expected = x
    for layer in layers:
        expected = expected @ layer.get_weights()[0]
    np.testing.assert_allclose(mq.predict(mq.trace(net, example=x), x), expected, atol=1e-5)


@pytest.mark.only("mindspore")
def test_a_model_that_is_in_half_precision_already_gets_ranges_in_float32():
    ms, x = framework(), random(8, 4)
    q = mq.calibrate(mq.quantize_layers(native.dense(4, 2).to_float(ms.float16), mq.Config("int8", "uint8")), x)
    assert q.weight_quant.range[1] == pytest.approx(mq.to_numpy(q.weight).max(), rel=1e-3)
    assert q.weight_quant.max.dtype == ms.float32 and q(mq.tensor(x)).dtype == ms.float16
    np.testing.assert_allclose(mq.predict(q, x), x @ mq.to_numpy(q.weight).T + mq.to_numpy(q.bias), atol=0.05)
