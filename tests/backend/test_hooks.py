"""Hooks on the submodules of a quantized model, against the same hooks on the float model."""

import copy
import gc
import pickle
import warnings
import weakref

import numpy as np
import pytest
from helpers import ROOT, assert_same_state, few_digits, model, random, refused, small_net
from hypothesis import given, settings
from hypothesis import strategies as st
from native_twins import FINE, X, conv, dense, framework, input_gradient, is_torch, module, part, residual_net, set_mode

import multiquant as mq
from multiquant import nn
from multiquant._base import trees
from multiquant.nn import state

pytestmark = pytest.mark.only("torch", "mindspore")
PATHS = ["stem", "stem.0", "stem.1", "stem.2", "block", "block.conv1", "block.bn1", "block.conv2", "block.bn2"]
PATHS += ["block.relu", "pool", "flatten", "fc"]


@pytest.fixture(scope="module")
def pair():
    """A float model, and its graph without quantizers, which has to give the same values."""
    net = residual_net()
    return net, mq.trace(net, X)


def assert_close(actual, expected, share=1e-4):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=share * np.abs(expected).max())


def record(net, paths):
    calls = []

    def note(path, *values):
        calls.append((path, [mq.to_numpy(x) for x in trees.leaves(values)]))

    for path in paths:
        part(net, path).register_forward_pre_hook(lambda _, args, path=path: note(path, args))
        part(net, path).register_forward_hook(lambda _, args, y, path=path: note(path, args, y))
    return calls


def quantized(net, how, training):
    q = mq.quantize(net, FINE, example=X) if how == "graph" else mq.quantize_layers(net, FINE)
    return set_mode(q if training else mq.calibrate(q, X), training)


@pytest.mark.parametrize("how", ["graph", "layers"])
@pytest.mark.parametrize("training", [False, True])
def test_forward_hooks_get_the_float_models_values_in_its_layout_and_order(how, training):
    net = set_mode(residual_net(), training)
    q = quantized(net, how, training)
    found, expected = record(q, PATHS), record(net, PATHS)
    q(mq.tensor(X)), net(mq.tensor(X))
    assert [path for path, _ in found] == [path for path, _ in expected]
    for (_, ours), (_, theirs) in zip(found, expected, strict=True):
        for a, b in zip(ours, theirs, strict=True):
            assert_close(a, b, 2e-3)


@pytest.mark.parametrize("training", [False, True])
def test_hooks_that_only_look_change_neither_outputs_nor_state(training):
    plain = set_mode(mq.calibrate(mq.quantize(residual_net(), example=X), X), training)
    hooked = copy.deepcopy(plain)
    calls = record(hooked, ["stem", "block", "fc"] if training else PATHS)
    np.testing.assert_array_equal(mq.to_numpy(hooked(mq.tensor(X))), mq.to_numpy(plain(mq.tensor(X))))
    assert_same_state(mq.state_dict(hooked), mq.state_dict(plain))
    assert calls


def test_a_hook_between_a_layer_and_its_folded_batch_norm_sees_quantized_weights():
    q = mq.calibrate(mq.quantize(residual_net(), mq.Config(weights="int3/channel"), example=X), X).eval()
    calls = record(q, ["stem.1", "stem"])
    q(mq.tensor(X))
    normalized, rounded = calls[2][1][1], calls[3][1][1]
    step = part(q, "stem.0").output_quant.scale
    np.testing.assert_allclose(np.clip(normalized, 0, rounded.max()), rounded, atol=0.501 * step)
    alone = record(twin := mq.load(saved(q)), ["stem"])
    twin(mq.tensor(X))
    assert np.mean(alone[1][1][1] == rounded) > 0.99


def saved(q):
    mq.save(q, "q.safetensors")
    return "q.safetensors"


