import collections
import copy
import warnings

import numpy as np
import pytest
from helpers import assert_same_state, few_digits, model, random, refused

import multiquant as mq
from multiquant import nn, ops
from multiquant.compat import contrib_quantize as contrib
from multiquant.compat import tensorlayer as tl

FAMILIES = ["Binary", "Ternary", "Dorefa", "Quan"]
CONVOLUTIONS = [f"{family}Conv2d" for family in FAMILIES] + ["QuanConv2dWithBN"]
DENSE = [f"{family}Dense" for family in FAMILIES] + ["QuanDenseWithBN"]


@pytest.mark.trains
@pytest.mark.parametrize("name", CONVOLUTIONS + DENSE)
def test_every_layer_builds_lazily_gets_gradients_and_loads(name):
    def build():
        return getattr(tl, name)(**{"n_filter" if "Conv" in name else "n_units": 2}, act="tanh")

    layer, x = build(), random(8, 4, 4, 3) if "Conv" in name else random(8, 3)
    _, grads = mq.value_and_grad(lambda: ops.mse(layer(x), random(*x.shape[:-1], 2, seed=1)), layer)()
    assert list(grads) == (["weight", "gamma", "beta"] if "BN" in name else ["weight", "bias"])
    assert all(np.isfinite(grad).all() and grad.any() for grad in map(mq.to_numpy, grads.values()))
    before = mq.to_numpy(layer.W)
    assert np.abs(before).max() <= (0.04 if "Conv" in name else 0.1)
    mq.optim.SGD(layer, 0.1).step(grads)
    assert (mq.to_numpy(layer.W) != before).any()
    mq.save(layer, "layer")
    for twin in (mq.load("layer", into=build()), copy.deepcopy(layer)):
        np.testing.assert_array_equal(mq.predict(twin, x), mq.predict(layer, x))
        assert_same_state(mq.state_dict(twin), mq.state_dict(layer))


@pytest.mark.trains
def test_a_binary_net_trains_with_fit_and_can_be_traced():
    x, y = few_digits(256)
    net = nn.Sequential(
        tl.BinaryConv2d(8, strides=2), nn.BatchNorm(8), tl.Sign(), nn.Flatten(), tl.BinaryDense(10), tl.Scale()
    )
    assert mq.fit(net, (x, y), epochs=6, batch_size=32, lr=0.01)["accuracy"][-1] > 0.8
    np.testing.assert_array_equal(mq.predict(mq.trace(net, x), x), mq.predict(net, x))


def test_batch_norm_layers_fold_their_moving_statistics_in_eval():
    layer = tl.QuanDenseWithBN(1, bitW=32, bitA=32, W_init=np.ones, gamma_init=lambda _: 2, beta_init=np.ones)
    np.testing.assert_allclose(mq.predict(layer, np.float32([[1, 3]])), [[1 + 2 * (4 - 1)]], rtol=1e-4)
    assert mq.state_dict(layer)["moving_mean"] == 1


@pytest.mark.parametrize(
    ("act", "expected"),
    [("relu6", [0, 6]), ("leaky_relu", [-0.4, 7]), ("softplus", np.log1p(np.exp([-2, 7]))), (ops.abs, [2, 7])],
)
def test_an_activation_may_be_given_by_name(act, expected):
    layer = tl.BinaryDense(1, act, W_init=np.ones)
    np.testing.assert_allclose(mq.predict(layer, np.float32([[-2], [7]]))[:, 0], expected, rtol=1e-5)


def test_bad_arguments_are_named():
    with refused(ValueError, "use_gemm=True"):
        tl.BinaryDense(use_gemm=True)
    with refused(ValueError, "'swish'", "relu6"):
        tl.QuanDense(act="swish")
    with refused(ValueError, "bitW", "0"):
        tl.DorefaConv2d(0)
    with refused(ValueError, "(2, 3, 4)", "flatten_reshape"):
        tl.TernaryDense()(random(2, 3, 4))
    with refused(ValueError, "'0'", "Call the model once"):
        mq.parameters(nn.Sequential(tl.BinaryDense()))
    with refused(ValueError, "(2, 3, 4)", "1, 2 or 4"):
        contrib.LastValueQuantize(per_channel=True)(random(2, 3, 4))
    with refused(ValueError, "init_min=1"):
        contrib.FixedQuantize(1, 1)


