import copy

import numpy as np
import pytest
from helpers import assert_same_state, calibrated, model, random, refused, small_net

import multiquant as mq
from multiquant import nn, ops
from multiquant.backend_api import selection
from multiquant.nn.reserved import RESERVED


def test_tensors_are_copies_in_float32():
    source = np.arange(3.0)
    made = mq.tensor(source)
    source[0] = mq.to_numpy(made)[1] = 9
    np.testing.assert_array_equal(mq.to_numpy(made), np.arange(3, dtype=np.float32), strict=True)
    assert mq.to_numpy(mq.tensor([1, 2], "int32")).dtype == np.int32
    with refused(TypeError, "'a'"):
        mq.tensor(["a"])


@pytest.mark.trains
def test_value_and_grad_gives_each_argument_its_own_gradient():
    x = mq.tensor([1.0, 2.0])
    value, grads = mq.value_and_grad(lambda a, b, unused, whole: ops.sum(a * a * b))(x, x, 3.0, np.arange(2))
    assert mq.to_numpy(value) == 9
    assert [mq.to_numpy(grad).tolist() for grad in grads] == [[2, 8], [1, 4], 0, [0, 0]]
    with refused(ValueError, "shape (2,)", "ops.mean"):
        mq.value_and_grad(lambda a: a * 2)(x)


@pytest.mark.only("numpy")
def test_numpy_says_that_it_cannot_train():
    with refused(ValueError, "MULTIQUANT_BACKEND"):
        mq.fit(nn.Linear(2, 2), (random(4, 2), np.zeros(4, int)))


def test_modes_reach_children_and_return_the_module():
    net = small_net()
    assert net.training
    assert net.eval() is net
    assert not net[1].training
    assert net.train() is net
    assert net[1].training


@pytest.mark.parametrize("name", ["weights", "parameters", "cells", "name", "dtype", "apply", "phase"])
def test_reserved_names_are_refused_on_every_backend(name):
    for value in (nn.Linear(1, 1), nn.Parameter([1.0]), 3):
        with refused(ValueError, repr(name)):
            setattr(nn.Module(), name, value)


def test_every_name_of_this_native_base_is_reserved():
    public = {name for name in dir(nn.Module()) if not name.startswith("_")}
    assert public - set(RESERVED) <= {"input", "output", "smart_apply"}  # transformers adds the last to torch's class


def test_layers_outside_the_module_tree_are_refused():
    with refused(TypeError, "Module.stack", "nn.ModuleList"):
        nn.Module().stack = [nn.Linear(1, 1)]

    net = model(lambda self, x: x, stack=[])
    net.stack.append(nn.Linear(1, 1))
    with refused(TypeError, "'stack'", "nn.ModuleList"):
        mq.parameters(net)

    class Hasty(nn.Module):
        def __init__(self):
            self.fc = nn.Linear(1, 1)

    with refused(AttributeError, "super().__init__()"):
        Hasty()


def test_a_replaced_child_is_the_one_that_runs_and_is_saved():
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    net[0] = nn.Linear(3, 2, bias=False)
    assert list(mq.state_dict(net)) == ["0.weight", "1.weight", "1.bias"]
    assert mq.predict(net, random(4, 3)).shape == (4, 2)


def test_a_deep_copy_is_independent_and_keeps_ties_and_mode():
    x = random(8, 8, 8, 1)
    original = model(lambda self, x: self.body(x), body=calibrated(small_net(), x)).eval()
    original.alias = getattr(original.body, "4").weight
    before, twin = mq.state_dict(original), copy.deepcopy(original)
    assert twin.alias is getattr(twin.body, "4").weight
    assert not twin.training
    np.testing.assert_array_equal(mq.predict(twin, x), mq.predict(original, x))
    twin.train()(5 * x)
    assert_same_state(mq.state_dict(original), before)
    assert mq.state_dict(twin)["body.input.output_quant.max"] > before["body.input.output_quant.max"]


def test_load_state_dict_is_strict_and_all_or_nothing():
    net = small_net()
    before = mq.state_dict(net)
    changed = {name: value + 1 for name, value in before.items()}
    with refused(ValueError, "'4.bias'", "(3,)", "(10,)"):
        mq.load_state_dict(net, changed | {"4.bias": np.zeros(3)})
    with refused(ValueError, "lacks '0.weight'", "has no 'x'"):
        mq.load_state_dict(net, {"x" if name == "0.weight" else name: value for name, value in changed.items()})
    assert_same_state(mq.state_dict(net), before)


def test_assign_checks_its_name_and_shape():
    net = model(lambda self: None, total=nn.Buffer(np.zeros(2)), gain=nn.Parameter(1.0))
    net.assign("gain", 3)
    assert mq.state_dict(net)["gain"] == 3
    with refused(ValueError, "(3,)", "(2,)"):
        net.assign("total", np.ones(3))
    with refused(ValueError, "'other'", "nn.Buffer"):
        net.assign("other", 1.0)


def test_a_buffer_that_is_given_a_new_value_stays_in_the_state():
    def forward(self, x):
        self.total = self.total + ops.sum(x, axis=0)
        return x

    net = model(forward, total=nn.Buffer(np.zeros(2)))
    net.total = np.ones(2)
    net(np.ones((3, 2)))
    assert mq.state_dict(net)["total"].tolist() == [4, 4]
    with refused(ValueError, "assigns to 'total'"):
        mq.trace(net, np.ones((1, 2)))
    assert mq.state_dict(net)["total"].tolist() == [4, 4]


