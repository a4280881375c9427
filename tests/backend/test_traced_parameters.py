"""However a native model reads a parameter, its graph reads that parameter and not a copy of its value."""

import numpy as np
import pytest
from helpers import ROOT, random, refused, with_state
from native_layers import dense, framework, subclassed

import multiquant as mq
from multiquant import nn, ops

pytestmark = pytest.mark.only("torch", "tensorflow", "mindspore")

W, X = np.float32([1.5, 0.5]), random(4, 2)
# Each use, and its slope by the parameter.
USES = {
    "w * x": (lambda w, x: w * x, lambda w, x: x),
    "x * w": (lambda w, x: x * w, lambda w, x: x),
    "w * 2": (lambda w, x: x + w * 2.0, lambda w, x: 2),
    "2 * w": (lambda w, x: x + 2.0 * w, lambda w, x: 2),
    "w - x": (lambda w, x: w - x, lambda w, x: 1),
    "1 - w": (lambda w, x: x + (1.0 - w), lambda w, x: -1),
    "w ** 2": (lambda w, x: x + w**2, lambda w, x: 2 * w),
    "w / 4": (lambda w, x: x + w / 4.0, lambda w, x: 0.25),
    "twice": (lambda w, x: w * (x + w), lambda w, x: x + 2 * w),
}


def using(function, values=W):
    holder = nn.Module()
    holder.w = nn.Parameter(values)
    return subclassed(lambda self, x: function(self.holder.w, x), holder=holder)


@pytest.mark.parametrize("name", USES)
def test_a_parameter_trains_and_loads(name):
    function, slope = USES[name]
    traced = mq.trace(using(function), X)
    _, gradients = mq.value_and_grad(lambda: ops.sum(traced(mq.tensor(X))), traced)()
    expected = np.broadcast_to(slope(W, X), X.shape).sum(0)
    np.testing.assert_allclose(mq.to_numpy(gradients["holder.w"]), expected, rtol=1e-5)
    mq.load_state_dict(traced, mq.state_dict(traced) | {"holder.w": 3 * W})
    np.testing.assert_allclose(mq.predict(traced, X), function(3 * W, X), rtol=1e-5)


@pytest.mark.only("tensorflow")
def test_variables_in_a_list_are_read():
    import tensorflow as tf

    traced = mq.trace(using(lambda w, x: x * tf.concat([w.value, w.value], 0)[1:3]), X)
    mq.load_state_dict(traced, {"holder.w": 3 * W})
    np.testing.assert_allclose(mq.predict(traced, X), X * 3 * W[::-1], rtol=1e-5)


@pytest.mark.only("tensorflow")
def test_the_scale_of_additive_attention_trains():
    import tensorflow as tf

    net, x = subclassed(lambda self, x: self.body([x, x]), body=framework().layers.AdditiveAttention()), random(2, 3, 4)
    traced = mq.trace(net, x)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(net(x) ** 2)
    _, gradients = mq.value_and_grad(lambda: ops.sum(traced(mq.tensor(x)) ** 2), traced)()
    np.testing.assert_allclose(gradients["body.scale"], tape.gradient(loss, net.body.scale), rtol=1e-3, atol=1e-5)


@pytest.mark.only("tensorflow")
def test_a_checkpoint_with_a_parameter_built_in_still_loads_into_the_model():
    path, net = ROOT / "tests/frozen/built-in-parameter.safetensors", using(USES["w * 2"][0], 5 * W)
    with pytest.warns(UserWarning, match="now has the file's nodes"):
        q = mq.load(path, into=mq.quantize(net, example=X))
    np.testing.assert_allclose(mq.predict(q, X), X + 2 * W, atol=0.03)
    fresh = mq.quantize(net, example=X)
    with pytest.warns(UserWarning, match="made variables constants"):
        mq.load_state_dict(fresh, mq.state_dict(q))
    np.testing.assert_allclose(mq.predict(mq.calibrate(fresh, X), X), X + 2 * W, atol=0.03)
    mq.copy_weights(mq.load(path), net)
    np.testing.assert_array_equal(mq.to_numpy(net.holder.w), W)


@pytest.mark.only("torch")
def test_a_parameter_that_is_read_unseen_is_named_and_keeps_its_value():
    net = using(lambda w, x: x * framework().from_numpy(view))
    view = net.holder.w.detach().numpy()
    with pytest.warns(UserWarning, match="'holder.w'.*neither train nor load"):
        mq.trace(net, X)
    np.testing.assert_array_equal(view, W)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_parameter_that_is_not_used_gives_no_warning():
    net = using(lambda w, x: x * 2.0)
    mq.trace(net, X)
    np.testing.assert_array_equal(mq.to_numpy(net.holder.w), W)


def buffered(function, values):
    net = subclassed(lambda self, x: function(self.held, x))
    net.register_buffer("held", mq.tensor(values))
    return net


@pytest.mark.only("torch", "mindspore")
def test_a_registered_buffer_is_saved_and_loaded(tmp_path):
    saved, other = (buffered(lambda held, x: x * held, values) for values in (W, 3 * W))
    mq.save(saved, tmp_path / "net.safetensors")
    mq.load(tmp_path / "net.safetensors", into=other)
    np.testing.assert_array_equal(mq.predict(other, X), X * W)
    mq.load_state_dict(other, {"held": 2 * W})
    np.testing.assert_array_equal(mq.predict(other, X), X * 2 * W)


