"""Each backend against the contract, and NumPy as the backend that has only the required part."""

import inspect
import pkgutil

import numpy as np
import pytest
from helpers import python, random, refused, succeeded

import multiquant as mq
from multiquant import nn
from multiquant.backend_api import contract, selection


def members(kind):
    """A class's public methods and attributes, or for the module base class its hooks."""
    names = {*vars(kind), *inspect.get_annotations(kind)}
    return {name for name in names if not name.startswith("__" if kind is contract.Host else "_")}


def parameters(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def test_the_backend_has_every_required_member():
    package = selection.load(mq.backend())
    host = nn.ReLU()
    for kind, provider in (
        (contract.RequiredOps, package.OPS),
        (contract.RequiredRuntime, package.RUNTIME),
        (contract.Host, host),
    ):
        assert {name for name in members(kind) if not hasattr(provider, name)} == set()
    assert isinstance(host, package.RUNTIME.HOST) and isinstance(host, package.RUNTIME.MODULE_TYPE)


@pytest.mark.parametrize("module", contract.PARTS)
def test_an_optional_part_overrides_only_what_the_contract_has(module):
    """A misspelt override would leave the default in force without a word."""
    default, part = contract.PARTS[module], selection.part(module)
    assert isinstance(part, default)
    assert members(type(part)) - {"interop"} <= members(default)
    for name in members(default):
        if inspect.isfunction(getattr(default, name, None)):
            assert parameters(getattr(part, name)) == parameters(getattr(default, name)), name


@pytest.mark.only("numpy")
def test_numpy_provides_no_optional_part():
    assert {item.name for item in pkgutil.iter_modules(selection.load("numpy").__path__)} == {"ops", "runtime"}
    assert all(type(selection.part(module)) is default for module, default in contract.PARTS.items())


@pytest.mark.only("numpy")
@pytest.mark.filterwarnings("error")
def test_the_required_part_is_enough_for_all_but_training():
    x, net = random(8, 4), nn.Sequential(nn.Linear(4, 3), nn.BatchNorm(3), nn.ReLU())
    q = mq.calibrate(mq.quantize(net, example=x), x)
    mq.save(q, "q.safetensors")
    np.testing.assert_array_equal(mq.predict(mq.load("q.safetensors"), x), mq.convert(q)(x))
    assert mq.quantize_layers(net)(x).shape == (8, 3)
    assert (mq.workers.index(), mq.workers.count()) == (0, 1)
    assert mq.quant.fake_quant(np.float32([np.inf, 3e38, 0.3]), 0.25, 0, -7, 7).tolist() == [1.75, 1.75, 0.25]
    variable = mq.fixedpoint.NonTrackVariable()
    variable.init_var(x)
    np.testing.assert_array_equal(variable.var, x)
    with refused(ValueError, "numpy backend has no gradients"):
        mq.value_and_grad(mq.ops.sum)(x)


@pytest.mark.only("numpy")
def test_a_part_without_a_default_says_what_is_missing():
    from multiquant.frontends.native.capture import capture_native

    with refused(TypeError, "numpy backend has no importer"):
        capture_native(object(), [random(2, 3)])
    with refused(TypeError, "numpy backend cannot quantize a native object"):
        selection.part("layers").attach(object(), {})


@pytest.mark.slow
def test_numba_loads_only_when_a_kernel_runs():
    script = """
import sys
import numpy as np
import multiquant as mq
from multiquant import nn
mq.quant.fake_quant(np.ones(3, "float32"), 0.25, 0, -7, 7)
nn.Linear(3, 2)(np.ones((1, 3), "float32"))
print("numba" in sys.modules)
"""
    assert succeeded(python("-c", script, MULTIQUANT_BACKEND=mq.backend())).strip() == "False"
