"""State in a native model's layout is not loaded as a graph model's, nor the reverse."""

import contextlib
import copy

import numpy as np
import pytest
from helpers import array, assert_same_state, calibrated, python, random, refused, succeeded, with_state
from native_layers import dense, framework, sequential, subclassed

import multiquant as mq
from multiquant import nn

pytestmark = [pytest.mark.only("torch", "tensorflow", "mindspore"), pytest.mark.filterwarnings("error:.*layout")]
by_name = pytest.mark.only("torch", "mindspore")
WEIGHT = "kernel" if mq.backend() == "tensorflow" else "weight"
X = random(8, 1, 1, 2) if mq.backend() == "tensorflow" else random(8, 2)
FIRST, SECOND = [[0, 1], [0, 0]], [[1, 2], [3, 4]]


def square(values=FIRST, outputs=2):
    """A native model with one weight that tracing transposes. On Keras, a dense layer's is not."""
    layer = framework().layers.Conv2DTranspose(outputs, 1) if mq.backend() == "tensorflow" else dense(2, outputs)
    model = subclassed(lambda self, x: self.fc(x), fc=layer)
    mq.predict(model, X)
    return with_state(model, {f"fc.{WEIGHT}": np.resize(values, (outputs, 2)), "fc.bias": 0})


def traced(model):
    return mq.trace(model, X)


def quantized(model):
    return calibrated(model, X)


def by_mq(source, destination):
    mq.load_state_dict(destination, mq.state_dict(source))


def by_mq_file(source, destination):
    mq.save(source, "saved")
    mq.load("saved", into=destination)


def by_state_dict(source, destination):
    destination.load_state_dict(source.state_dict(), strict=False)


def by_file(source, destination):
    f = framework()
    if mq.backend() == "torch":
        f.save(source.state_dict(), "saved")
        destination.load_state_dict(f.load("saved"), strict=False)
    else:
        f.save_checkpoint(source, "saved.ckpt")
        f.load_param_into_net(destination, f.load_checkpoint("saved.ckpt"))


def by_list(source, destination):
    destination.set_weights(source.get_weights())


def around(model):
    """A graph model is a Keras layer, and only a model has `save_weights`."""
    outer = subclassed(lambda self, x: self.body(x), body=model)
    outer(X, training=False)
    return outer


def by_keras_file(source, destination):
    around(source).save_weights("saved.weights.h5")
    around(destination).load_weights("saved.weights.h5")


OWN = [by_list, by_keras_file] if mq.backend() == "tensorflow" else [by_state_dict, by_file]
LOADERS = [by_mq, by_mq_file, *OWN]


@contextlib.contextmanager
def refused_unchanged(model):
    before = mq.state_dict(model)
    with pytest.raises(ValueError, match=r"mq\.copy_weights"):
        yield
    assert_same_state(mq.state_dict(model), before)


@pytest.mark.parametrize("load", LOADERS)
@pytest.mark.parametrize("graph_of", [traced, quantized])
@pytest.mark.parametrize("outputs", [2, 3])
def test_a_graph_model_refuses_the_state_of_the_model_that_it_came_from(load, graph_of, outputs):
    model = square(outputs=outputs)
    graph = graph_of(model)
    with refused_unchanged(graph):
        load(model, graph)


@pytest.mark.parametrize("load", LOADERS)
def test_a_quantized_model_refuses_a_native_state_with_other_values(load):
    q = quantized(square())
    with refused_unchanged(q):
        load(square(SECOND), q)


@pytest.mark.parametrize("load", LOADERS)
def test_a_traced_model_does_not_take_a_native_state_with_other_values_in_silence(load):
    graph = traced(square())
    if load in (by_state_dict, by_file, by_list):  # version 0.1.0 saved a traced model's state in the same form
        with pytest.warns(UserWarning, match=r"'fc\.(weight|kernel)'.*mq\.copy_weights"):
            load(square(SECOND), graph)
    else:
        with refused_unchanged(graph):
            load(square(SECOND), graph)


