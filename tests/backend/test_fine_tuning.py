"""Copies and pickles on every backend, and what torch's and MindSpore's guides to fine-tuning use."""

import copy
import io
import pickle
import warnings

import numpy as np
import pytest
from helpers import assert_same_state, few_digits, model, random, refused, small_net
from native_twins import FINE, X, dense, framework, module, part, residual_net, set_mode

import multiquant as mq
from multiquant import nn
from multiquant.nn import state


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda q: pickle.loads(pickle.dumps(q))], ids=["copy", "pickle"])
def test_a_duplicate_goes_on_as_the_original_and_apart_from_it(duplicate):
    layers = {"a": nn.Linear(4, 4), "norm": nn.BatchNorm(4), "drop": nn.Dropout(), "b": nn.Linear(4, 4)}
    net, x = model(lambda self, x: self.b(self.drop(self.norm(self.a(x)))), **layers), random(8, 4)
    net.b.weight = net.a.weight
    q = mq.calibrate(mq.quantize(net, mq.Config(weights="int4/channel/learned", delay=1), example=x), x)
    mq.freeze(q, "norm")
    twin = duplicate(q)
    assert twin.a.weight is twin.b.weight is not q.a.weight
    assert (state.frozen(twin), state.held(twin)) == (state.frozen(q), state.held(q))
    before, y = mq.state_dict(q), mq.to_numpy(twin(3 * x))
    assert_same_state(mq.state_dict(q), before)
    np.testing.assert_array_equal(mq.to_numpy(q(3 * x)), y)
    assert_same_state(mq.state_dict(twin), mq.state_dict(q))
    np.testing.assert_array_equal(mq.predict(twin, x), mq.predict(q, x))
    mq.unfreeze(twin)
    assert (state.frozen(twin), state.held(twin)) == ((), ())


def test_changes_that_the_graph_would_not_follow_are_refused():
    x, net = random(8, 4), nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5))
    q = mq.quantize(model(lambda self, x: self.fc(self.body(x)), body=net, fc=nn.Linear(4, 2)), example=x)
    with refused(TypeError, "replace or remove 'fc'", "before mq.quantize"):
        q.fc = nn.Linear(4, 10)
    with refused(TypeError, "replace or remove 'fc'"):
        del q.fc
    with refused(TypeError, "remove 'body.1'"):
        del q.body[1]
    with refused(TypeError, "set 'body.1.p'", "mq.quantize_layers"):
        getattr(q.body, "1").p = 0.1
    with refused(TypeError, "call 'body' by itself"):
        q.body(x)
    q.fc.bias = nn.Parameter([1, 2])
    assert mq.state_dict(q)["fc.bias"].tolist() == [1, 2]


def test_a_graph_models_quantizers_and_variables_cannot_come_or_go():
    net, x = model(lambda self, x: self.fc(x), fc=nn.Linear(4, 2, bias=False)), random(8, 4)
    q = mq.quantize(net, example=x)
    before = mq.state_dict(q)
    for name, value, phrase in [
        ("output_quant", nn.Quantizer("uint2"), "replace or remove the quantizer 'fc.output_quant'"),
        ("weight_quant", None, "an override"),
        ("input_quant", nn.Quantizer("uint2"), "add the quantizer 'fc.input_quant'"),
        ("bias", nn.Parameter([1, 2]), "add 'fc.bias'"),
        ("weight", None, "remove 'fc.weight'"),
    ]:
        with refused(TypeError, phrase):
            setattr(q.fc, name, value)
    assert_same_state(mq.state_dict(q), before)


def test_a_quantizer_refuses_settings_that_it_would_not_follow():
    quantizer = nn.Quantizer("uint8")
    for name, value in [("spec", "uint2"), ("role", "weights"), ("delay", 5)]:
        with refused(AttributeError, f"set the {name}", repr(value), "new nn.Quantizer"):
            setattr(quantizer, name, value)
    delayed, x = nn.Quantizer("uint2/minmax", delay=1), random(8)
    delayed.delay = 5
    np.testing.assert_array_equal(mq.to_numpy(delayed(x)), x)