@settings(max_examples=10)
@given(st.lists(st.tuples(st.sampled_from(PATHS), st.booleans()), min_size=1, max_size=4))
def test_hooks_that_replace_values_give_the_float_models_outputs_and_gradients(pair, changes):
    def changed(x):  # differently along each axis
        return x * mq.tensor(1 + 0.3 * random(*x.shape)) + 0.1

    results = []
    for net in pair:
        handles = [
            part(net, path).register_forward_pre_hook(lambda _, args: (changed(args[0]),))
            if before
            else part(net, path).register_forward_hook(lambda _, args, y: changed(y))
            for path, before in changes
        ]
        set_mode(net, False)
        results.append((mq.to_numpy(net(mq.tensor(X))), input_gradient(lambda x, net=net: (net(x) ** 2).sum(), X)))
        for handle in handles:
            handle.remove()
    for theirs, ours in zip(*results, strict=True):
        assert_close(ours, theirs)


def test_a_hook_that_edits_its_tensor_in_place_changes_the_output_in_eval_mode():
    def erase(_, args, y):
        y[:, 1] = 0

    net = set_mode(residual_net(), False)
    q = mq.calibrate(mq.quantize(net, example=X), X)
    before = mq.predict(net, X)
    for item in (q, net):
        part(item, "block").register_forward_hook(erase)
    assert np.abs(mq.predict(net, X) - before).max() > 0.2 * np.abs(before).max()
    q.fc.output_quant.assign("min", -10.0), q.fc.output_quant.assign("max", 10.0)
    np.testing.assert_allclose(mq.predict(q, X), mq.predict(net, X), atol=0.1)


@pytest.mark.parametrize("training", [False, True])
def test_backward_hooks_get_the_float_models_gradients(training):
    net, found = set_mode(residual_net(), training), []
    for item in (mq.trace(net, X), net):
        found.append(calls := {})

        def note(path, *gradients, calls=calls):
            calls[path] = [mq.to_numpy(x) for x in trees.leaves(gradients)]

        for path in ("stem.0", "block", "block.bn1", "pool"):
            hooked = part(item, path)
            register = hooked.register_full_backward_hook if is_torch() else hooked.register_backward_hook
            register(lambda _, inner, outer, path=path, note=note: note(path, inner, outer))
        input_gradient(lambda x, item=item: (item(x) ** 2).sum(), X)
    assert list(found[0]) == list(found[1]) == ["pool", "block.bn1", "block", "stem.0"]
    for ours, theirs in zip(trees.leaves(found[0]), trees.leaves(found[1]), strict=True):
        assert_close(ours, theirs)


def test_a_loss_on_hooked_features_has_the_float_models_gradients():
    def gradients(net):
        features, target = [], mq.tensor(random(6, 4, 8, 8, seed=5))
        part(net, "block.conv2").register_forward_hook(lambda _, args, y: features.append(y))

        def loss(x):
            net(x)
            return ((features[-1] - target) ** 2).mean()

        return mq.value_and_grad(loss, net)(mq.tensor(X))[1]

    net = set_mode(residual_net(), True)
    ours, theirs = gradients(mq.quantize(net, FINE, example=X)), gradients(net)
    for name in ("stem.0.weight", "block.conv1.weight", "block.conv2.weight"):
        assert_close(mq.to_numpy(ours[name]).transpose(3, 2, 0, 1), mq.to_numpy(theirs[name]), 2e-2)
    assert not mq.to_numpy(ours["fc.weight"]).any()


def test_hooks_on_a_model_of_our_own_layers_get_channels_last():
    x, net = few_digits(8)[0], small_net()
    q = mq.quantize(net, FINE, example=x)
    found, expected = record(q, "01234"), record(net, "01234")
    q(x), net(x)
    for (_, ours), (_, theirs) in zip(found, expected, strict=True):
        assert_close(ours[-1], theirs[-1], 2e-3)


def test_hooks_get_keywords_and_nested_results_at_any_input_size():
    def forward(self, x):
        found = self.inner(x, scale=x + 1)
        return found["sum"] * found["parts"][1]

    def inner(self, x, scale):
        return {"sum": self.conv(x) + scale, "parts": (x, scale * 2), "none": None}

    net, seen, x = module(forward, inner=module(inner, conv=conv(3, 3))), [], random(2, 3, 5, 7)
    for item in (mq.trace(net, X), net):
        item.inner.register_forward_hook(lambda _, *given: seen.append(given), with_kwargs=True)
        item(mq.tensor(x))
    assert seen[0][1].keys() == {"scale"} and seen[0][2].keys() == {"sum", "parts", "none"}
    for ours, theirs in zip(*map(trees.leaves, seen), strict=True):
        assert_close(mq.to_numpy(ours), mq.to_numpy(theirs))


