import numpy as np
import pytest
from helpers import assert_same_state, model, random, refused, rows, small_net

import multiquant as mq
from multiquant import nn, ops


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding="same", groups=4)
        self.gain = nn.Parameter(random(4))

    def forward(self, x):
        return self.conv(x) * ops.sigmoid(self.gain) + x + 1


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
        self.pool = nn.AvgPool2d(2, padding="same")
        self.norm = nn.LayerNorm(8)
        self.table = nn.Embedding(5, 8)
        self.drop = nn.Dropout()
        self.w = nn.Parameter(random(8, 3))

    def forward(self, image, tokens):
        for block in self.blocks:
            image = block(image)
        a, b = ops.split(ops.upsample(self.pool(image), 2), 2)
        h = ops.concat([image, ops.pad(a * b, ((0, 0), (0, 0), (0, 0), (1, 1)))])[:, 1:]
        h = self.norm(ops.mean(h, (1, 2)) + ops.max(self.table(tokens), 1)) - mq.tensor(random(8))
        picked = ops.where((h > 0) & ~(h >= 1), -h, h**2 / 3)
        return {"scores": ops.softmax(self.drop(picked) @ self.w), "more": [ops.stack([a, b], 1), (h[..., 0], None)]}


def test_a_traced_model_computes_the_same_at_other_sizes():
    net = Everything()
    traced = mq.trace(net, (random(1, 4, 4, 4), np.zeros((1, 3), int)))
    mq.save(traced, "traced")
    inputs = random(5, 8, 6, 4), np.arange(35).reshape(5, 7) % 5
    expected = mq.predict(net, inputs)
    assert expected["more"][0].shape == (5, 2, 8, 6, 2)
    np.testing.assert_equal(mq.predict(traced, inputs), expected)
    np.testing.assert_equal(mq.predict(mq.load("traced"), inputs), expected)


@pytest.mark.trains
def test_a_traced_model_has_the_same_gradients():
    net, inputs = Everything(), (random(3, 4, 4, 4), np.array([[0, 1], [2, 2], [4, 0]]))
    traced = mq.trace(net, inputs)
    expected, actual = (
        mq.value_and_grad(lambda m=m: ops.sum(m(*inputs)["scores"][:, 0]), m)()[1] for m in (net, traced)
    )
    assert actual.keys() == expected.keys()
    for name, grad in expected.items():
        np.testing.assert_allclose(mq.to_numpy(actual[name]), mq.to_numpy(grad), atol=1e-6)


def test_nodes_are_named_by_path_and_op():
    net = model(lambda self, x: self.fc(self.fc(self.block(x))), block=Block(), fc=nn.Linear(4, 4))
    names = ["input", "block.conv", "block.multiply", "block.add", "block.add_1", "fc", "fc_1"]
    assert list(rows(mq.trace(net, random(1, 3, 3, 4)))) == names


def test_tracing_copies_the_state_and_leaves_the_model_alone():
    def forward(self, x):
        self.last = x
        return self.body(x)

    net = model(forward, body=small_net())
    net.body[1].eval()
    before = mq.state_dict(net)
    traced = mq.trace(net, random(1, 8, 8, 1))
    assert_same_state(mq.state_dict(traced), before)
    assert not hasattr(net, "last")
    assert (traced.training, getattr(traced.body, "1").training, net.body[1].training) == (True, False, False)
    mq.load_state_dict(traced, {name: value + 1 for name, value in before.items()})
    assert_same_state(mq.state_dict(net), before)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: ops.reshape(x, (x.shape[0], -1)),
        lambda self, x: ops.reshape(x, (len(x) * x.shape[1], x.shape[2])),
        lambda self, x: ops.reshape(x, (x.shape[0], x.shape[1], 2, 2)),
        lambda self, x: ops.reshape(x, (-1, 2)),
    ],
)
def test_sizes_that_only_reach_a_reshape_stay_free(forward):
    x = random(5, 7, 4)
    np.testing.assert_array_equal(mq.predict(mq.trace(model(forward), random(1, 3, 4)), x), forward(None, x))