def norm_net(torch):
    return torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.BatchNorm2d(4), torch.nn.ReLU())


def statistics(norm):
    return np.stack([mq.to_numpy(norm.running_mean), mq.to_numpy(norm.running_var)])


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    "how", [lambda net: mq.quantize(net, FINE, example=X), lambda net: mq.quantize_layers(net, FINE)]
)
def test_update_bn_averages_all_batches(how):
    torch = framework()
    net, batches = norm_net(torch).eval(), [mq.tensor(5 + (1 + i) * random(6, 3, 8, 8, seed=i)) for i in (2, 1, 0)]
    q = mq.calibrate(how(net), np.concatenate([mq.to_numpy(x) * 2 for x in batches]))
    for item in (q, net):
        torch.optim.swa_utils.update_bn(batches, item)
    np.testing.assert_allclose(statistics(part(q, "1")), statistics(net[1]), rtol=2e-3, atol=1e-3)
    assert (part(q, "1").momentum, q.training) == (0.1, False)


@pytest.mark.only("torch")
def test_update_bn_finds_our_own_batch_norm():
    batches = [5 + random(8, 3, seed=seed) for seed in range(3)]
    expected = np.mean([[x.mean(0), x.var(0, ddof=1)] for x in batches], 0)
    net = nn.Sequential(nn.BatchNorm(3))
    for item in (mq.trace(net, batches[0]), net):
        item(batches[0] * 100)
        framework().optim.swa_utils.update_bn(map(mq.tensor, batches), item)
        np.testing.assert_allclose(statistics(part(item, "0")), expected, rtol=1e-5)


@pytest.mark.only("torch")
def test_batch_norms_are_found_by_class_and_follow_momentum_resets_and_eval():
    torch = framework()
    net = norm_net(torch)
    q = mq.quantize(net, FINE, example=X)
    for item in (q, net):
        (norm,) = (found for found in item.modules() if isinstance(found, torch.nn.BatchNorm2d))
        norm.momentum = 0.5
        item(mq.tensor(X))
        norm.eval()
        item(mq.tensor(X / 2))
    np.testing.assert_allclose(statistics(part(q, "1")), statistics(net[1]), atol=1e-4)
    part(q, "1").reset_running_stats()
    assert statistics(part(q, "1")).tolist() == [[0] * 4, [1] * 4]
    assert "BatchNorm2d" in repr(q)
    with refused(TypeError, "SyncBatchNorm", "mq.quantize_layers"):
        torch.nn.SyncBatchNorm.convert_sync_batchnorm(q)
    with refused(TypeError, "mq.freeze"):
        part(q, "1").track_running_stats = False


@pytest.mark.only("torch")
@pytest.mark.parametrize("delay", [None, 2])
def test_update_bn_does_not_wipe_frozen_statistics(delay):
    q = mq.quantize(norm_net(framework()), mq.Config(freeze_bn_delay=delay), example=X)
    q(mq.tensor(X + 5))
    if delay is None:
        mq.freeze(q, "1", ranges=False)
    before = statistics(part(q, "1"))
    with pytest.warns(UserWarning, match="keeps its statistics"):
        framework().optim.swa_utils.update_bn([mq.tensor(X)], q)
    np.testing.assert_array_equal(statistics(part(q, "1")), before)
    assert before[0].all()


@pytest.mark.only("torch")
@pytest.mark.parametrize("use_buffers", [False, True])
def test_an_averaged_model_is_a_quantized_model(use_buffers):
    torch = framework()
    q = mq.quantize(norm_net(torch), example=X)
    averaged, states = torch.optim.swa_utils.AveragedModel(q, use_buffers=use_buffers), []
    for scale in (1, 2):
        part(q, "0").weight.data *= scale
        q(mq.tensor(scale * X))
        averaged.update_parameters(q)
        states.append(mq.state_dict(q))
    for name, value in mq.state_dict(averaged.module).items():
        is_averaged = use_buffers or name in mq.parameters(q)
        np.testing.assert_allclose(
            value, (states[0][name] + states[1][name]) / 2 if is_averaged else states[1][name], 1e-6
        )
    torch.save(averaged, file := io.BytesIO())
    file.seek(0)
    y = torch.load(file, weights_only=False).eval()(mq.tensor(X))
    np.testing.assert_array_equal(mq.to_numpy(y), mq.convert(averaged.module)(X))