def test_copies_and_pickles_keep_their_hooks_apart(pair):
    q, calls = copy.deepcopy(pair[1]), []
    fresh = pickle.loads(pickle.dumps(q))
    handle = q.block.register_forward_hook(lambda hooked, args, y: calls.append(hooked))
    twin = copy.deepcopy(q)
    fresh.pool.register_forward_hook(lambda hooked, args, y: calls.append(hooked))
    for item in (q, twin, fresh):
        item(mq.tensor(X))
    handle.remove()
    q(mq.tensor(X))
    assert list(map(id, calls)) == [id(q.block), id(twin.block), id(fresh.pool)]


@pytest.mark.only("torch")
def test_a_hooked_model_is_freed_without_the_garbage_collector(pair):
    q = copy.deepcopy(pair[1])
    q.block.register_forward_hook(lambda *_: None)
    gc.disable()
    try:
        q(mq.tensor(X))
        reference, q = weakref.ref(q), None
        assert reference() is None
    finally:
        gc.enable()


def test_what_a_graph_cannot_hook_is_refused_at_registration():
    q = mq.quantize(residual_net(), example=X)
    with refused(ValueError, "'fc.weight_quant'", "Hook 'fc' instead"):
        q.fc.weight_quant.register_forward_hook(print)
    with refused(ValueError, "'block.add'", "Hook 'block' instead"):
        q.block.add.register_forward_pre_hook(print)
    unused = model(lambda self, x: (self.aside(x), self.fc(x))[1], aside=nn.Linear(2, 2), fc=nn.Linear(2, 2))
    q = mq.trace(unused, random(2, 2))
    with refused(ValueError, "'aside'", "mq.quantize_layers"):
        q.aside.register_forward_hook(print)


def test_a_hook_on_a_list_of_layers_is_never_called_as_on_the_float_model():
    net, calls = model(lambda self, x: self.layers[0](x), layers=nn.ModuleList([nn.Linear(2, 2)])), []
    q = mq.trace(net, random(2, 2))
    for path in ("layers", "layers.0", "layers"):
        part(q, path).register_forward_hook(lambda *_, path=path: calls.append(path))
        q(random(2, 2))
    assert calls == ["layers.0"] * 2


def test_a_model_from_an_older_file_says_why_it_takes_no_hooks():
    q = mq.load(ROOT / "tests/frozen/version1.safetensors")
    with refused(ValueError, "older file", "into=model"):
        list(state.modules(q).values())[1].register_forward_hook(print)


def test_a_hook_that_changes_the_structure_or_a_shared_value_is_refused():
    identity = module(lambda self, x: x)
    net = module(lambda self, x: self.same(y := self.fc(x)) + y * y, fc=dense(2, 2), same=identity)
    q, x = mq.trace(net, random(2, 2)), mq.tensor(random(2, 2))
    handle = q.same.register_forward_hook(lambda _, args, y: y * 2)
    with refused(ValueError, "'same'", "returns its input"):
        q(x)
    handle.remove()
    q.fc.register_forward_hook(lambda _, args, y: (y, y))
    with refused(ValueError, "'fc'", "in place of a tensor"):
        q(x)


@pytest.mark.only("torch")
@pytest.mark.compiles
def test_torch_compile_follows_hooks_that_come_and_go():
    q = mq.trace(nn.Sequential(nn.Linear(8, 2)), X).eval()
    compiled, x = framework().compile(q, backend="eager"), mq.tensor(X)
    before = mq.to_numpy(compiled(x))
    handle = part(q, "0").register_forward_hook(lambda _, args, y: y + 1)
    assert_close(mq.to_numpy(compiled(x)), before + 1)
    handle.remove()
    assert_close(mq.to_numpy(framework().compile(q, backend="eager", fullgraph=True)(x)), before)