def test_folding_functions_follow_their_formulas_and_32_bits_mean_float():
    w, gamma, variance = mq.tensor([[1, 2]]), mq.tensor([2.0, 3.0]), mq.tensor([3.0, 8.0])
    np.testing.assert_allclose(mq.to_numpy(tl.w_fold(w, gamma, variance, 1)), [[1, 2]], rtol=1e-6)
    np.testing.assert_allclose(mq.to_numpy(tl.bias_fold(gamma, gamma, variance, variance, 1)), [-1, -5], rtol=1e-6)
    assert tl.quantize_weight(gamma, 32) is tl.quantize_active(gamma, 32) is gamma
    assert mq.to_numpy(tl.quantize_weight(gamma, 32, force_quantization=True)).tolist() == [1, 1]


@pytest.mark.parametrize("x", [[], [0.0, 0.0], [2.0], [np.nan, np.inf, 1.0, -2.0], [3e38, -3e38, 3e38], [1e-42, 0.0]])
def test_functions_keep_finite_values_finite(x):
    x = np.float32(x)
    for y in (
        tl.quantize_weight(mq.tensor(x), 1),
        tl.quantize_active_overflow(mq.tensor(x), 4),
        tl.ternary_operation(mq.tensor(x)),
    ):
        assert np.isfinite(mq.to_numpy(y)[np.isfinite(x)]).all()
    assert np.isfinite(mq.to_numpy(tl.compute_alpha(mq.tensor(x))))


def named_net():
    first = tl.QuanDenseWithBN(3, in_channels=2, name="encoder/fc1")
    return model(
        lambda self, x: self.head(self.first(x)), first=first, head=nn.Sequential(nn.Dropout(0.1), nn.Linear(3, 1))
    )


def test_layers_and_variables_are_found_by_name_or_path(capsys):
    net = named_net()

    def same(found, expected):
        return list(map(id, found)) == list(map(id, expected))

    assert net.first.name == "encoder/fc1"
    assert mq.predict(net.first, random(4, 2)).shape == (4, 3)
    assert same(tl.get_layers_with_name(net, "fc"), [net.first])
    assert same(tl.get_layers_with_name(net, "head."), list(net.head))
    assert same(tl.get_variables_with_name(net, "weights"), [net.first.W, net.head[1].weight])
    assert same(tl.get_variables_with_name(net, "moving"), [])
    assert len(tl.get_variables_with_name(net, "fc1/moving", train_only=False)) == 2
    assert same(tl.get_collection_trainable(net, "head.1"), [net.head[1].weight, net.head[1].bias])
    assert same(tl.get_collection_trainable(net, "head"), [])
    tl.print_all_variables(net, train_only=True)
    assert capsys.readouterr().out.splitlines()[0].split() == ["0", "(2,", "3)", "encoder/fc1/weight"]
    with refused(ValueError, "needs a name"):
        tl.get_variables_with_name(net)


def test_initializers_run_again_with_one_warning(monkeypatch):
    monkeypatch.setattr(tl.helpers, "_warned", set())
    net = named_net()
    net.extra = tl.get_variable_with_initializer("scope", "offset", (2, 3), np.ones)
    assert tl.get_collection_trainable(net, "scope")[0] is net.extra
    mq.load_state_dict(net, {name: value * 0 + 9 for name, value in mq.state_dict(net).items()})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            tl.initialize_global_variables(net)
            tl.set_name_reuse()
    ours = [str(warning.message).split()[0] for warning in caught if warning.filename == __file__]
    assert ours == ["initialize_global_variables", "set_name_reuse"]
    state = mq.state_dict(net)
    assert state["extra"].tolist() == [[1] * 3] * 2
    assert all(np.abs(value).max() <= 1 for name, value in state.items() if not name.endswith("draws"))