@pytest.mark.only("torch")
def test_pruning_and_parametrizing_are_refused_and_leave_the_model_whole():
    from torch.nn.utils import parametrizations, prune

    q = mq.quantize(residual_net(), example=X)
    before = mq.state_dict(q)
    with refused(TypeError, "prune 'fc'", "mq.quantize_layers"):
        prune.l1_unstructured(q.fc, "weight", 0.5)
    with refused(TypeError, "parametrize", "'fc.weight'"):
        parametrizations.weight_norm(q.fc)
    with refused(TypeError, "replace or remove 'fc'"):
        q.add_module("fc", dense(4, 2))
    assert_same_state(mq.state_dict(q), before)


@pytest.mark.only("torch", "mindspore")
@pytest.mark.parametrize("how", [lambda net: mq.quantize(net, example=X), mq.quantize_layers])
def test_a_part_without_gradients_and_in_eval_mode_stays_as_it_is(how):
    q = set_mode(mq.calibrate(how(residual_net()), X), True)
    for variable in mq.parameters(q.stem).values():
        variable.requires_grad = False
    set_mode(q.stem, False)
    before, optimizer = mq.state_dict(q), mq.optim.SGD(q, 0.1)
    optimizer.step(mq.value_and_grad(lambda x: (q(x) ** 2).sum(), q)(mq.tensor(2 * X))[1])
    moved = {name for name, value in mq.state_dict(q).items() if not np.array_equal(value, before[name])}
    assert {name.partition(".")[0] for name in moved} - {"input", "pool"} == {"block", "fc"}


@pytest.mark.only("mindspore")
@pytest.mark.parametrize("by_layers", [False, True])
def test_mindspores_model_trains_evaluates_and_saves_with_callbacks(by_layers):
    ms, (x, y) = framework(), few_digits(64)

    def build():
        if not by_layers:
            return mq.quantize(small_net(), example=x)
        return mq.quantize_layers(module(lambda self, x: self.fc(x.reshape(-1, 64)), fc=dense(64, 10)))

    q, history = build(), ms.train.History()
    batches = list(zip(np.split(x, 2), np.split(y.astype(np.int32), 2), strict=True))
    data = ms.dataset.GeneratorDataset(batches, ["x", "y"], shuffle=False)
    trainer = ms.train.Model(q, ms.nn.CrossEntropyLoss(), ms.nn.Adam(q.trainable_params(), 0.03), {"accuracy"})
    saving = ms.train.ModelCheckpoint("q", "saved", ms.train.CheckpointConfig(save_checkpoint_steps=2))
    trainer.fit(4, data, data, callbacks=[saving, history], dataset_sink_mode=False)
    assert history.history["net_output"][-1] < history.history["net_output"][0]
    trained = mq.state_dict(q)
    assert trainer.eval(data)["accuracy"] == mq.evaluate(q, (x, y))["accuracy"]
    assert_same_state(mq.state_dict(q), trained)
    fresh = build()
    assert ms.load_param_into_net(fresh, ms.load_checkpoint(saving.latest_ckpt_file_name))[0] == []
    assert_same_state(mq.state_dict(fresh), trained)


@pytest.mark.only("mindspore")
def test_use_batch_statistics_names_the_way():
    q = mq.quantize(residual_net(), example=X)
    with refused(TypeError, "'block.bn1.use_batch_statistics'", "mq.freeze"):
        q.block.bn1.use_batch_statistics = False