@pytest.mark.parametrize("load", LOADERS[:2] if mq.backend() == "tensorflow" else LOADERS)
@pytest.mark.parametrize("outputs", [2, 3])
def test_a_native_model_refuses_a_quantized_models_state(load, outputs):
    model = square(SECOND, outputs)
    with refused_unchanged(model):
        load(quantized(square(outputs=outputs)), model)


@pytest.mark.parametrize("load", LOADERS[: {"torch": 4, "mindspore": 3}.get(mq.backend(), 2)])
def test_a_native_model_refuses_a_traced_models_state(load):
    model = square(SECOND)
    with refused_unchanged(model):
        load(copy.deepcopy(traced(square())), model)


@pytest.mark.parametrize("load", LOADERS)
@pytest.mark.parametrize("graph_of", [quantized, lambda model: model], ids=["quantized", "native"])
def test_state_loads_into_the_kind_of_model_that_saved_it(load, graph_of):
    source, destination = graph_of(square()), graph_of(square(SECOND))
    load(source, destination)
    assert_same_state(mq.state_dict(destination), mq.state_dict(source))


def test_copy_weights_is_the_way():
    graph, model = traced(square(SECOND)), square(SECOND)
    mq.copy_weights(mq.copy_weights(square(), graph), model)
    for result in (graph, model):
        np.testing.assert_array_equal(mq.predict(result, X), X @ array(FIRST).T)


def test_merging_or_filtering_a_dict_does_not_hide_its_layout():
    q, model = quantized(square()), square(SECOND)
    with refused(ValueError, f"'fc.{WEIGHT}' in a native model's layout", "mq.copy_weights"):
        mq.load_state_dict(q, mq.state_dict(q) | mq.state_dict(model))
    with refused(ValueError, f"'fc.{WEIGHT}' in multiquant's layout", "mq.copy_weights"):
        mq.load_state_dict(model, {name: x for name, x in mq.state_dict(q).items() if "quant" not in name})


def test_plain_arrays_load_as_earlier_releases_saved_them():
    source, destination = quantized(square()), quantized(square(SECOND))
    np.savez("saved.npz", **mq.state_dict(source))
    with np.load("saved.npz") as saved:
        mq.load_state_dict(destination, saved)
    assert_same_state(mq.state_dict(destination), mq.state_dict(source))


def test_an_array_of_unknown_layout_loads_with_a_warning():
    q = quantized(square())
    with pytest.warns(UserWarning, match="read as multiquant's"):
        with_state(q, {f"fc.{WEIGHT}": SECOND})
    assert mq.state_dict(q)[f"fc.{WEIGHT}"].reshape(2, 2).tolist() == SECOND


@by_name
def test_weights_that_were_converted_by_hand_load():
    q, model = quantized(square()), square(SECOND)
    state = mq.state_dict(q)
    mq.load_state_dict(model, {"fc.weight": state["fc.weight"].T, "fc.bias": state["fc.bias"]})
    assert mq.state_dict(model)["fc.weight"].tolist() == FIRST


@by_name
def test_the_check_reaches_parts_and_wrappers():
    model = square()
    q = quantized(model)
    for ours, theirs in ((q.fc, model.fc), (sequential(q), sequential(model))):
        for source, destination in ((ours, theirs), (theirs, ours)):
            with refused_unchanged(destination):
                by_state_dict(source, destination)


@by_name
def test_a_model_that_holds_both_kinds_loads_its_own_state():
    source, destination = (sequential(square(values), quantized(square(values))) for values in (FIRST, SECOND))
    by_file(source, destination)
    assert_same_state(mq.state_dict(destination), mq.state_dict(source))


