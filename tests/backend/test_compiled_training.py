"""Whole training steps under each compiler, and on a device whose memory the host cannot read."""

import numpy as np
import pytest
from helpers import few_digits

import multiquant as mq
from multiquant import nn, ops

X, Y = few_digits(32)
CONFIGS = {
    "8 bits": mq.Config(),
    "learned": mq.Config("int4/channel", "uint4"),
    "switches": mq.Config("int4/channel", "uint8/ema(0.9)", delay=2, freeze_bn_delay=3),
    "held": mq.Config("int6/group8", "uint8/percentile(99)/stochastic"),
    "low": mq.Config("ternary/channel", "dorefa2"),
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(1, 4, 3, stride=2, padding="same", bias=False), nn.BatchNorm(4)
        self.depthwise = nn.Conv2d(4, 4, 3, padding=1, groups=4)
        self.drop, self.head = nn.Dropout(0.1), nn.Linear(64, 10)

    def forward(self, x):
        x = ops.relu(self.bn(self.conv(x)))
        return self.head(self.drop(ops.flatten(x + self.depthwise(x))))


def quantized(name):
    return mq.quantize(Net(), CONFIGS[name], example=X)


def torch_step(q):
    import torch

    torch.compiler.reset()
    graphs, optimizer = [], torch.optim.Adam(q.parameters(), 0.02)
    aot = torch._dynamo.lookup_backend("aot_eager")
    compiled = torch.compile(q, fullgraph=True, backend=lambda *graph: graphs.append(graph) or aot(*graph))

    def step(x, y):
        optimizer.zero_grad()
        (loss := ops.cross_entropy(compiled(x), y)).backward()
        optimizer.step()
        return loss

    return step, lambda: len(graphs)


def tensorflow_step(q):
    import tensorflow as tf

    optimizer, with_grads = mq.optim.Adam(q, 0.02), mq.value_and_grad(lambda x, y: ops.cross_entropy(q(x), y), q)

    @tf.function(jit_compile=True)
    def step(x, y):
        loss, grads = with_grads(x, y)
        optimizer.step(grads)
        return loss

    return step, lambda: len(step._list_all_concrete_functions())


def mindspore_step(q):
    import mindspore as ms
    from mindspore.graph import api

    optimizer, before = ms.nn.Adam(q.trainable_params(), 0.02), set(api.ms_compile_cache)

    def loss(x, y):
        return ops.cross_entropy(q(x), y)

    with_grads = ms.value_and_grad(loss, None, optimizer.parameters)

    @ms.jit(fullgraph=True)
    def step(x, y):
        value, grads = with_grads(x, y)
        optimizer(grads)
        return value

    return step, lambda: len(set(api.ms_compile_cache) - before)


@pytest.mark.trains
@pytest.mark.compiles
@pytest.mark.parametrize(
    "name", [name if name == "switches" else pytest.param(name, marks=pytest.mark.thorough) for name in CONFIGS]
)
def test_a_training_step_compiles_once(name):
    q = quantized(name)
    step, compilations = globals()[f"{mq.backend()}_step"](q)
    runs = [(mq.to_numpy(step(mq.tensor(X + 0.001 * index), mq.tensor(Y))), compilations()) for index in range(12)]
    losses, counts = zip(*runs, strict=True)
    # TensorFlow traces its first call twice if that makes variables, as those for the modes are.
    assert set(counts) == {2 if mq.backend() == "tensorflow" else 1}
    assert min(losses[-3:]) < 0.8 * losses[0]
    assert mq.state_dict(q)["input.output_quant.seen"] > 0


def neutral_step(q, optimizer, x, y):
    loss, grads = mq.value_and_grad(lambda x, y: ops.cross_entropy(q(x), y), q)(x, y)
    optimizer.step(grads)
    return loss, grads


@pytest.mark.only("torch")
@pytest.mark.parametrize("name", CONFIGS)
def test_a_step_runs_on_the_meta_device(name):
    """Its tensors have no values, so any copy to the host raises."""
    q = quantized(name).to("meta")
    loss, grads = neutral_step(q, mq.optim.Adam(q, 0.02), mq.tensor(X).to("meta"), mq.tensor(Y).to("meta"))
    assert all(value.is_meta for value in (loss, *grads.values(), *q.state_dict().values()))
    assert {name: grad.shape for name, grad in grads.items()} == {name: p.shape for name, p in q.named_parameters()}
    assert q.eval()(mq.tensor(X).to("meta")).shape == (32, 10)


@pytest.mark.only("torch")
@pytest.mark.parametrize("name", ["learned", "held"])
def test_a_rule_that_measures_once_stops_reading_its_flag(name, monkeypatch):
    """On the meta device it has no flag to read, so here the CPU takes a GPU's path."""
    import torch
    from multiquant.backends.torch import ops as primitives
    from torch.utils._python_dispatch import TorchDispatchMode

    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += function is torch.ops.aten._local_scalar_dense.default
            return function(*args, **kwargs or {})

    q = quantized(name)
    monkeypatch.setattr(primitives, "is_concrete", lambda x: False)
    fresh, optimizer = mq.state_dict(q), mq.optim.Adam(q, 0.02)

    def reads():
        with Reads() as mode:
            neutral_step(q, optimizer, mq.tensor(X), mq.tensor(Y))
        return mode.count

    assert [reads() > 0 for _ in range(4)] == [True, True, False, False]
    mq.load_state_dict(q, fresh)
    assert reads() > 0
    assert np.all(mq.state_dict(q)["conv.output_quant.seen"] == 1)
