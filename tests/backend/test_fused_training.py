"""The fused training passes against the composed definitions, which conformance holds to formulas."""

import contextlib
import ctypes.util
import multiprocessing

import numpy as np
import pytest
from helpers import assert_same_state, python, random, succeeded, with_state
from hypothesis import given, settings
from hypothesis import strategies as st

import multiquant as mq
from multiquant import nn, ops
from multiquant.backend_api.dispatch import backend_of
from multiquant.simulate.watching import Watcher, watching

pytestmark = pytest.mark.trains

ROWS = 2731  # a prime, and enough for TensorFlow to fuse
WEIGHTS = ["int8/channel", "uint8/channel", "int8", "int6/full/pow2", "int4/channel", "uint3", "int16/channel"]
ACTIVATIONS = ["uint8", "int8/minmax", "uint6/narrow/last", "uint8/pow2/ema(0.5)", "int5/full", "uint4", "int3"]


@contextlib.contextmanager
def fused_calls():
    """Collects whether each fused pass took its call."""
    backend, taken = backend_of(mq.tensor(0.0)), []

    def counted(function):
        return lambda *args: taken.append((result := function(*args)) is not None) or result

    with pytest.MonkeyPatch.context() as patch:
        for name in ("fused_activations", "fused_weights"):
            patch.setattr(backend, name, counted(getattr(backend, name)))
        yield taken


def both_ways(q, x, upstream):
    """Output, gradients and state after a training call: fused, and then composed."""
    before, results = mq.state_dict(q), []

    def total(x):
        results[-1]["output"] = y = q(x)
        return ops.sum(y * mq.tensor(upstream))

    for composed in (False, True):
        results.append({})
        with watching(q, Watcher()) if composed else contextlib.nullcontext():
            mq.load_state_dict(q, before)
            results[-1]["gradient of x"] = mq.value_and_grad(total)(x)[1][0]
            mq.load_state_dict(q, before)
            results[-1] |= {f"gradient of {k}": grad for k, grad in mq.value_and_grad(total, q)(x)[1].items()}
        results[-1] = {name: mq.to_numpy(value) for name, value in results[-1].items()} | mq.state_dict(q)
    return results


def assert_alike(fused, composed):
    """The same bits, but for the sums that make a step's gradient."""
    for name in [name for name in composed if name.startswith("gradient") and name.endswith("step")]:
        expected = composed.pop(name)
        np.testing.assert_allclose(fused.pop(name), expected, atol=1e-4 * np.abs(expected).max(), err_msg=name)
    assert_same_state(fused, composed)


# Each example on TensorFlow is compiled anew.
@settings(max_examples=6 if mq.backend() == "tensorflow" else 30)
@given(
    st.sampled_from(WEIGHTS),
    st.sampled_from(ACTIVATIONS),
    st.sampled_from([[], [nn.ReLU], [nn.ReLU6]]),
    st.sampled_from([0.0, 1.0, 1e9]),
    st.integers(0, 99),
)
def test_a_dense_layer_has_the_same_bits(weights, activations, relu, bias, seed):
    layer = with_state(nn.Linear(7, 5), {"weight": random(7, 5, seed=seed), "bias": bias * np.eye(5)[0] + bias**0.1})
    config = mq.Config(weights, overrides={"0": {"activations": activations}})
    q = mq.quantize(nn.Sequential(layer, *(kind() for kind in relu)), config, example=random(1, 7))
    if seed % 2:  # else the call is the first, which starts the ranges
        q(random(ROWS, 7))
    with fused_calls() as taken:
        assert_alike(*both_ways(q, 2 * random(ROWS, 7, seed=seed), random(ROWS, 5)))
    assert taken == [True] * 6


@pytest.mark.parametrize(("spec", "role"), [("uint8", "activations"), ("int8/channel", "weights"), ("int4", "weights")])
@pytest.mark.parametrize("odd", [[np.nan, np.inf, -np.inf, 3e38], [np.nan], [0.0]])
def test_values_that_are_not_finite(spec, role, odd):
    q, x = nn.Quantizer(spec, role=role, channels=7), random(ROWS, 7)
    q(x)
    x[:, 0] = np.resize(odd, ROWS)
    if len(odd) == 1:
        x[:] = odd
    with fused_calls() as taken:
        assert_alike(*both_ways(q, x, random(ROWS, 7)))
    assert taken == [True] * 2


def normalized(config=None, gamma=1.0):
    net = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm(3), nn.ReLU())
    x = random(41, 15, 15, 2)
    q = mq.quantize(with_state(net, {"1.weight": gamma}), config, example=x[:1])
    q(x)
    return q, x


def assert_close(fused, composed):
    """Float sums differ, and may tip a few codes."""
    assert (np.abs(fused.pop("output") - composed.pop("output")) > 1e-4).mean() < 1e-3
    del composed["gradient of 0.bias"]  # rounding noise, since BatchNorm takes the mean away
    for name, expected in composed.items():
        np.testing.assert_allclose(fused[name], expected, atol=2e-3 * np.abs(expected).max(), err_msg=name)