def test_a_plain_tensor_cannot_take_the_place_of_a_parameter():
    layer = nn.Linear(2, 2)
    with refused(TypeError, "Linear.weight", "assign('weight', value)"):
        layer.weight = layer.weight * 2.0
    assert list(mq.parameters(layer)) == ["weight", "bias"]


@pytest.mark.only("torch")
@pytest.mark.parametrize("quantize", [mq.quantize_layers, lambda net: mq.quantize(net, example=random(1, 2))])
def test_loading_with_assign_keeps_the_ranges_in_the_state(quantize):
    net, x = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm(2)), random(8, 2)
    source, twin = mq.calibrate(quantize(net), x), quantize(net).to("meta")
    twin.load_state_dict(source.state_dict(), assign=True)
    assert_same_state(mq.state_dict(twin), mq.state_dict(source))
    np.testing.assert_array_equal(mq.predict(twin, x), mq.predict(source, x))


def test_batch_norm_takes_a_single_sample():
    norm = nn.BatchNorm(2)
    assert mq.to_numpy(norm(np.array([[3.0, 5.0]]))).tolist() == [[0, 0]]
    assert mq.state_dict(norm)["running_var"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("call", "phrases"),
    [
        (lambda t: nn.Sequential(small_net())(t(2, 1, 8, 8)), ["In '0.0'", "(2, 1, 8, 8)", "Channels come last"]),
        (lambda t: nn.Conv2d(1, 1, 3)(t(8, 8, 1)), ["(batch, height, width, channels)", "(8, 8, 1)"]),
        (lambda t: nn.Conv2d(1, 1, 3)(t(1, 2, 2, 1)), ["(3, 3)", "(1, 2, 2, 1)"]),
        (lambda t: nn.BatchNorm(3)(t(2, 1)), ["3 features", "(2, 1)"]),
        (lambda t: nn.Conv2d(4, 6, 1, groups=4), ["groups=4", "out_channels=6"]),
        (lambda t: nn.Conv2d(1, 1, 1, padding="full"), ["'full'", "'same'"]),
        (lambda t: nn.Embedding(3, 2)(np.array([1, 3])), ["3 rows", "index 3"]),
        (lambda t: nn.Quantizer("int8/channel", channels=3)(t(2, 4)), ["3 channels", "(2, 4)"]),
        (lambda t: ops.mse(t(4, 1), t(4)), ["(4, 1)", "(4,)"]),
        (lambda t: ops.concat([t(2, 3), t(3, 3)]), ["(2, 3)", "(3, 3)"]),
        (lambda t: ops.matmul(t(2, 3), t(2, 3)), ["(2, 3)", "rows"]),
        (lambda t: ops.reshape(t(2, 3), (4, -1)), ["(2, 3)", "(4, -1)"]),
        (lambda t: ops.sum(t(2, 3), axis=2), ["axis=2"]),
        (lambda t: ops.cross_entropy(t(2, 3), np.array([0, 3])), ["Label 3", "3 classes"]),
        (lambda t: mq.quant.fake_quant(t(2), 0.0, 0, -1, 1), ["scale 0.0"]),
        (lambda t: mq.quant.fake_quant(t(2), 1.0, 5, -1, 1), ["zero_point 5"]),
        (lambda t: mq.quant.fake_quant(t(2, 3), np.ones(3), 0, -1, 1), ["axis="]),
        (lambda t: mq.quant.fake_quant_min_max(t(2), 2.0, 2.0), ["2..2"]),
    ],
)
def test_a_wrong_shape_or_value_is_named(call, phrases):
    with refused(ValueError, *phrases):
        call(lambda *shape: mq.tensor(random(*shape)))


def test_tied_buffers_stay_tied():
    def counter():
        return model(lambda self, x: self.assign("n", self.n + 1) or x, n=nn.Buffer(0.0))

    net = nn.Sequential(counter(), counter())
    net[1].n = net[0].n
    net(random(1))
    assert mq.state_dict(net) == {"0.n": 2}

    norm, drop = nn.BatchNorm(2), nn.Dropout()
    q = mq.quantize(nn.Sequential(nn.Linear(2, 2), norm, drop, nn.Linear(2, 2), norm, drop), example=random(1, 2))
    names = list(mq.state_dict(q))
    q(random(8, 2))
    assert list(mq.state_dict(q)) == names


@pytest.mark.trains
def test_assign_does_not_spoil_the_gradient_of_an_earlier_use():
    def forward(self, x):
        y = x * self.gain
        self.assign("gain", self.gain + 1)
        return ops.sum(y)

    assert mq.to_numpy(mq.value_and_grad(model(forward, gain=nn.Buffer([2.0])))([1.0])[1][0]) == 2


@pytest.mark.trains
def test_an_error_while_differentiating_leaves_the_framework_as_it_was():
    def fails(x):
        raise KeyError(layer(x).shape)

    layer, x = nn.Linear(2, 2), mq.tensor(np.ones((1, 2)))
    for wrt in (None, layer, None):
        with pytest.raises(KeyError):
            mq.value_and_grad(fails, wrt)(x)
    assert selection.part("exact").records_gradients() == (mq.backend() == "torch")  # torch always records
    assert mq.to_numpy(x[0]).tolist() == [1, 1]