@pytest.mark.only("mindspore")
@pytest.mark.compiles
def test_mindspore_jit_refuses_hooks_until_they_are_removed():
    q, x = mq.trace(nn.Sequential(nn.Linear(2, 2)), random(2, 2)), mq.tensor(random(2, 2))
    handle = part(q, "0").register_forward_hook(lambda _, args, y: y + 1)

    def run(x):
        return q(x)

    with pytest.raises(Exception, match="has hooks on '0'"):
        framework().jit(run)(x)
    handle.remove()
    assert_close(mq.to_numpy(framework().jit(run)(x)), mq.to_numpy(q(x)))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_quantize_layers_keeps_gradient_hooks(is_frozen):
    net, x = module(lambda self, x: self.fc(x), fc=dense(4, 2)), mq.tensor(random(3, 4))
    type(net).scaled = lambda self, gradient: gradient * self.factor
    net.factor = 2.0
    net.fc.bias.register_hook(net.scaled)
    net.fc.bias.register_hook(lambda gradient: gradient + 1)
    net.fc.bias.requires_grad = not is_frozen
    q = mq.quantize_layers(net, mq.Config(activations="float"))
    assert q.fc.bias.requires_grad != is_frozen
    q.fc.bias.requires_grad, q.factor = True, 5.0
    gradients = mq.value_and_grad(lambda x: q(x).sum(), q)(x)[1]
    assert mq.to_numpy(gradients["fc.bias"]).tolist() == [3 * 5 + 1] * 2
    with pytest.warns(UserWarning, match="a gradient hook"):
        mq.trace(net, x)


@pytest.mark.only("torch")
def test_quantize_layers_keeps_hooks_that_follow_accumulation():
    net, seen = dense(4, 2), []
    net.bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.tolist()))
    mq.quantize_layers(net)(mq.tensor(random(3, 4))).sum().backward()
    assert seen == [[3, 3]]


@pytest.mark.parametrize("call", ["save", "convert", "export"])
def test_leaving_out_a_hook_warns_unless_it_has_only_looked(call):
    x = random(16, 4)
    q = mq.calibrate(mq.quantize(model(lambda self, x: self.fc(x), fc=nn.Linear(4, 2)), example=x), x)
    arguments = {"save": ["q.safetensors"], "export": ["q.onnx"]}.get(call, [])

    def warns(of):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            getattr(mq, call)(q, *arguments)
        found = [item for item in caught if f"mq.{call} leaves out" in str(item.message)]
        assert all(of in str(item.message) and item.filename == __file__ for item in found)
        return bool(found)

    q.fc.register_forward_hook(lambda *_: None)
    assert warns("'fc'")
    mq.predict(q, x)
    assert not warns("")
    handle = q.fc.register_forward_hook(lambda _, args, y: y * (-1 if len(y) > 1 else 1))
    assert warns("'fc'")
    mq.predict(q, x), mq.predict(q, x[:1])
    assert warns("'fc'")
    handle.remove()
    mq.predict(q, x)
    assert not warns("")
    q.register_forward_pre_hook(lambda _, args: (-args[0],))
    assert warns("the model itself")


def test_a_containers_parts_are_found_by_their_place(pair):
    _, graph = pair
    assert graph.stem[1] is part(graph, "stem.1")
    for key in (-1, 3, slice(1)):
        with refused(ValueError, "Index it by one of", "'2'"):
            graph.stem[key]
    with refused(TypeError, "Cannot replace 'stem.2'"):
        graph.stem[2] = framework().nn.Identity()
    with pytest.raises(TypeError, match="not iterable"):
        list(graph.stem)


def test_a_part_cannot_be_given_another_forward_or_swapped_unseen(pair):
    graph = copy.deepcopy(pair[1]).eval()
    with refused(TypeError, "'block.relu.forward'", "quantize_layers"):
        graph.block.relu.forward = lambda x: x
    getattr(graph.block, "_modules" if is_torch() else "_cells")["relu"] = framework().nn.Identity()
    for call in (lambda: mq.predict(graph, X), lambda: mq.save(graph, "net.safetensors")):
        with refused(TypeError, "Cannot replace 'block.relu'"):
            call()