@pytest.mark.only("torch")
@pytest.mark.filterwarnings("ignore")  # the tracer's, about Python numbers
def test_batch_norms_bear_hasattr_and_torchs_tracer():
    torch = framework()
    q = mq.calibrate(mq.quantize(norm_net(torch).eval(), example=X), X)
    for item in (q, nn.BatchNorm(8).eval()):
        assert not any(hasattr(inner, "num_batches_tracked") for inner in item.modules())
        traced = torch.jit.trace(item, mq.tensor(X), check_trace=False)
        np.testing.assert_allclose(mq.to_numpy(traced(mq.tensor(X))), mq.predict(item, X), atol=1e-6)
        with refused(TypeError, "SyncBatchNorm"):
            torch.nn.SyncBatchNorm.convert_sync_batchnorm(item)


@pytest.mark.only("torch")
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("tool", ["weight_norm", "spectral_norm"])
def test_the_older_reparametrizations_are_refused_and_leave_the_model_whole(tool):
    x = random(4, 4)
    nested, bare = mq.trace(framework().nn.Sequential(dense(4, 2)), x), mq.trace(dense(4, 2), x)
    for q, layer in ((nested, part(nested, "0")), (bare, bare)):
        before, y = list(map(id, q.parameters())), mq.predict(q, x)
        with refused(TypeError, "before mq.quantize"):
            getattr(framework().nn.utils, tool)(layer)
        assert list(map(id, q.parameters())) == before
        mq.save(q, "q.safetensors")
        np.testing.assert_array_equal(mq.predict(mq.load("q.safetensors"), x), y)


def test_variables_that_no_longer_fit_the_graph_are_not_saved():
    q = mq.quantize(model(lambda self, x: self.fc(x), fc=nn.Linear(4, 2)), example=random(4, 4))
    mq.save(q, "q.safetensors")
    q.fc.bias = nn.Parameter([1, 2, 3])
    with refused(ValueError, "not saved", "'fc.bias'", "before mq.quantize"):
        mq.save(q, "q.safetensors")
    assert mq.state_dict(mq.load("q.safetensors"))["fc.bias"].shape == (2,)


@pytest.mark.only("torch")
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda q: pickle.loads(pickle.dumps(q))], ids=["copy", "pickle"])
def test_a_duplicates_own_parameters_do_not_load_transposed(duplicate):
    net = framework().nn.Sequential(dense(4, 4))
    q = mq.trace(net, random(2, 4))
    for source, target in ((q, net), (part(q, "0"), net[0])):
        with pytest.raises(mq.Error, match="copy_weights"):
            target.load_state_dict(dict(duplicate(source).named_parameters()))


@pytest.mark.only("torch")
def test_a_changed_momentum_is_saved():
    q = mq.quantize(norm_net(framework()), example=X)
    fresh = copy.deepcopy(q)
    part(q, "1").momentum = 0
    mq.save(q, "q.safetensors")
    loaded = mq.load("q.safetensors").train()
    loaded(mq.tensor(X + 5))
    assert statistics(part(loaded, "1")).tolist() == [[0] * 4, [1] * 4]
    assert part(mq.load("q.safetensors", into=fresh), "1").momentum == 0.1
    part(q, "1").momentum = None
    with pytest.warns(UserWarning, match="momentum=None"):
        mq.save(q, "q.safetensors")


def test_changing_a_setting_that_the_graph_has_built_in_warns():
    inner = model(lambda self, x: self.fc(x) / self.temperature, fc=nn.Linear(4, 2), temperature=1.0)
    net, x = model(lambda self, x: self.head(x) * self.gain, head=inner, gain=2), random(2, 4)
    q = mq.quantize(mq.trace(net, x), example=x)
    with pytest.warns(UserWarning, match=r"'head.temperature' to 4.0 .* traced with 1.0.*before mq.quantize"):
        q.head.temperature = 4.0
    with pytest.warns(UserWarning, match="'gain' to 3"):
        q.gain = 3
    with warnings.catch_warnings(action="error"):
        q.gain, q.note = 2, "mine"