def test_a_size_that_forward_computes_with_is_fixed():
    traced = mq.trace(model(lambda self, x: ops.sum(x, 1) / x.shape[1]), random(1, 3, 4))
    np.testing.assert_allclose(mq.predict(traced, random(5, 3, 4)), random(5, 3, 4).mean(1), atol=1e-6)
    with refused(ValueError, "(5, 6, 4)", "(None, 3, 4)"):
        mq.predict(traced, random(5, 6, 4))


@pytest.mark.parametrize(
    ("forward", "phrase"),
    [
        (lambda self, x: x if ops.sum(x) > 0 else -x, "ops.where"),
        (lambda self, x: x * float(ops.max(x)), "reads the values"),
        (lambda self, x: x * mq.to_numpy(x), "reads the values"),
        (lambda self, x: x.view(-1), ".view"),
        (lambda self, x: x[:, [0, 1]], "indexes with"),
        (lambda self, x: nn.Linear(3, 3)(x), "not part of the model"),
        (lambda self, x: x / x.shape[0], "batch size"),
        (lambda self, x: x + np.zeros((x.shape[0], 3)), "batch size"),
        (lambda self, x: x[: x.shape[0] // 2], "batch size"),
        (lambda self, x: x + x.__iadd__(1), "a = a + b"),
        (lambda self, x: x * 2 if self.training else x * 3, "training mode"),
        (lambda self, x: x + np.random.default_rng().normal(size=3), "differently at each call"),
        (lambda self, x: self.assign("count", 1.0), "assign"),
    ],
)
def test_what_a_graph_cannot_hold_names_its_module(forward, phrase):
    net = model(lambda self, x: self.gate(x), gate=model(forward, count=nn.Buffer(0.0)))
    with refused((ValueError, AttributeError), "'gate", phrase):
        mq.trace(net, random(1, 3))
    assert isinstance(net.gate.count, type(nn.Buffer(0.0)))


def test_a_wrong_example_or_input_is_refused():
    with refused(ValueError, "'4'", "64 features"):
        mq.trace(small_net(), random(1, 6, 6, 1))
    with refused(ValueError, "2 input(s)", "Sequential.forward"):
        mq.trace(small_net(), (random(1, 8, 8, 1),) * 2)
    traced = mq.trace(small_net(), random(1, 8, 8, 1))
    with refused(ValueError, "'input'", "(2, 1, 8, 8)", "channels last"):
        traced(random(2, 1, 8, 8))
    with refused(ValueError, "Layer '4'", "64 features", "(2, 36)"):
        traced(random(2, 6, 6, 1))


def test_a_graph_model_can_be_part_of_another():
    inner = mq.trace(small_net(), random(1, 8, 8, 1))
    outer, x = nn.Sequential(inner, nn.Linear(10, 2)), random(3, 8, 8, 1)
    np.testing.assert_array_equal(mq.predict(mq.trace(outer, x), x), mq.predict(outer, x))
    assert list(rows(mq.quantize(outer, example=x))) == ["input", "0.0", "0.3", "0.4", "1"]


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: ops.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, 0))),
        lambda self, x: ops.sum(x, 1) * mq.tensor([1 / x.shape[1]]),
    ],
)
def test_sizes_that_hide_in_padding_or_constants_are_fixed_too(forward):
    with refused(ValueError, "(None, 4, 2)"):
        mq.predict(mq.trace(model(forward), random(1, 4, 2)), random(1, 5, 2))


def test_a_subclass_of_quantizer_keeps_its_forward():
    class Squashed(nn.Quantizer):
        def forward(self, x):
            return super().forward(ops.tanh(x))

    traced = mq.trace(nn.Sequential(Squashed("int3/fixed(-3,3)")), random(1, 1))
    assert mq.predict(traced, np.float32([[3]])) == 1


def test_a_model_of_another_framework_is_told_its_backend():
    other = "mindspore" if mq.backend() == "torch" else "torch"
    base = type("Cell" if other == "mindspore" else "Module", (), {"__module__": f"{other}.nn"})
    with refused(TypeError, "Net is a", f"MULTIQUANT_BACKEND={other}"):
        mq.trace(type("Net", (base,), {})(), random(1, 2))


def test_an_integer_input_that_picks_values_stays_whole():
    places = np.array([[3], [1]])
    traced = mq.trace(
        model(lambda self, places: ops.take(self.table, places), table=nn.Parameter(np.arange(5.0, 9))), places
    )
    assert mq.predict(traced, places).tolist() == [[8], [6]]
