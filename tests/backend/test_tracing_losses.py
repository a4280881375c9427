"""What a graph cannot keep of a model is named in a warning or refused, and a model that loses nothing gets neither."""

import dataclasses
import warnings

import numpy as np
import pytest
from helpers import calibrated, native, random, refused
from native_layers import dense, framework, sequential, subclassed

import multiquant as mq
from multiquant import nn, ops
from multiquant.conformance.graphs import Lambda
from multiquant.passes import placement
from multiquant.passes.unseen_keys import without_zeroing

on_frameworks = pytest.mark.only("torch", "tensorflow", "mindspore")
with_hooks = pytest.mark.only("torch", "mindspore")
X = random(2, 4)


def written(function):
    return Lambda(function) if mq.backend() == "numpy" else native(function)


def quietly(net, example):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return mq.trace(net, example)


BRANCHES = {
    "above": (lambda x: x.shape[0] > 16, 17),
    "far above": (lambda x: x.shape[0] >= 5000, 5000),
    "below": (lambda x: x.shape[0] < 2, 1),
    "equal": (lambda x: x.shape[0] == 32, 32),
    "multiple": (lambda x: x.shape[0] % 7 == 0, 7),
    "area": (lambda x: x.shape[0] * x.shape[1] > 40, 11),
    "len one": (lambda x: len(x) == 1, 1),
    "len above": (lambda x: len(x) > 100, 1024),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_on_the_batch_size_is_named(name):
    condition, batch = BRANCHES[name]
    with pytest.warns(UserWarning, match=f"other operations on a batch of {batch},.*quantize_layers"):
        mq.trace(written(lambda x: x * 2.0 if condition(x) else x * 3.0), X)


@with_hooks
@pytest.mark.parametrize("mode", [False, True])
def test_a_branch_on_the_batch_size_in_one_mode_is_named(mode):
    net = subclassed(lambda self, x: x * 2.0 if self.training == mode and x.shape[0] > 16 else x * 3.0)
    with pytest.warns(UserWarning, match="batch of 17,"):
        mq.trace(net, X)


def test_a_branch_at_a_batch_too_large_to_try_is_named():
    with pytest.warns(UserWarning, match="may run other operations near a batch of 9000"):
        mq.trace(written(lambda x: x * 2.0 if x.shape[0] > 9000 else x * 3.0), random(1, 4096))


def test_a_branch_on_the_batch_size_that_only_moves_values_is_named():
    with pytest.warns(UserWarning, match="batch of 9,"):
        mq.trace(written(lambda x: x[:, 1:] if x.shape[0] > 8 else x[:, :-1]), X)


@with_hooks
def test_batch_norm_on_parts_of_the_batch_is_named():
    f = framework()
    join = f.cat if mq.backend() == "torch" else f.ops.cat
    net = subclassed(lambda self, x: join([self.norm(part) for part in x.split(16)]), norm=f.nn.BatchNorm1d(4))
    with pytest.warns(UserWarning, match="batch of 17,"):
        mq.trace(net, X)


def test_reading_the_batch_size_is_no_dependence():
    reshape = (ops if mq.backend() == "numpy" else framework() if mq.backend() == "torch" else framework().ops).reshape

    def forward(x):
        assert x.shape[0] < 500
        return reshape(x, (len(x), 2, 2)) * 2.0

    x = random(9, 4)
    np.testing.assert_array_equal(mq.predict(quietly(written(forward), X), x), x.reshape(9, 2, 2) * 2)


@with_hooks
def test_a_broadcast_is_no_dependence_on_the_batch_size():
    def forward(self, x):
        rows = x[:, None].broadcast_to((x.shape[0], 3, 4))
        return rows.sum(1) + (self.layer.bias[None].broadcast_to((x.shape[0], 4)) + self.layer.bias).exp()

    net = subclassed(forward, layer=dense(4, 4))
    np.testing.assert_allclose(mq.predict(quietly(net, X), X[:1]), mq.predict(net, X[:1]), atol=1e-5)


@with_hooks
def test_a_squeeze_is_no_dependence_on_the_batch_size():
    np.testing.assert_array_equal(mq.predict(quietly(native(lambda x: x[:, None].squeeze() * 2.0), X), X), X * 2)


@on_frameworks
@pytest.mark.parametrize("limit", [1000, 2048])
def test_a_crop_before_a_maximum_is_kept_or_limits_the_size(limit):
    largest = framework().ops.max if mq.backend() == "tensorflow" else lambda x, axis: x.amax(axis)
    traced = mq.trace(native(lambda x: largest(x[:, :limit], 1)), random(1, 8, 3))
    x = random(1, limit + 200, 3)
    x[:, limit:] = 50
    np.testing.assert_array_equal(mq.predict(traced, x[:, :limit]), x[:, :limit].max(1))
    try:
        np.testing.assert_array_equal(mq.predict(traced, x), x[:, :limit].max(1))
    except ValueError as error:  # some versions of torch do not report a slice that takes everything
        assert mq.backend() == "torch" and str(limit) in str(error)


@pytest.mark.only("tensorflow")
def test_a_keras_mask_on_an_output_is_named():
    layers, ids = framework().layers, np.array([[1, 2, 0], [3, 0, 0]])
    with pytest.warns(UserWarning, match="Keras mask of its output.*sample_weight"):
        mq.trace(sequential(layers.Embedding(5, 4, mask_zero=True), layers.Dense(3)), ids)
    quietly(sequential(layers.Embedding(5, 4), layers.Dense(3)), ids)


@pytest.mark.only("tensorflow")
def test_the_order_of_a_keras_dict_of_inputs_is_named():
    f = framework()
    z, a = f.Input((4,), name="z"), f.Input((4,), name="a")
    with pytest.warns(UserWarning, match="sorted by key: 'a'.* 'z'"):
        traced = mq.trace(f.Model({"z": z, "a": a}, z - a), (X, X))
    np.testing.assert_array_equal(mq.predict(traced, (X, 3 * X)), 3 * X - X)
    quietly(f.Model({"a": a, "z": z}, z - a), (X, X))


def test_an_overridden_train_of_a_neutral_model_is_named():
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            return super().train(False)

    with pytest.warns(UserWarning, match=r"overridden train\(\).*mq.freeze.*'Frozen'"):
        mq.trace(Frozen(nn.BatchNorm(4)), X)


@with_hooks
def test_an_overridden_mode_method_of_a_native_part_is_named():
    name = "train" if mq.backend() == "torch" else "set_train"
    frozen = type("Frozen", (framework().nn.BatchNorm1d,), {name: lambda self, mode=True: self})(4)
    with pytest.warns(UserWarning, match=rf"overridden {name}\(\).*mq.freeze.*'1'"):
        mq.trace(sequential(dense(4, 4), frozen), X)


@pytest.mark.only("tensorflow")
def test_a_keras_models_own_train_method_sets_no_mode():
    net = native(lambda x: x * 2.0)
    type(net).train = lambda self, data: None
    quietly(net, X)


@with_hooks
@pytest.mark.parametrize("make", [dense, nn.Linear])
def test_a_gradient_hook_is_named(make):
    layer = make(4, 4)
    quietly(layer, X)
    layer.weight.register_hook(lambda gradient: gradient * 0)
    with pytest.warns(UserWarning, match="a gradient hook"):
        mq.trace(layer, X)


@with_hooks
@pytest.mark.parametrize("is_traced", [False, True])
def test_a_hook_on_a_neutral_or_graph_model_is_named(is_traced):
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    net = mq.trace(net, X) if is_traced else net
    handle = getattr(net, "1").register_forward_hook(lambda module, args, y: -y)
    with pytest.warns(UserWarning, match="a hook.*register again.*'1'"):
        mq.quantize(net, example=X)
    handle.remove()
    quietly(net, X)


def around_a_layer(context):
    def forward(self, x):
        with context(self):
            hidden = self.body(x)
        return self.head(hidden)

    return subclassed(forward, body=dense(4, 4), head=dense(4, 2))


@with_hooks
def test_switching_gradients_off_is_named():
    f = framework()
    if mq.backend() == "torch":
        contexts = [lambda _: f.no_grad(), lambda _: f.set_grad_enabled(False), lambda _: f.inference_mode()]
    else:
        contexts = [lambda _: f._no_grad()]
    for context in contexts:
        with pytest.warns(UserWarning, match="no_grad.*mq.freeze"):
            mq.trace(around_a_layer(context), X)


@with_hooks
@pytest.mark.parametrize("kind", ["an op", "a layer", "a quantizer", "a floor at 0"])
def test_switching_gradients_off_is_named_around_a_single(kind):
    f = framework()
    bodies = {"an op": mq.ops.relu, "a layer": mq.nn.Linear(4, 4), "a quantizer": mq.nn.Quantizer("int8/fixed(-4,4)")}

    def forward(self, x):
        hidden = self.head(x)
        with f.no_grad() if mq.backend() == "torch" else f._no_grad():
            return self.body(hidden)

    floor = (lambda x: x.clamp_min_(0)) if mq.backend() == "torch" else (lambda x: x.clamp(0))
    with pytest.warns(UserWarning, match="no_grad.*mq.freeze"):
        mq.trace(subclassed(forward, head=dense(4, 4), body=bodies.get(kind, floor)), X)


@pytest.mark.only("torch", "tensorflow")
def test_a_custom_gradient_is_named():
    if mq.backend() == "torch":

        class Rounding(framework().autograd.Function):
            forward, backward = staticmethod(lambda ctx, x: x.round()), staticmethod(lambda ctx, slope: slope)

        functions = [Rounding.apply]
    else:
        import tensorflow as tf

        def rounding(x):
            return tf.round(x), lambda slope=None, upstream=None: upstream if slope is None else slope

        functions = [
            tf.grad_pass_through(tf.round),
            tf.custom_gradient(rounding),
            framework().ops.custom_gradient(rounding),
        ]
        quietly(native(tf.recompute_grad(tf.tanh)), X)
    for function in functions:
        with pytest.warns(UserWarning, match="custom gradient.*straight_through"):
            mq.trace(native(function), X)


@pytest.mark.only("torch")
def test_gradients_that_flow_in_training_are_no_loss():
    from torch.utils.checkpoint import checkpoint

    f = framework()
    net = around_a_layer(lambda self: f.set_grad_enabled(self.training))
    for outside in (f.enable_grad, f.no_grad, f.inference_mode):
        with outside():
            quietly(net, X)
    for reentrant in (False, True):

        def forward(self, x, reentrant=reentrant):
            return checkpoint(self.body, x, use_reentrant=reentrant) if self.training else self.body(x)

        quietly(subclassed(forward, body=dense(4, 4)), X)


@with_hooks
def test_a_hook_on_the_gradient_of_an_activation_is_named():
    guards = [lambda self, hidden: self.training]
    if mq.backend() == "torch":
        guards += [lambda self, hidden: hidden.requires_grad, lambda self, hidden: framework().is_grad_enabled()]
    else:
        guards += [lambda self, hidden: True]

    def forward(self, x):
        hidden = self.body(x)
        if self.guard(self, hidden):
            hidden.register_hook(lambda gradient: -gradient)
        return hidden * 2.0

    for guard in guards:
        with pytest.warns(UserWarning, match="hook on the gradient of a tensor.*quantize_layers"):
            mq.trace(subclassed(forward, body=dense(4, 4), guard=guard), X)


@pytest.mark.only("torch")
def test_the_dropout_of_a_stacked_recurrent_layer_is_named():
    def net(rate):
        layer = framework().nn.RNN(3, 4, 2, dropout=rate, batch_first=True)
        return subclassed(lambda self, x: self.layer(x)[0], layer=layer)

    with pytest.warns(UserWarning, match="dropout between stacked layers.*'layer'.*quantize_layers"):
        mq.trace(net(0.5), random(2, 2, 3))
    quietly(net(0.0), random(2, 2, 3))


@on_frameworks
def test_a_layer_that_initializes_itself_from_the_example_is_named():
    calls = []

    def forward(self, x):
        if not calls:
            calls.append(True)
            bias, start = self.layer.bias, -x[0]
            if mq.backend() == "torch":
                bias.data.copy_(start)
            else:
                (bias.assign if mq.backend() == "tensorflow" else bias.set_data)(start)
        return self.layer(x)

    net = subclassed(forward, layer=dense(4, 4))
    net.built = True  # or Keras would first call it without values
    with pytest.warns(UserWarning, match="changed its own 'layer.bias'.*real batch"):
        mq.trace(net, X)
    quietly(net, X)


@pytest.mark.only("mindspore")
def test_an_lstm_with_lengths_is_refused_by_name():
    net = subclassed(lambda self, x, n: self.lstm(x, None, n)[0], lstm=framework().nn.LSTM(3, 4, batch_first=True))
    with refused(ValueError, "'lstm'", "seq_length", "quantize_layers"):
        mq.trace(net, (random(2, 5, 3), np.array([5, 3], np.int32)))


class Masked(nn.Module):
    def __init__(self, padding):
        super().__init__()
        self.scores, self.padding = nn.Linear(4, 6), padding

    def forward(self, x, mask):
        return ops.softmax(self.scores(x) + self.padding(mask) * -1e4)


# How a model finds the padding, and the mask's values for a token and for padding.
MASKS = {
    "ones": (lambda mask: 1.0 - mask, 1, 0),
    "zeros": (lambda mask: mask, 0, 1),
    "scaled": (lambda mask: ops.reshape((1.0 - mask) * 2.0, (-1, 6)), 1, 0),
}


@pytest.mark.parametrize("name", MASKS)
def test_an_additive_mask_works_after_calibration_without_padding(name):
    padding, token, pad = MASKS[name]
    net, x, mask = Masked(padding), random(64, 4), np.full((64, 6), token, np.float32)
    q = calibrated(net, (x, mask))
    mask[:, 4:] = pad
    weights = np.exp(mq.predict(net.scores, x)) * (mask == token)
    np.testing.assert_allclose(mq.predict(q, (x, mask)), weights / weights.sum(1, keepdims=True), atol=0.02)


@pytest.mark.usefixtures("unrecognized")
def test_a_checkpoint_with_a_quantized_mask_still_loads(tmp_path, monkeypatch):
    net, inputs = Masked(MASKS["ones"][0]), (random(64, 4), (random(64, 6) > -1).astype(np.float32))
    with monkeypatch.context() as patch:
        patch.setattr(placement, "mask_factors", lambda graph, products: set())  # as release 0.1.0 placed them
        old = calibrated(net, inputs)
    mq.save(old, tmp_path / "old.safetensors")
    q = mq.quantize(net, example=inputs)
    assert mq.state_dict(q).keys() < mq.state_dict(old).keys()
    with pytest.warns(UserWarning, match="quantizer"):
        mq.load_state_dict(q, mq.state_dict(old))
    with pytest.warns(UserWarning, match="quantizers"):
        mq.load(tmp_path / "old.safetensors", into=q)
    np.testing.assert_array_equal(mq.predict(q, inputs), mq.predict(old, inputs))


@pytest.mark.only("torch")
@pytest.mark.usefixtures("unrecognized")
def test_hooks_work_after_loading_attention_that_does_not_zero_unseen_keys(tmp_path):
    attend = framework().nn.functional.scaled_dot_product_attention
    attention = subclassed(lambda self, x, keys: attend(x, x, x, attn_mask=keys[:, None]))
    net = subclassed(lambda self, x, keys: self.out(self.attention(x, keys)), attention=attention, out=dense(4, 4))
    inputs = random(8, 5, 4), np.arange(5) < np.full((8, 1), 3)
    q = calibrated(net, inputs)
    data = q._as_data()
    older = dataclasses.replace(without_zeroing(data.graph), boundaries=())
    mq.save(type(q)(dataclasses.replace(data, graph=older)), tmp_path / "old.safetensors")
    with pytest.warns(UserWarning, match="quantizers"):
        mq.load(tmp_path / "old.safetensors", into=q)
    seen = []
    q.attention.register_forward_hook(lambda module, args, y: seen.append(mq.to_numpy(y)))
    q.out.register_forward_pre_hook(lambda module, args: seen.append(mq.to_numpy(args[0])))
    mq.predict(q, inputs)
    np.testing.assert_array_equal(seen[0], seen[1])
    np.testing.assert_allclose(seen[0], mq.predict(attention, inputs), atol=0.1)