@pytest.mark.filterwarnings("ignore:feed_dict")
def test_list_shape_and_state_helpers_give_tensorlayers_results():
    c, h = mq.tensor([1.0]), mq.tensor([2.0])
    assert [id(x) for x in tl.list_remove_repeat([c, h, c])] == [id(c), id(h)]
    assert tl.list_remove_repeat([2, [3], 2, [3], 1]) == [2, [3], 1]
    assert tuple(tl.flatten_reshape(mq.tensor(random(2, 3, 4))).shape) == (2, 12)
    assert tl.initialize_rnn_state(collections.namedtuple("State", "h c")(h, c)) == (1, 2)
    assert tl.initialize_rnn_state((c, h), [(h, [7.0])]) == (1, 7)
    ran = []
    assert tl.mean_var_with_update(lambda: ran.append("mean"), lambda: ran.append("variance"), 1, 2) == (1, 2)
    assert ran == ["mean", "variance"]


def test_merged_networks_list_everything_once():
    shared = nn.Linear(2, 2)
    first, second = nn.Sequential(shared, nn.Dropout(0.1)), nn.Sequential(shared, nn.Dropout(0.3), nn.Linear(2, 1))
    assert tl.merge_networks([first, second, first]) is first
    assert (len(first.all_params), len(first.all_layers), first.all_drop) == (4, 4, {"1": 0.3})
    assert len(mq.parameters(first)) == 4
    assert mq.predict(first, random(1, 2)).shape == (1, 2)
    with refused(ValueError, "None"):
        tl.merge_networks()


def test_the_moving_average_forgets_its_initial_range_and_is_training_false_holds_it():
    moving, held = contrib.MovingAvgQuantize(), contrib.MovingAvgQuantize(is_training=False)
    for batch, expected in (([-1, 0.3, 2], (-1, 2)), ([0.5, 1, 4], (-0.49976, 3.00056))):
        moving(np.float32(batch))
        held(np.float32(batch))
        np.testing.assert_allclose(mq.to_numpy([moving.min, moving.max]), expected, atol=1e-4)
    assert mq.to_numpy([held.min, held.max]).tolist() == [-6, 6]


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize(("per_channel", "narrow"), [(False, False), (True, False), (True, True)])
def test_contrib_modules_follow_tensorflows_own_ops_for_twenty_steps(per_channel, narrow):
    import tensorflow as tf
    from tensorflow.python.training.moving_averages import assign_moving_average

    shape, axis = ((3,), 0) if per_channel else ((), None)
    batches = [random(200, 3, seed=step) * np.float32(1 + step / 5) for step in range(20)]
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        fed = tf.compat.v1.placeholder(tf.float32, (200, 3))
        batch_range = tf.minimum(tf.reduce_min(fed, axis), 0.0), tf.maximum(tf.reduce_max(fed, axis), 0.0)
        stored = [tf.compat.v1.get_variable(f"end{end}", initializer=tf.fill(shape, end * 12.0 - 6)) for end in (0, 1)]
        averages = [
            assign_moving_average(variable, end, 0.9) for variable, end in zip(stored, batch_range, strict=True)
        ]
        session.run(tf.compat.v1.global_variables_initializer())
        expected = [session.run([batch_range, averages], {fed: x}) for x in batches]

    own = getattr(tf.quantization, "fake_quant_with_min_max_vars" + "_per_channel" * per_channel)
    last = contrib.LastValueQuantize(per_channel, num_bits=6, narrow_range=narrow)
    moving = contrib.MovingAvgQuantize(per_channel, ema_decay=0.9, num_bits=6, narrow_range=narrow)
    for x, (extremes, average) in zip(batches, expected, strict=True):
        np.testing.assert_array_equal(last(x), own(x, *extremes, 6, narrow))
        np.testing.assert_array_equal(moving(x), own(x, moving.min, moving.max, 6, narrow))
        np.testing.assert_allclose(mq.to_numpy([moving.min, moving.max]), average, rtol=1e-5)
        np.testing.assert_array_equal(
            contrib.FixedQuantize(-1, 3)(x), tf.quantization.fake_quant_with_min_max_args(x, -1, 3)
        )


def test_contrib_modules_can_be_calibrated():
    quantizer = contrib.LastValueQuantize(per_channel=True, narrow_range=True, symmetric=True)
    mq.calibrate(nn.Sequential(quantizer), np.float32([[-50, 1], [20, 3]]))
    assert mq.to_numpy([quantizer.min, quantizer.max]).tolist() == [[-50, -3], [50, 3]]
    with refused(TypeError, "Make it once"):
        contrib.MovingAvgQuantize(mq.tensor([1.0, 2.0]))
