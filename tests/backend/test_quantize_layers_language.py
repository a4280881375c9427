"""What language models need of `quantize_layers`: weights rounded once, tied tables, and a watch on the head."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import safetensors.numpy
from frozen_tied import CONFIG, tied, tokens
from helpers import ROOT, model, random, refused, rows, with_state
from native_layers import dense, framework, outputs_last, sequential, weight_of

import multiquant as mq
from multiquant import nn
from multiquant.nn import quantizer

can_tie = pytest.mark.only("torch", "mindspore")


def by_channel(weight):
    scale = np.abs(weight).max(0) / np.float32(127)
    return np.rint(weight * (1 / scale)) * scale


@pytest.fixture
def roundings(monkeypatch):
    calls, original = [], quantizer.round_values
    monkeypatch.setattr(quantizer, "round_values", lambda *args: calls.append(1) or original(*args))
    return calls


def one_layer(is_native):
    layer = dense(40, 30) if is_native and mq.backend() != "numpy" else nn.Linear(40, 30)
    return mq.quantize_layers(
        layer.eval() if isinstance(layer, nn.Module) or mq.backend() == "torch" else layer, CONFIG
    )


def assert_follows_its_weight(q):
    weight = outputs_last(q, mq.to_numpy(weight_of(q)))
    found = mq.predict(q, np.eye(40, dtype=np.float32)) - mq.to_numpy(q.bias)
    np.testing.assert_allclose(found, by_channel(weight), atol=1e-6)


@pytest.mark.parametrize("is_native", [True, False])
def test_eval_mode_rounds_weights_once_and_again_after_a_change(is_native, roundings):
    q = one_layer(is_native)
    assert_follows_its_weight(q)
    for _ in range(2):
        mq.predict(q, random(2, 40))
    assert len(roundings) == 1
    name, weight = next((name, x) for name, x in mq.state_dict(q).items() if x.ndim == 2)
    weight[7, 9] += 1
    with_state(q, {name: weight})
    assert_follows_its_weight(q)
    assert_follows_its_weight(copy.deepcopy(q))
    assert len(roundings) == 3


@pytest.mark.trains
def test_training_and_gradients_in_eval_mode_do_not_use_the_kept_weights():
    q, x = one_layer(True), random(8, 40)
    mq.predict(q, x)
    with nn.state.mode(q, False):
        _, grads = mq.value_and_grad(lambda x: mq.ops.sum(q(x)), wrt=q)(mq.tensor(x))
    found = outputs_last(q, next(mq.to_numpy(grad) for grad in grads.values() if grad.ndim == 2))
    np.testing.assert_allclose(found, np.tile(x.sum(0)[:, None], 30), atol=1e-5)
    mq.fit(q, (x, np.arange(8)), epochs=2, lr=0.1)
    assert_follows_its_weight(q)


@pytest.mark.only("torch")
def test_writes_that_torch_does_not_count_are_noticed(roundings):
    q = one_layer(True).eval()
    held = []
    for change in (
        lambda: q.weight.data[3, 4].add_(1),
        lambda: setattr(q.weight, "data", q.weight.data * 2),
        lambda: held.append(q.weight.detach().numpy()),
        lambda: held[0].__setitem__((5, 6), 9),
        lambda: held.clear(),
        lambda: q.share_memory(),
        lambda: q.weight.data[1, 1].add_(3),
    ):
        assert_follows_its_weight(q)
        change()
    assert_follows_its_weight(q)
    roundings.clear()
    assert_follows_its_weight(q)
    assert not roundings


@pytest.mark.only("torch")
def test_a_view_for_dlpack_and_a_write_during_rounding_are_noticed(monkeypatch):
    q = one_layer(True).eval()
    view = framework().from_dlpack(q.weight.detach())
    assert_follows_its_weight(q)
    view[2, 3] = 7
    assert_follows_its_weight(q)
    q, original = one_layer(True).eval(), quantizer.round_values
    with monkeypatch.context() as patch:
        patch.setattr(quantizer, "round_values", lambda *args: (original(*args), q.weight.data.mul_(3))[0])
        mq.predict(q, random(1, 40))
    assert_follows_its_weight(q)


@pytest.mark.only("tensorflow")
def test_a_keras_call_for_training_measures_the_weights():
    q, x = one_layer(True), mq.tensor(random(2, 40))
    q(x)
    q(x, training=True)
    np.testing.assert_allclose(q.weight_quant.range[1], mq.to_numpy(q.kernel).max(0))


@can_tie
def test_a_tied_table_has_the_heads_codes_and_is_stored_once():
    net, x = tied(), tokens()
    q = mq.quantize_layers(mq.quantize_layers(net, mq.Config("int4/channel", "float")), CONFIG)
    table = by_channel(mq.to_numpy(net.head.weight).T).T
    np.testing.assert_allclose(mq.predict(q.embed, x), table[x], atol=1e-7)
    assert (rows(q)["embed"]["bytes"], rows(q)["head"]["bytes"]) == (12 * 8 + 12 * 4, 0)
    mq.save(mq.refine(q, tokens(count=64)), "net.safetensors", packed=True)
    stored = safetensors.numpy.load_file("net.safetensors")
    assert sorted(x.size for x in stored.values() if x.size > 12) == [8 * 8, 12 * 8]
    twins = [mq.load("net.safetensors", into=mq.quantize_layers(tied(), CONFIG)), copy.deepcopy(q)]
    for twin in twins:
        assert twin.embed.weight_quant is twin.head.weight_quant
        np.testing.assert_array_equal(mq.predict(twin, x), mq.predict(q, x))


@can_tie
@pytest.mark.compiles
def test_a_tied_table_trains_compiled_with_both_gradients():
    q, x = mq.quantize_layers(tied(), CONFIG), tokens()

    def loss(x):
        return mq.ops.sum(q(x))

    compile_ = list(mq.backend_api.selection.runtime().COMPILERS.values())[0]  # noqa: RUF015
    grads = mq.value_and_grad(compile_(loss) if mq.backend() == "mindspore" else loss, wrt=q)(mq.tensor(x))[1]
    table, mix = (by_channel(mq.to_numpy(layer.weight).T) for layer in (q.head, q.mix))
    hidden = table.T[x] @ mix + mq.to_numpy(q.mix.bias)
    expected = hidden.sum((0, 1)) + np.bincount(x.ravel(), minlength=12)[:, None] * (mix @ table.sum(1))
    np.testing.assert_allclose(next(mq.to_numpy(g) for g in grads.values() if g.shape == (12, 8)), expected, atol=1e-4)


@can_tie
@pytest.mark.parametrize("suffix", ["", "-packed"])
def test_a_released_file_with_two_quantizers_for_a_tied_table_gives_its_results(suffix):
    stem, q = ROOT / "tests/frozen/tied" / mq.backend(), mq.quantize_layers(tied(), CONFIG)
    other = mq.quantize_layers(tied(width=4), CONFIG)
    with refused(ValueError, "shape"):
        mq.load(f"{stem}{suffix}.safetensors", into=other)
    assert other.embed.weight_quant is other.head.weight_quant
    mq.load(f"{stem}{suffix}.safetensors", into=q)
    np.testing.assert_allclose(mq.predict(q, tokens()), np.load(f"{stem}.npy"), atol=1e-6)
    twin = mq.quantize_layers(tied(), CONFIG)
    twin.load_state_dict(q.state_dict())
    np.testing.assert_array_equal(mq.predict(twin, tokens()), mq.predict(q, tokens()))


@pytest.mark.only("torch")
def test_a_pickled_model_still_shares_the_quantizer():
    embed, head = framework().nn.Embedding(12, 8), dense(8, 12)
    head.weight = embed.weight
    twin = pickle.loads(pickle.dumps(mq.quantize_layers(sequential(embed, head), CONFIG)))
    assert twin[0].weight_quant is twin[1].weight_quant


def loud_head():
    """One input of the head is huge and the same for all tokens, as in GPT-2. It shifts all logits alike."""
    net = model(lambda self, x: self.head(self.embed(x)), embed=nn.Embedding(1000, 16), head=nn.Linear(16, 1000))
    table, weight = random(1000, 16), 0.3 * random(16, 1000, seed=1)
    table[:, 0], weight[0] = 60, 0.25
    return with_state(net, {"embed.weight": table, "head.weight": weight})


def test_a_head_that_ruins_the_model_is_named_with_an_override_that_works():
    x, coarse = tokens(1000, 64), {"head": {"weights": "int4/channel/last"}}
    with pytest.warns(
        mq.AccuracyWarning, match="head 'head' gets 'int4/channel'.*{'head': {'weights': 'int8/channel'}}"
    ):
        mq.quantize_layers(loud_head(), mq.Config("int4/channel", "float"))
    with warnings.catch_warnings(action="error"):
        q = mq.quantize_layers(loud_head(), mq.Config(activations="float", overrides=coarse))
        with pytest.warns(
            mq.AccuracyWarning, match="weights of 'head' raise its perplexity.*'int8/channel'.*mq.refine"
        ):
            mq.calibrate(q, x)
        mq.calibrate(mq.quantize_layers(loud_head(), CONFIG), x)
        mq.refine(q, x)


@pytest.mark.only("torch")
@pytest.mark.parametrize("step", [mq.calibrate, mq.refine, lambda q, x: mq.fit(q, (x, x), lr=1e-9)])
@pytest.mark.parametrize("replaces_head", [False, True])
def test_a_table_that_is_no_longer_tied_gets_its_own_quantizer(step, replaces_head):
    q, torch = mq.quantize_layers(tied(), mq.Config("int8/channel/mse", "float")), framework()
    if replaces_head:
        q.head = dense(8, 12)
    else:
        q.head.weight = torch.nn.Parameter(q.head.weight.detach() * 100)
    step(q, tokens(count=64))
    assert "weight_quant" in dict(q.embed.named_children())
    np.testing.assert_allclose(mq.predict(q.embed, np.arange(12)), mq.to_numpy(q.embed.weight), atol=0.04)


@can_tie
def test_a_table_is_saved_without_its_head():
    net = tied()
    q = mq.quantize_layers(net, CONFIG)
    with pytest.warns(UserWarning, match="scales of its own"):
        mq.save(sequential(q.embed), "body.safetensors")
    assert q.embed.weight_quant is q.head.weight_quant
    body = mq.load("body.safetensors", into=sequential(mq.quantize_layers(tied(), CONFIG).embed))
    np.testing.assert_allclose(mq.predict(body, np.arange(12)), by_channel(mq.to_numpy(net.head.weight)), atol=1e-7)


@can_tie
def test_tied_layers_keep_a_learned_step_size_each():
    names = mq.parameters(mq.quantize_layers(tied(), mq.Config("int4/channel", "float")))
    assert {"embed.weight_quant.step", "head.weight_quant.step"} <= names.keys()


def test_a_layer_whose_weight_is_read_without_a_call_is_named():
    def net():
        layers = {name: nn.Linear(8, 8) for name in ("called", "read", "unused")}
        return model(lambda self, x: mq.ops.matmul(self.called(x), self.read.weight), **layers)

    q, x = mq.quantize_layers(net(), CONFIG), random(16, 8)
    before = mq.to_numpy(q.read.weight)
    with pytest.warns(mq.AccuracyWarning, match="never calls 'read'.*'read': 'float'"):
        mq.calibrate(q, x)
    np.testing.assert_array_equal(mq.to_numpy(q.read.weight), before)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        mq.calibrate(mq.quantize_layers(net(), mq.Config("int8/channel", "float", overrides={"read": "float"})), x)


@pytest.mark.parametrize("spec", ["int4/channel", "int4/group8", "uint4/group8/last", "fp8e4m3", "mxfp4", "nf4/group8"])
def test_weights_of_any_spec_are_rounded_once_after_refine(spec, roundings):
    q = mq.refine(mq.quantize_layers(nn.Linear(40, 30), mq.Config(spec, "float")), random(64, 40)).eval()
    mq.predict(q, random(2, 40))
    roundings.clear()
    mq.predict(q, random(2, 40))
    assert not roundings
