"""A checkpointed step has to give the gradients and the state of a plain one, bit for bit."""

import copy

import numpy as np
import pytest
from helpers import assert_same_state, model, random, refused
from native_twins import dense, framework, module

import multiquant as mq
from multiquant import nn

pytestmark = pytest.mark.trains
X = random(16, 4)
# Few bits and quickly moving ranges, so that a rerun with other ranges or draws would be far off.
CONFIG = mq.Config(weights="int3/stochastic", activations="uint3")
WAYS = {
    "torch": ["reentrant", "not reentrant"],
    "tensorflow": ["eager"],
    "mindspore": ["reentrant", "not reentrant"],
}.get(mq.backend(), [])


def checkpointed(function, way):
    if mq.backend() == "torch":
        from torch.utils.checkpoint import checkpoint

        return lambda x: checkpoint(function, x, use_reentrant=way == "reentrant")
    if mq.backend() == "tensorflow":
        return framework().recompute_grad(function)
    return lambda x: framework().recompute(function, x, use_reentrant=way == "reentrant")


def graph_model():
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm(8), nn.ReLU(), nn.Dropout(0.5), nn.Linear(8, 4))
    return mq.quantize(net, CONFIG, example=X)


def layers_model(config=CONFIG):
    if mq.backend() == "tensorflow":
        keras = framework().keras
        return mq.quantize_layers(keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)]), config)
    return mq.quantize_layers(module(lambda self, x: self.fc(x), fc=dense(4, 4)), config)


def step(q, run, way):
    """The gradients of the input and the parameters, with two forward passes before one backward pass."""

    def loss(x):
        return (run(3 * x) * run(x + 1)).sum() if mq.backend() != "tensorflow" else mq.ops.sum(run(3 * x) * run(x + 1))

    x, parameters = mq.tensor(X), list(mq.parameters(q).values())
    if mq.backend() == "torch":
        q.zero_grad()
        loss(x.requires_grad_()).backward()
        return [x.grad, *(item.grad for item in parameters)]
    if mq.backend() == "mindspore":
        of_input, others = framework().grad(loss, 0, parameters)(x)
        return [of_input, *others]

    def taped(x):
        with framework().GradientTape() as tape:
            tape.watch(x)
            value = loss(x)
        return tape.gradient(value, [x, *parameters])

    return (framework().function(taped, autograph=False) if way == "tf.function" else taped)(x)


def training(q):
    if mq.backend() == "tensorflow":
        return lambda x: q(x, training=True)
    return q.train() if mq.backend() == "torch" else q.set_train()


def assert_same_steps(plain, other, run_plain, run_other, way):
    for _ in range(1 if way == "tf.function" else 2):
        for ours, expected in zip(step(other, run_other, way), step(plain, run_plain, way), strict=True):
            # The two passes' gradients may be summed in another order.
            np.testing.assert_allclose(mq.to_numpy(ours), mq.to_numpy(expected), rtol=1e-5, atol=1e-5)
        assert_same_state(mq.state_dict(other), mq.state_dict(plain))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("make", [graph_model, layers_model])
def test_a_checkpointed_model_trains_as_a_plain_one(make, way):
    plain = make()
    other = copy.deepcopy(plain)
    assert_same_steps(plain, other, training(plain), checkpointed(training(other), way), way)


@pytest.mark.filterwarnings("ignore:None of the inputs")  # torch says so of any nested reentrant checkpoint
@pytest.mark.parametrize("way", WAYS)
def test_checkpoints_nest_inside_a_module(way):
    def forward(self, x):
        return (checkpointed(self.inner, way) if self.saves else self.inner)(self.quant(x))

    inner = nn.Sequential(nn.Linear(4, 4, input_quant="uint3"), nn.Dropout(0.5))
    plain = model(forward, inner=inner, quant=nn.Quantizer("uint3"), saves=False)
    other = copy.deepcopy(plain)
    other.saves = True
    assert_same_steps(plain, other, plain, other if mq.backend() == "mindspore" else checkpointed(other, way), way)