@by_name
def test_a_model_from_quantize_layers_has_the_native_layout():
    layered, model, q = mq.calibrate(mq.quantize_layers(square(SECOND)), X), square(), quantized(square())
    by_file(layered, model)
    assert mq.state_dict(model)["fc.weight"].tolist() == SECOND
    for source, destination in ((layered, q), (q, layered)):
        with refused_unchanged(destination):
            by_file(source, destination)


@by_name
def test_an_mq_layer_and_a_native_one_refuse_each_others_state():
    for ours in (nn.Linear(2, 2), traced(nn.Linear(2, 2))):
        for source, destination in ((ours, dense(2, 2)), (dense(2, 2), ours)):
            with refused_unchanged(destination):
                by_mq(source, destination)


@pytest.mark.only("mindspore")
def test_load_checkpoint_is_checked_after_a_prefix_too():
    ms, q, model = framework(), quantized(square()), square(SECOND)
    for source, destination in ((q, model), (model, q)):
        ms.save_checkpoint([{"name": f"net.{x.name}", "data": x} for x in source.get_parameters()], "saved.ckpt")
        with refused_unchanged(destination):
            ms.load_checkpoint("saved.ckpt", destination)


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("graph_of", [traced, quantized])
def test_a_keras_model_refuses_a_graph_models_weights_file(graph_of):
    model = square(SECOND)
    before = mq.state_dict(model)
    with pytest.raises(ValueError, match="expected 2 variables"):
        by_keras_file(graph_of(square()), model)
    assert_same_state(mq.state_dict(model), before)


@pytest.mark.only("torch")
def test_a_kernel_can_keep_its_shape_without_being_a_cube():
    x, model = random(4, 2, 5), sequential(framework().nn.Conv1d(2, 3, 3))
    unmarked = {name: value.clone() for name, value in calibrated(model, x).state_dict().items()}
    with refused_unchanged(model):
        model.load_state_dict(unmarked, strict=False)


@pytest.mark.only("tensorflow")
def test_a_functional_model_around_a_graph_model_refuses_the_native_models_file():
    keras = framework()
    model, inputs = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)]), keras.Input((2,))
    model.save_weights("saved.weights.h5")
    q = calibrated(model, random(4, 2))
    with refused_unchanged(q):
        keras.Model(inputs, q(inputs)).load_weights("saved.weights.h5")


@pytest.mark.only("tensorflow")
def test_a_weights_file_loads_as_earlier_releases_saved_it():
    import h5py

    source, destination = traced(square()), traced(square(SECOND))
    around(source).save_weights("saved.weights.h5")
    with h5py.File("saved.weights.h5", "a") as file:
        del file["body/fc/vars/multiquant_layout"]
    around(destination).load_weights("saved.weights.h5")
    assert_same_state(mq.state_dict(destination), mq.state_dict(source))


@pytest.mark.only("torch")
@pytest.mark.slow
def test_torch_is_left_alone_until_there_is_something_to_guard_and_its_files_need_no_multiquant():
    framework().save(quantized(square()).state_dict(), "saved")
    program = """
import sys, torch
assert torch.load("saved")["fc.weight"].tolist() == [[0, 0], [1, 0]] and "multiquant" not in sys.modules
before = torch.nn.Module.load_state_dict
import multiquant as mq
mq.trace(mq.nn.Linear(2, 2), torch.ones(1, 2))
assert torch.nn.Module.load_state_dict is before
"""
    succeeded(python("-c", program))


@pytest.mark.only("torch")
def test_an_optimizers_state_in_the_other_layout_is_refused():
    import torch

    net = torch.nn.Linear(3, 2)
    models = net, mq.trace(net, np.ones((2, 3), np.float32)).train()
    optimizers = [torch.optim.AdamW(model.parameters(), fused=True) for model in models]
    for model, optimizer in zip(models, optimizers, strict=True):
        model(torch.ones(2, 3)).sum().backward()
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    for one, other in (optimizers, optimizers[::-1]):
        with pytest.raises(ValueError, match="start a new optimizer"):
            one.load_state_dict(other.state_dict())
