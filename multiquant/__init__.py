"""Write a quantized neural network once; train it on PyTorch, TensorFlow or MindSpore."""

import importlib
from typing import TYPE_CHECKING, Any

from .version import __version__ as __version__

if TYPE_CHECKING:
    from . import datasets, fixedpoint, nn, ops, optim, quant, workers
    from ._base.errors import Error
    from ._base.rng import seed
    from .backend_api.dispatch import tensor, to_numpy
    from .backend_api.selection import backend
    from .config.config import Config
    from .frontends.trace import trace
    from .inference.predict import evaluate, predict
    from .layerwise.quantize_layers import quantize_layers
    from .nn.gradients import value_and_grad
    from .nn.state import load_state_dict, parameters, state_dict
    from .ptq.calibrate import calibrate
    from .quant.spec import Spec
    from .reports.compare import compare
    from .reports.profile import profile
    from .reports.summary import summary
    from .train.fit import fit
    from .train.freeze import freeze, unfreeze
    from .workflow.convert import convert
    from .workflow.export import export
    from .workflow.quantize import quantize
    from .workflow.save_load import load, save

__all__ = [
    "Config",
    "Error",
    "Spec",
    "backend",
    "calibrate",
    "compare",
    "convert",
    "datasets",
    "evaluate",
    "export",
    "fit",
    "fixedpoint",
    "freeze",
    "load",
    "load_state_dict",
    "nn",
    "ops",
    "optim",
    "parameters",
    "predict",
    "profile",
    "quant",
    "quantize",
    "quantize_layers",
    "save",
    "seed",
    "state_dict",
    "summary",
    "tensor",
    "to_numpy",
    "trace",
    "unfreeze",
    "value_and_grad",
    "workers",
]

# Names load at first use, because most of them settle the backend and import its framework.
_HOMES = {
    "Config": "config.config",
    "Error": "_base.errors",
    "Spec": "quant.spec",
    "backend": "backend_api.selection",
    "calibrate": "ptq.calibrate",
    "compare": "reports.compare",
    "convert": "workflow.convert",
    "evaluate": "inference.predict",
    "export": "workflow.export",
    "fit": "train.fit",
    "freeze": "train.freeze",
    "load": "workflow.save_load",
    "load_state_dict": "nn.state",
    "parameters": "nn.state",
    "predict": "inference.predict",
    "profile": "reports.profile",
    "quantize": "workflow.quantize",
    "quantize_layers": "layerwise.quantize_layers",
    "save": "workflow.save_load",
    "seed": "_base.rng",
    "state_dict": "nn.state",
    "summary": "reports.summary",
    "tensor": "backend_api.dispatch",
    "to_numpy": "backend_api.dispatch",
    "trace": "frontends.trace",
    "unfreeze": "train.freeze",
    "value_and_grad": "nn.gradients",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        globals()[name] = getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
        return globals()[name]
    if name in __all__:
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