@pytest.mark.only("mindspore")
def test_state_from_before_registered_buffers_were_saved_still_loads():
    net = buffered(lambda held, x: x * held, W)
    with pytest.warns(UserWarning, match="lacks the buffers 'held'"):
        mq.load_state_dict(net, {})
    np.testing.assert_array_equal(mq.predict(net, X), X * W)


BUILT_IN = {
    "an order": (lambda held, x: x[:, held.argsort()], [0, 1], [1, 0]),
    "a shift": (lambda held, x: x.roll(int(held[0]), -1) + x, [1], [2]),
    "a slice": (lambda held, x: x[:, int(held[0]) :][:, :1], [0], [1]),
}


@pytest.mark.only("torch")
@pytest.mark.parametrize("name", BUILT_IN)
def test_weights_are_not_copied_past_a_buffer_that_became_an_argument(name):
    function, first, second = BUILT_IN[name]
    traced = mq.trace(buffered(function, first), X)
    mq.copy_weights(buffered(function, first), traced)
    with refused(ValueError, "'held'", "anew"):
        mq.copy_weights(buffered(function, second), traced)


@pytest.mark.only("mindspore")
def test_weights_are_not_copied_past_another_registered_buffer():
    traced = mq.trace(buffered(lambda held, x: x * held, W), X)
    mq.copy_weights(buffered(lambda held, x: x * held, W), traced)
    with refused(ValueError, "'held'", "anew"):
        mq.copy_weights(buffered(lambda held, x: x * held, 3 * W), traced)


@pytest.mark.only("torch", "mindspore")
def test_a_model_with_registered_buffers_of_any_kind_trains_and_loads():
    net = subclassed(lambda self, x: self.body(x) @ self.turned, body=dense(2, 2))
    net.register_buffer("wide", mq.tensor(W, "float64") if mq.backend() == "mindspore" else None)
    net.register_buffer("turned", mq.tensor(np.float32([[1, 2], [0, 1]])).T)
    losses = [np.square(mq.predict(net, X)).mean()]
    mq.fit(net, (X, 0 * X), loss=ops.mse, epochs=3)
    assert np.square(mq.predict(net, X)).mean() < losses[0]
    mq.load_state_dict(net, mq.state_dict(net) | {"turned": np.float32([[0, 3], [0, 0]])})
    np.testing.assert_allclose(mq.predict(net, X), mq.predict(net.body, X) @ [[0, 3], [0, 0]], rtol=1e-5)


@pytest.mark.only("torch")
def test_weights_are_copied_into_attention_with_dropout_beside_a_buffer():
    body = framework().nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    net, x = subclassed(lambda self, x: self.body(x + self.table), body=body), random(2, 3, 4)
    net.register_buffer("table", mq.tensor(random(3, 4)))
    np.testing.assert_allclose(mq.predict(mq.copy_weights(net, mq.trace(net, x)), x), mq.predict(net, x), atol=1e-5)


@pytest.mark.only("torch")
def test_tracing_leaves_an_unread_parameter_as_it_was():
    torch = framework()
    with torch.inference_mode():
        read_only = using(lambda w, x: x * 2.0)
    mq.trace(read_only, X)
    net = using(lambda w, x: x * 2.0)
    loss = net.holder.w.square().sum()
    mq.trace(net, X)
    loss.backward()
    np.testing.assert_array_equal(net.holder.w.grad, 2 * W)


@pytest.mark.only("torch")
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_single_number_from_a_buffer_is_named_and_a_slice_or_a_mask_is_not():
    with pytest.warns(UserWarning, match="single numbers from buffers.*'held'"):
        mq.trace(buffered(lambda held, x: (x - held[0]) / held[1], W), X)
    traced, other = (mq.trace(buffered(lambda held, x: x - held[:1], values), X) for values in (W, 3 * W))
    mq.load_state_dict(traced, mq.state_dict(other))
    np.testing.assert_array_equal(mq.predict(traced, X), X - 3 * W[0])
    mq.trace(buffered(lambda held, x: x.masked_fill(held == 0, 0.0), np.float32([1, 0])), X)


def test_a_constant_from_statistics_is_named_and_not_left_stale():
    def forward(self, x):
        return self.norm(x) + x * (self.norm.running_var + 1.0)

    net, other = (subclassed(forward, norm=nn.BatchNorm(2)) for _ in range(2))
    with pytest.warns(UserWarning, match="computes from BatchNorm's statistics"):
        traced = mq.trace(net, X)
    mq.copy_weights(other, traced)
    with refused(ValueError, "'norm.running_var'", "anew"):
        mq.copy_weights(with_state(other, {"norm.running_var": 4.0}), traced)


@pytest.mark.only("torch", "tensorflow")
def test_variables_that_the_framework_does_not_track_as_they_are_used_are_named():
    net = using(lambda w, x: x * w)
    if mq.backend() == "torch":
        net.twin = framework().nn.Parameter(net.holder.w.data)
    else:
        import tensorflow as tf

        net.plain = tf.Variable(W)
    with pytest.warns(UserWarning, match="the memory that .* share|a plain tf.Variable"):
        mq.trace(net, X)


def test_a_model_reads_the_weight_of_our_layer_after_calling_it():
    net = subclassed(
        lambda self, x: ops.matmul(self.body(x), ops.transpose(self.body.weight, (1, 0))), body=nn.Linear(2, 3)
    )
    weight, bias = mq.state_dict(net)["body.weight"], mq.state_dict(net)["body.bias"]
    np.testing.assert_allclose(mq.predict(mq.trace(net, X), X), (X @ weight + bias) @ weight.T, atol=1e-5)
