"""Models that reach their layers or weights in other ways than by a plain call."""

import warnings

import numpy as np
import pytest
from helpers import model, random, refused, with_state
from native_layers import dense, framework, sequential, subclassed, weight_of

import multiquant as mq
from multiquant import nn, ops

X, EYE = random(128, 8) @ random(8, 8, seed=1), np.eye(8, dtype=np.float32)
CONFIG = mq.Config("int4/channel", "float")
pytestmark = pytest.mark.filterwarnings("ignore:The quantized model is far")


def weights_in_use(layer):
    return mq.predict(layer, EYE) - mq.predict(layer, 0 * EYE)


@pytest.mark.only("numpy")
@pytest.mark.parametrize("spec", ["int3/channel", "uint4/group4", "ternary/channel", "mxfp4"])
@pytest.mark.parametrize("has_graph", [True, False])
def test_refine_keeps_the_zeros_of_a_causal_mask_and_still_gains(spec, has_graph):
    weight, config = np.triu(random(8, 8), 1), mq.Config(spec, "float")
    net = with_state(nn.Linear(8, 8, bias=False), {"weight": weight})
    q = mq.quantize(net, config, example=X) if has_graph else mq.quantize_layers(net, config)
    nearest = np.square(mq.predict(mq.calibrate(q, X), X) - X @ weight).mean()
    assert np.square(mq.predict(mq.refine(q, X), X) - X @ weight).mean() < nearest
    assert not np.tril(weights_in_use(q)).any()


@pytest.mark.only("torch")
def test_pruning_after_refine_gives_zeros():
    from torch.nn.utils import prune

    q = mq.refine(mq.quantize_layers(dense(8, 8), CONFIG), X)
    prune.custom_from_mask(q, "weight", framework().ones(8, 8).tril())
    assert not np.tril(weights_in_use(q), -1).any()
    assert np.triu(weights_in_use(q)).any()


@pytest.mark.only("torch", "tensorflow", "mindspore")
def test_a_layer_that_is_called_and_also_read_is_named():
    def forward(self, x):
        return ops.matmul(self.last(self.tied(self.first(x))), weight_of(self.tied))

    net = subclassed(forward, **{name: dense(8, 8) for name in ("first", "tied", "last")})
    with pytest.warns(mq.AccuracyWarning, match="calls 'tied', but also reads.*{'tied': 'float'}"):
        mq.calibrate(mq.quantize_layers(net), X)
    with warnings.catch_warnings(action="error", category=mq.AccuracyWarning):
        mq.calibrate(mq.quantize_layers(net, mq.Config(overrides={"tied": "float"})), X)


def test_a_neutral_layer_that_is_called_and_also_read_is_named():
    net = model(lambda self, x: ops.matmul(self.fc(x), self.fc.weight), fc=nn.Linear(8, 8))
    with pytest.warns(mq.AccuracyWarning, match="calls 'fc', but also reads"):
        mq.calibrate(mq.quantize_layers(net), X)


@pytest.mark.parametrize(
    "is_native", [False, pytest.param(True, marks=pytest.mark.only("torch", "tensorflow", "mindspore"))]
)
def test_a_lambda_of_the_copy_calls_the_copys_layers(is_native):
    make, layer = (subclassed, dense(8, 8)) if is_native else (model, nn.Linear(8, 8))
    net = make(lambda self, x: self.stem(x) + self.steps[0](x), fc=layer)
    net.stem, net.steps = (lambda x: net.fc(x)), [lambda x, fc=layer: fc(x)]
    before, q = mq.predict(net, X), mq.quantize_layers(net, CONFIG)
    np.testing.assert_array_equal(mq.predict(q, X), 2 * mq.predict(q.fc, X))
    np.testing.assert_array_equal(mq.predict(net, X), before)


@pytest.mark.only("torch")
def test_a_forward_that_constrains_its_weight_warns():
    class Masked(framework().nn.Linear):
        def forward(self, x):
            self.weight.data *= 0.5
            return super().forward(x)

    with pytest.warns(UserWarning, match="Masked.forward assigns to self.weight.data"):
        mq.quantize_layers(Masked(8, 8), CONFIG)


