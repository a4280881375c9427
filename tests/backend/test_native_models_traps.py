"""Native models that do what a check on the example would not show."""

import warnings

import native_layers
import numpy as np
import pytest
from helpers import assert_same_state, random, refused
from native_layers import framework, is_keras_before

import multiquant as mq

on_torch = pytest.mark.only("torch")


def torch_net(forward, **members):
    import torch

    made = type("Net", (torch.nn.Module,), {"forward": forward})()
    for name, member in ({"fc": torch.nn.Linear(4, 4), "mean": torch.nn.Buffer(torch.ones(4))} | members).items():
        setattr(made, name, member)
    return made


def masks_its_weight(self, x):
    self.fc.weight.data *= self.mean
    return self.fc(x)


def clamps_in_training(self, x):
    if self.training:
        self.fc.weight.data = self.fc.weight.data.clamp(-9, 9)
    return self.fc(x)


@on_torch
@pytest.mark.parametrize("forward", [masks_its_weight, clamps_in_training])
def test_a_model_that_writes_its_weight_is_refused_and_keeps_it(forward):
    net = torch_net(forward)
    before = mq.state_dict(net)
    with refused(ValueError, "changes its variable 'fc.weight'"):
        mq.trace(net, random(1, 4))
    assert_same_state(mq.state_dict(net), before)


@pytest.mark.only("tensorflow", "mindspore")
def test_a_model_that_assigns_its_weight_keeps_it():
    mq.tensor(0)
    if mq.backend() == "tensorflow":
        import keras

        def call(self, x):
            self.fc.kernel.assign(self.fc.kernel * 1.0)
            return self.fc(x)

        net = type("Net", (keras.Model,), {"call": call})()
        net.fc = keras.layers.Dense(4)
        net.fc.build((None, 4))
    else:
        from mindspore import nn

        def construct(self, x):
            self.fc.weight.set_data(self.fc.weight * 1.0)
            return self.fc(x)

        net = type("Net", (nn.Cell,), {"construct": construct})()
        net.fc = nn.Dense(4, 4)
    before = mq.state_dict(net)
    with refused(ValueError, "changes its variable"):
        mq.trace(net, random(1, 4))
    assert_same_state(mq.state_dict(net), before)


@on_torch
def test_buffers_and_caches_keep_no_stand_ins():
    def forward(self, x):
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * x.mean((0, 1)).detach()
        self.cache[x.shape[1]] = self.fc.bias * 2
        return self.fc(x) - self.mean

    net = torch_net(forward, cache={})
    with pytest.warns(UserWarning, match="only in training mode"):
        mq.trace(net, random(1, 3, 4))
    assert (net.mean.tolist(), list(net.cache)) == ([1] * 4, [3])


@on_torch
def test_a_size_is_free_only_where_the_graph_is_right():
    import torch
    from torch import nn

    def resized(self, x):
        return nn.functional.interpolate(self.conv(x), size=x.shape[2:])

    pools = nn.Sequential(nn.Conv2d(2, 2, 1), nn.MaxPool2d(2), nn.AvgPool2d(2, ceil_mode=True), nn.AdaptiveAvgPool2d(1))
    for net, size in ((torch_net(resized, conv=nn.Conv2d(2, 2, 3, 2, 1)), 9), (pools, 8)):
        traced, x = mq.trace(net, random(1, 2, 8, 8)), random(1, 2, size, size, seed=1)
        np.testing.assert_allclose(mq.predict(traced, x), net(torch.tensor(x)).detach(), atol=1e-5)
    with refused(ValueError, "(None, 2, 8, 8)"):
        mq.predict(traced, random(1, 2, 10, 10))


@on_torch
def test_a_write_through_a_view_reaches_the_tensor():
    import torch

    def forward(self, x, mask):
        h = self.fc(x)
        h.transpose(1, 2).masked_fill_(mask[:, None] == 0, 0.0)
        return h.sum(1)

    net, x, mask = torch_net(forward), random(1, 3, 4), np.array([[1, 0, 1]])
    found = mq.predict(mq.trace(net, (x, np.ones_like(mask))), (x, mask))
    np.testing.assert_allclose(found, net(torch.tensor(x), torch.tensor(mask)).detach(), atol=1e-6)