@pytest.mark.parametrize("gamma", [[1.0, -2.0, 0.5], [1.0, 0.0, 1e-12]])
@pytest.mark.parametrize("weights", ["int4/channel", "binary/channel"])
def test_a_normalized_layer(gamma, weights):
    q, x = normalized(mq.Config(weights), gamma)
    assert_close(*both_ways(q, x[::-1] + 0.1, 1 + random(41, 15, 15, 3)))


def test_a_bad_channel_spoils_no_statistics_or_range():
    q, x = normalized(mq.Config(overrides={"input": "float"}))
    before = mq.state_dict(q)
    x[3, 4, 5, 0] = np.inf
    assert np.isnan(mq.to_numpy(q(x))).all()
    assert_same_state(mq.state_dict(q), before)


def test_a_step_that_pooling_shares_gets_its_gradient():
    net = nn.Sequential(nn.Conv2d(2, 3, 1), nn.ReLU(), nn.AvgPool2d(3), nn.Conv2d(3, 1, 1))
    x = random(41, 15, 15, 2)
    q = mq.quantize(net, mq.Config(activations="uint4"), example=x[:1])
    q(x)
    assert_alike(*both_ways(q, x, random(41, 5, 5, 1)))


def test_a_training_call_leaves_a_pending_gradient_alone():
    q, x = normalized()
    norm = getattr(q, "1")

    def total(x, interlude):
        norm.eval()
        y = ops.sum(q(x))
        norm.train()
        interlude()
        return y

    before, grads = mq.state_dict(q), []
    for interlude in (lambda: None, lambda: q(x + 3)):
        mq.load_state_dict(q, before)
        grads.append(mq.to_numpy(mq.value_and_grad(total, q)(x, interlude)[1]["1.weight"]))
    np.testing.assert_array_equal(*grads)


def test_second_derivatives_pass_through_a_normalized_layer():
    q, x = normalized(mq.Config(overrides={"input": "float"}))
    upstream, direction, before = random(41, 15, 15, 3), random(*x.shape, seed=1), mq.state_dict(q)
    high = np.abs(before["0.weight"][0, 0]).max(0)
    weight = np.rint(before["0.weight"][0, 0] / high * 127) * high / 127

    def penalty(x):
        if mq.backend() == "torch":
            import torch

            (slope,) = torch.autograd.grad((q(x) * mq.tensor(upstream)).sum(), x, create_graph=True)
        elif mq.backend() == "mindspore":
            import mindspore

            slope = mindspore.grad(lambda x: (q(x) * mq.tensor(upstream)).sum())(x)
        else:
            slope = mq.value_and_grad(lambda x: ops.sum(q(x) * mq.tensor(upstream)))(x)[1][0]
        return ops.sum(slope * mq.tensor(direction))

    def slope(x, passed):
        raw = x @ weight
        unit = (raw - raw.mean((0, 1, 2))) / (deviation := np.sqrt(raw.var((0, 1, 2)) + 1e-5))
        return (passed - passed.mean((0, 1, 2)) - unit * (passed * unit).mean((0, 1, 2))) / deviation @ weight.T

    # The same batch again, so the range stays and clips nothing. The Hessian is symmetric.
    raw, nudge = x.astype(np.float64) @ weight, 1e-4 * direction.astype(np.float64)
    passed = upstream * (raw > raw.mean((0, 1, 2)))
    expected = (slope(x + nudge, passed) - slope(x - nudge, passed)) / 2e-4
    found = mq.to_numpy(mq.value_and_grad(penalty)(x)[1][0])
    np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.only("tensorflow")
@pytest.mark.slow
def test_a_learned_step_starts_under_a_mirrored_strategy():
    script = """
import tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
from multiquant import nn
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
with strategy.scope():
    q = nn.Quantizer("int4", role="weights")
tf.function(lambda x: strategy.run(lambda x: q(x, training=True), (x,)))(tf.fill((200, 100), 7.0))
print(q.scale)
"""
    assert float(succeeded(python("-c", script, MULTIQUANT_BACKEND="tensorflow"))) == 1


def summing():
    return with_state(nn.Conv2d(2, 2, 1, bias=False), {"weight": 1.0})


@pytest.mark.only("mindspore")
@pytest.mark.parametrize("nested", [False, True])
def test_a_convolutions_result_can_be_edited_and_differentiated_by(nested):
    import mindspore as ms

    first = nn.Sequential(summing(), nn.ReLU()) if nested else summing()
    second, x = nn.Sequential(summing(), nn.ReLU()), mq.tensor(np.ones((1, 2, 2, 2)))
    np.testing.assert_array_equal(ms.grad(lambda y: second(y).sum())(first(x)).asnumpy(), np.full((1, 2, 2, 2), 2))

    def edited(x):
        y = first(x)
        y *= 3
        y[:, 0] = 0
        return second(y).sum()

    value, grad = ms.value_and_grad(edited)(x)
    assert (value.item(), grad.asnumpy()[0, :, 0, 0].tolist()) == (48, [0, 12])

    def erase(cell, inputs, y):
        y[y > 0] = 0

    first.register_forward_hook(erase)
    assert nn.Sequential(first, second)(x).sum().item() == 0