def test_changing_a_function_or_a_container_that_the_graph_has_built_in_warns():
    net = model(lambda self, x: self.act(x) * self.gains[0], act=mq.ops.relu, gains=[2.0], extra=None)
    q = mq.trace(net, random(2, 4))
    for name, value in {"act": mq.ops.tanh, "gains": [3.0], "extra": nn.ReLU()}.items():
        with pytest.warns(UserWarning, match=f"Setting '{name}' .* does not change"):
            setattr(q, name, value)


@pytest.mark.only("torch", "mindspore")
@pytest.mark.parametrize("origin", ["native", "mq.nn", "file"])
def test_a_loop_that_finds_dropouts_by_class_switches_them_on(origin):
    def attend(self, x):
        scores = self.fc(x) @ (mq.ops.transpose(x, (0, 2, 1)) if origin == "mq.nn" else x.swapaxes(1, 2))
        weights = mq.ops.softmax(scores) if origin == "mq.nn" else scores.softmax(-1)
        return self.drop(self.of_weights(weights) @ x)

    Dropout, x = framework().nn.Dropout, random(64, 5, 4)
    if origin == "mq.nn":
        net = model(attend, fc=nn.Linear(4, 4), of_weights=nn.Dropout(0.25), drop=nn.Dropout(0.5))
    else:
        net = module(attend, fc=dense(4, 4), of_weights=Dropout(p=0.25), drop=Dropout(p=0.5))
    q = mq.calibrate(mq.quantize(net, FINE, example=x), x)
    if origin == "file":
        mq.save(q, "q.mq")
        q = mq.load("q.mq")
    for item in (net, copy.deepcopy(q), q):
        found = {path: part for path, part in state.modules(item).items() if isinstance(part, Dropout)}
        assert {path: layer.p for path, layer in found.items()} == {"of_weights": 0.25, "drop": 0.5}
    plain = mq.to_numpy(q.eval()(x))
    set_mode(found["drop"], True)
    drawn = mq.to_numpy(q(x))
    assert (drawn == 0).mean() == pytest.approx(0.5, abs=0.06)
    np.testing.assert_allclose(drawn[drawn != 0], 2 * plain[drawn != 0], atol=2e-3)
    assert "p=0.5" in repr(q)
    found["drop"].p = float("0.5")
    with refused(TypeError, "set 'drop.p'", "before mq.quantize"):
        found["drop"].p = 0.0


@pytest.mark.only("torch")
def test_a_module_that_calls_dropout_among_other_things_is_no_dropout():
    torch = framework()
    block = module(lambda self, x: torch.nn.functional.dropout(x.flip(1), 0.5, self.training))
    q = mq.quantize(torch.nn.Sequential(block, dense(4, 2)), example=random(2, 4))
    assert not any(isinstance(item, torch.nn.Dropout) for item in q.modules())


@pytest.mark.only("torch")
@pytest.mark.parametrize("how", ["graph", "layers"])
@pytest.mark.parametrize("training", [False, True])
def test_forward_mode_derivatives_pass_straight_through(how, training):
    torch, x = framework(), random(16, 4)
    net, dual = torch.nn.Sequential(dense(4, 3)), torch.autograd.forward_ad
    q = mq.calibrate(mq.quantize(net, FINE, example=x) if how == "graph" else mq.quantize_layers(net, FINE), 4 * x)
    tangent = mq.tensor(random(16, 4, seed=1))
    expected = mq.to_numpy(tangent @ net[0].weight.T)
    with dual.dual_level():
        found = dual.unpack_dual(q.train(training)(dual.make_dual(mq.tensor(x), tangent))).tangent
    np.testing.assert_allclose(mq.to_numpy(found), expected, atol=1e-3)
    np.testing.assert_allclose(
        mq.to_numpy(torch.func.jvp(q.eval(), (mq.tensor(x),), (tangent,))[1]), expected, atol=1e-3
    )