@on_torch
def test_a_query_that_sees_no_key_gets_zeros():
    import torch

    def forward(self, x, mask):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, mask[:, None] & mask[:, :, None])

    net, x, mask = torch_net(forward), random(1, 3, 4), np.array([[True, True, False]])
    expected = net(torch.tensor(x), torch.tensor(mask))
    np.testing.assert_allclose(mq.predict(mq.trace(net, (x, np.ones_like(mask))), (x, mask)), expected, atol=1e-6)


@on_torch
def test_what_changes_training_gets_a_warning():
    import torch

    def forward(self, x):
        with torch.no_grad():
            x = self.fc(x)
        if self.training and torch.rand(()) < 0:
            return x
        return torch.nn.functional.dropout2d(x, 0.5, self.training)

    with pytest.warns(UserWarning, match="whole channels.*random draws.*no_grad"):
        mq.trace(torch_net(forward), random(1, 2, 2, 4))


@pytest.mark.only("tensorflow")
def test_a_keras_base_called_with_training_false_stays_in_inference():
    mq.tensor(0)
    import keras

    if is_keras_before("3.16"):
        pytest.skip("Keras itself trains such a base before 3.16")
    base = keras.Sequential([keras.layers.BatchNormalization(name="norm"), keras.layers.Dropout(0.5)], name="base")
    start = keras.Input((4,))
    net = keras.Model(start, keras.layers.Dense(2)(base(start, training=False)))
    traced, x = mq.trace(net, random(1, 4)).train(), random(8, 4) + 3
    np.testing.assert_allclose(mq.to_numpy(traced(x)), net(x, training=True), atol=1e-5)
    assert not mq.state_dict(traced)["base.norm.moving_mean"].any()


@pytest.mark.only("tensorflow")
def test_keras_losses_get_their_labels_first():
    mq.tensor(0)
    import keras

    net, x, y = (
        keras.Sequential([keras.Input((1,)), keras.layers.Identity()]),
        np.array([[0.2], [0.9]]),
        np.ones((2, 1)),
    )
    for loss in (keras.losses.BinaryCrossentropy(), keras.losses.binary_crossentropy):
        assert mq.evaluate(net, (x, y), loss=loss)["loss"] == pytest.approx(-np.log(x).mean(), rel=1e-5)


@pytest.mark.only("tensorflow")
def test_a_suggested_override_leaves_a_keras_layer_s_softmax_alone():
    mq.tensor(0)
    import keras

    net, x = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4, "softmax", name="head")]), 5 * random(64, 8)
    q = mq.calibrate(mq.quantize(net, mq.Config(activations="uint3"), example=x), x)
    overrides = mq.compare(net, q, x).overrides
    assert overrides["head"] == {"activations": "uint8/minmax"}
    q = mq.calibrate(mq.quantize(net, mq.Config(activations="uint3", overrides=overrides), example=x), x)
    assert mq.export(q, "net.tflite", io="int8").outputs[0].scale == 1 / 256


@pytest.mark.only("tensorflow")
def test_our_layers_take_the_mode_that_a_keras_model_passes_on():
    class Net(framework().Model):
        def __init__(self, holds):
            super().__init__()
            self.norm, self.holds = mq.nn.BatchNorm(4), holds

        def call(self, x, training=None):
            return self.norm(x, training=False if self.holds else training)

    x = random(8, 4) + 3
    with warnings.catch_warnings(action="error"):
        traced = mq.trace(Net(False), x[:1]).train()
    np.testing.assert_allclose(mq.to_numpy(traced(x)), (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5), atol=1e-4)
    with pytest.warns(UserWarning, match="training=False.*mq.freeze"):
        mq.trace(Net(True), x[:1])