def test_weights_by_channel_need_no_stored_range():
    x = random(ROWS, 7)
    scale = np.abs(x).max(0) / np.float32(127)
    y = nn.Quantizer("int8/channel", role="weights")(x)
    np.testing.assert_array_equal(mq.to_numpy(y), np.rint(x * (1 / scale)) * scale)


@pytest.mark.only("torch")
def test_statistics_of_the_wrong_size_are_not_written_past():
    import torch

    (q, x), memory = normalized(), torch.zeros(64)
    getattr(q, "1").running_mean = memory[:2]
    with pytest.raises(RuntimeError, match="size"):
        q(x)
    assert not memory.any()


@pytest.mark.only("torch")
@pytest.mark.parametrize("config", [mq.Config(activations="uint8/ema(0.5)"), mq.Config("int4/channel", "uint4")])
def test_torch_can_compute_activations_again(config):
    from torch.utils.checkpoint import checkpoint

    x = mq.tensor(random(4, 5, 5, 2))
    q = mq.quantize(
        nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm(3), nn.ReLU(), nn.Conv2d(3, 2, 1)), config, example=x
    )
    for step in range(12):
        checkpoint(q, x * (1 + 0.002 * step), use_reentrant=False).square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in q.parameters())


@pytest.mark.only("torch")
def test_a_whole_jacobian_at_once():
    from torch.autograd.functional import jacobian

    net, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm(3), nn.ReLU()), mq.tensor(random(5, 3))
    q = mq.quantize(net, mq.Config(activations="uint8/last"), example=x)
    with fused_calls() as taken:
        np.testing.assert_allclose(jacobian(q, x, vectorize=True), jacobian(q, x), atol=1e-5)
    assert taken == [True] * 6


@contextlib.contextmanager
def torch_threads(count):
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _large_call():
    """Only the library's own sums, over enough values for several tasks."""
    x, quantizer = random(640, 1000), nn.Quantizer("int4/channel", role="weights", channels=1000)
    state = mq.state_dict(with_state(quantizer, {"step": 0.3, "seen": 1}))
    y = quantizer(x)
    y.backward(mq.tensor(x))
    return state | {"y": mq.to_numpy(y), "grad": mq.to_numpy(quantizer.step.grad)}


@pytest.mark.only("torch")
def test_the_number_of_threads_changes_no_bit():
    with torch_threads(1):
        expected = _large_call()
    with torch_threads(3):
        assert_same_state(_large_call(), expected)


@pytest.mark.only("torch")
@pytest.mark.parametrize("library", ["no-such-library", ctypes.util.find_library("m")])
def test_kernels_use_one_thread_where_openmp_is_not_found(library, monkeypatch):
    from multiquant.backends.torch import openmp

    with torch_threads(3):
        expected = _large_call()
        monkeypatch.setattr(openmp, "_entry", openmp._find_entry(library))
        assert openmp.entry_and_threads() == (0, 1)
        assert_same_state(_large_call(), expected)


@pytest.mark.only("torch")
@pytest.mark.slow
def test_openmp_can_be_switched_off():
    script = """
import numpy as np, torch
import multiquant as mq
from multiquant.backends.torch import openmp
openmp._entry = 1  # calling this address would crash the process
torch.set_num_threads(3)
np.save("y.npy", mq.quant.fake_quant(torch.from_numpy(np.load("x.npy")), 0.25, 0, -7, 7))
"""
    x = random(640, 1000)
    np.save("x.npy", x)
    succeeded(python("-c", script, MULTIQUANT_BACKEND="torch", MULTIQUANT_OPENMP="0"))
    np.testing.assert_array_equal(np.load("y.npy"), np.clip(np.rint(x * 4), -7, 7) / 4)


@pytest.mark.only("torch")
def test_each_task_runs_once_on_torchs_threads():
    from multiquant.backends.torch.openmp import entry_and_threads

    from multiquant.kernels.openmp import parallel_loop

    @parallel_loop
    def meet(first, last, size, counts):
        counts[first:last] += np.ones(size, np.int64)[0]

    counts = np.zeros(8, np.int64)
    with torch_threads(3):
        start, threads = entry_and_threads()
        assert start and threads == 3
        meet(start, threads, 3, 8, 1, counts)
        assert counts.tolist() == [1] * 8
        with pytest.raises(MemoryError):
            meet(start, threads, 3, 8, 2**50, counts)


@pytest.mark.only("torch")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_loader_quantizes_after_its_parent_did():
    import torch

    x = torch.from_numpy(random(640, 1000))

    def quantized(batch=None):
        return mq.quant.fake_quant(x, 0.25, 0, -7, 7)

    with torch_threads(2):
        expected = quantized()
        options = {"num_workers": 1, "timeout": 60, "multiprocessing_context": multiprocessing.get_context("fork")}
        assert torch.equal(*torch.utils.data.DataLoader([0], collate_fn=quantized, **options), expected)