@pytest.mark.only("torch")
def test_refine_takes_a_subclass_that_transposes_its_input():
    class ChannelsLast(framework().nn.Conv1d):
        def forward(self, x):
            return super().forward(x.transpose(1, 2))

    net, x = ChannelsLast(4, 4, 3), random(32, 8, 4)
    np.testing.assert_allclose(
        mq.predict(mq.refine(mq.quantize_layers(net, CONFIG), x), x), mq.predict(net, x), atol=0.2
    )


@pytest.mark.only("torch", "tensorflow")
@pytest.mark.compiles
def test_a_model_that_its_author_compiled_is_calibrated_and_refined():
    layer, config = dense(8, 8), mq.Config("int4/channel", "uint8")
    if mq.backend() == "torch":
        net = framework().compile(sequential(layer), backend="eager")
    else:
        import tensorflow as tf

        net = subclassed(tf.function(lambda self, x: self.fc(x)), fc=layer)
    found, expected = (mq.predict(mq.refine(mq.quantize_layers(x, config), X), X) for x in (net, sequential(layer)))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.only("mindspore")
def test_a_model_that_cannot_be_copied_is_refused():
    net = sequential(dense(8, 8))
    net[0].recompute()
    with refused(ValueError, "works on a copy", "recompute()"):
        mq.quantize_layers(net)


@pytest.mark.only("mindspore")
def test_a_channel_dropout_that_the_graph_lacks_is_named():
    with pytest.warns(UserWarning, match=r"drops whole channels \(of '0'\)"):
        mq.trace(sequential(framework().nn.Dropout2d(0.5)), random(2, 3, 4, 4))


@pytest.mark.only("torch")
@pytest.mark.parametrize("eps", [1e-8, 1e-2])
def test_cosine_similarity_is_traced_without_a_warning(eps):
    net = subclassed(lambda self, x: framework().cosine_similarity(x, self.fc(x), eps=eps), fc=dense(8, 8))
    with warnings.catch_warnings(action="error", category=UserWarning):
        np.testing.assert_allclose(mq.predict(mq.trace(net, X), X), mq.predict(net, X), atol=1e-6)


@pytest.mark.only("numpy")
def test_export_says_that_an_index_out_of_range_was_a_random_one():
    ids = np.zeros((4, 2), np.int64)
    q = mq.calibrate(mq.quantize(model(lambda self, i: self.table(i + 5), table=nn.Embedding(10, 4)), example=ids), ids)
    with refused(ValueError, "drawn at random", "check="):
        mq.export(q, "table.onnx")


@pytest.mark.only("torch")
@pytest.mark.parametrize("habit", ["clips", "ties", "drops", "sets its bias"])
def test_a_model_that_only_tends_its_weights_gives_no_warning(habit):
    torch = framework()

    class Biased(torch.nn.Linear):
        def forward(self, x):
            self.bias.data = self.bias.data.clamp(-1, 1)
            return torch.nn.functional.linear(x, self.weight, self.bias)

    def forward(self, x):
        if habit == "clips":
            self.fc.weight.data.clamp_(min=0)
        if habit == "ties":
            self.fc.weight = self.first.weight
        return self.fc(self.first(x))

    net = subclassed(forward, first=dense(8, 8), fc=Biased(8, 8) if habit == "sets its bias" else dense(8, 8))
    if habit == "drops":
        torch.nn.utils.parametrize.register_parametrization(net.fc, "weight", torch.nn.Dropout(0.1).eval())
    with warnings.catch_warnings(action="error", category=UserWarning):
        mq.calibrate(mq.quantize_layers(net.eval(), mq.Config(overrides={"first": "float"})), X)


@pytest.mark.only("numpy")
def test_a_shared_setting_lasts_until_its_last_user_leaves():
    from multiquant.backends.scoped import SharedSetting, temporarily

    values = {"mode": "before"}
    setting = SharedSetting(lambda: temporarily(values, mode="during"))
    setting.__enter__()
    with setting:
        setting.__exit__()
        assert values == {"mode": "during"}
    assert values == {"mode": "before"}