@pytest.mark.only("torch", "mindspore")
def test_the_dropout_of_a_constant_keeps_no_mask_from_training():
    f = native_layers.framework()
    ones = (f.ones if mq.backend() == "torch" else f.ops.ones)((1, 1))
    drop = f.nn.Dropout(p=0.001)  # so that every run draws the same mask, and the check on the example passes
    net = native_layers.subclassed(lambda self, x: x * self.drop(ones), drop=drop)
    with pytest.warns(UserWarning, match="only in training mode"):
        graph = mq.trace(net, random(2, 3))
    np.testing.assert_array_equal(mq.predict(graph, random(2, 3)), random(2, 3))


@pytest.mark.trains
@pytest.mark.parametrize(("shape", "is_read"), [((), True), ((), False), ((1,), True)])
def test_a_scalar_buffer_that_becomes_a_number_gets_a_warning(shape, is_read):
    f, value = native_layers.framework(), np.full(shape, 4, np.float32)
    net = native_layers.subclassed(lambda self, x: x / (self.size + 1) if is_read else x / 5)
    if mq.backend() == "torch":
        net.register_buffer("size", f.tensor(value))
    elif mq.backend() == "mindspore":
        net.size = f.Parameter(f.Tensor(value), requires_grad=False)
    else:
        net.size = net.add_weight(shape=shape, initializer=f.initializers.Constant(4), trainable=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        graph = mq.trace(net, random(2, 3))
    assert any("scalar buffers" in str(item.message) for item in caught) == (is_read and not shape)
    np.testing.assert_allclose(mq.predict(graph, random(2, 3)), random(2, 3) / 5, rtol=1e-6)
    assert mq.state_dict(net)["size"] == 4


@on_torch
@pytest.mark.parametrize("seed", range(6))
def test_a_layer_that_is_skipped_at_random_gives_the_same_graph_whatever_is_drawn(seed):
    torch = native_layers.framework()
    torch.manual_seed(seed)
    net = native_layers.subclassed(lambda self, x: x + 1 if self.training and torch.rand([]) < 0.2 else x.relu())
    with pytest.warns(UserWarning, match="only in training mode"):
        graph = mq.trace(net, random(2, 3))
    np.testing.assert_array_equal(mq.predict(graph, random(5, 3)), np.maximum(random(5, 3), 0))


@pytest.mark.only("mindspore")
def test_a_gradient_that_data_stops_gets_a_warning():
    net = native_layers.subclassed(lambda self, x: self.fc(x) * self.fc.bias.data, fc=native_layers.dense(3, 2))
    if net.fc.bias.data is net.fc.bias:  # in older versions it stops nothing
        return
    with pytest.warns(UserWarning, match="stop of a gradient by .data"):
        mq.trace(net, random(2, 3))
    with warnings.catch_warnings(action="error", category=UserWarning):
        mq.trace(native_layers.framework().nn.PReLU(3), random(2, 3))


@on_torch
@pytest.mark.parametrize(
    "view",
    [
        lambda h: h.transpose(1, 2),
        lambda h: h.permute(0, 2, 1)[:, None],
        lambda h: h[:, :, :1],
        lambda h: h.view(-1, 6),  # these two are contiguous already, so the write does reach the tensor
        lambda h: h.transpose(1, 2).transpose(1, 2),
    ],
)
def test_a_write_to_a_contiguous_copy_stays_in_the_copy(view):
    def forward(self, x):
        h = x * 2
        return h, view(h).contiguous().clamp_(-3, 3)

    net, x = native_layers.subclassed(forward), 9 * random(4, 3, 2)
    graph = mq.trace(net, np.ones((2, 3, 2), np.float32))
    for found, expected in zip(mq.predict(graph, x), mq.predict(net, x), strict=True):
        np.testing.assert_array_equal(found, expected)


@on_torch
def test_adding_a_layer_to_the_graph_of_a_sequence_warns():
    layers = native_layers.framework().nn
    graph = mq.quantize(mq.trace(layers.Sequential(layers.Linear(3, 2)), random(2, 3)), example=random(2, 3))
    with pytest.warns(UserWarning, match="will not run 'softmax'"):
        graph.add_module("softmax", layers.Softmax(1))