@pytest.mark.only("tensorflow")
@pytest.mark.compiles
def test_a_checkpoint_is_exact_under_tf_function():
    plain = nn.Sequential(nn.Dropout(0.5), nn.Quantizer("uint3"))
    other = copy.deepcopy(plain)
    assert_same_steps(plain, other, plain, checkpointed(other, "tf.function"), "tf.function")


@pytest.mark.only("mindspore")
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_cell_recomputes(reentrant):
    plain = graph_model()
    other = copy.deepcopy(plain)
    other.recompute(use_reentrant=reentrant)
    assert_same_steps(plain, other, plain, other, "")
    with refused(TypeError, "recompute only '0'", "mq.quantize_layers"):
        getattr(other, "0").recompute()


@pytest.mark.only("torch")
@pytest.mark.compiles
def test_a_checkpoint_is_exact_inside_torch_compile():
    plain = nn.Sequential(nn.Dropout(0.5), nn.Quantizer("uint3"))
    other = copy.deepcopy(plain)
    compiled = framework().compile(checkpointed(other, "not reentrant"), backend="aot_eager")
    assert_same_steps(plain, other, plain, compiled, "")


@pytest.mark.only("torch")
@pytest.mark.compiles
@pytest.mark.parametrize("way", WAYS)
def test_a_checkpoint_is_exact_around_torch_compile(way):
    plain = nn.Sequential(nn.Dropout(0.5), nn.Quantizer("uint3"))
    other = copy.deepcopy(plain)
    framework().compiler.reset()
    assert_same_steps(plain, other, plain, checkpointed(framework().compile(other, backend="aot_eager"), way), way)


@pytest.mark.only("torch")
def test_a_retained_graph_is_rerun_twice_alike():
    q, x = graph_model(), mq.tensor(X).requires_grad_()
    loss = checkpointed(q, "not reentrant")(x).square().sum()
    first, second = (framework().autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
    assert first.any() and first.equal(second)


@pytest.mark.only("torch")
def test_a_rerun_that_calls_another_module_is_refused():
    modules = [nn.Dropout(0.5), nn.Dropout(0.5)]
    y = checkpointed(lambda x: modules.pop()(x), "reentrant")(mq.tensor(X).requires_grad_())
    with refused(ValueError, "gradients would be wrong"):
        y.sum().backward()


@pytest.mark.parametrize("way", WAYS)
def test_a_batch_norm_without_momentum_counts_each_batch_once(way):
    net = nn.Sequential(nn.BatchNorm(4))
    net[0].momentum = None
    for _ in range(2):
        step(net, checkpointed(net, way), way)
    net(X + 7)
    expected = np.mean([3 * X, X + 1, 3 * X, X + 1, X + 7], (0, 1))
    np.testing.assert_allclose(mq.to_numpy(net[0].running_mean), expected, rtol=1e-5)


@pytest.mark.parametrize("way", WAYS)
def test_a_layer_in_eval_mode_is_rerun_though_it_keeps_its_rounded_weight(way):
    plain = mq.calibrate(layers_model(mq.Config()), X)
    other = copy.deepcopy(plain)
    for q in (plain, other):
        for item in mq.nn.state.modules(q).values():
            mq.nn.module.RUNTIME.set_training(item, False)
        mq.predict(q, X)
    assert_same_steps(plain, other, plain, checkpointed(other, way), way)


@pytest.mark.only("tensorflow")
def test_a_keras_model_that_was_built_in_a_remat_scope_trains_as_a_plain_one():
    keras = framework().keras

    def make():
        return keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(4)])

    net = make()
    with keras.RematScope():
        saving = make()
    saving.set_weights(net.get_weights())
    plain, other = (mq.quantize_layers(item, mq.Config("int3", "uint3")) for item in (net, saving))
    for _ in range(2):
        for ours, expected in zip(step(other, training(other), ""), step(plain, training(plain), ""), strict=True):
            np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=1e-5)
    for ours, expected in zip(other.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, expected)
