"""Write a quantized neural network once; train it on PyTorch, TensorFlow or MindSpore."""

import importlib
from typing import TYPE_CHECKING, Any

from .version import __version__ as __version__

if TYPE_CHECKING:
    from . import datasets, fixedpoint, nn, ops, optim, quant
    from .dispatch import tensor, to_numpy
    from .errors import Error
    from .graph.trace import trace
    from .nn.gradients import value_and_grad
    from .nn.state import load_state_dict, parameters, state_dict
    from .quant.spec import Spec
    from .reports.compare import compare
    from .reports.profile import profile
    from .reports.summary import summary
    from .rng import seed
    from .selection import backend
    from .workflow.calibrate import calibrate
    from .workflow.config import Config
    from .workflow.convert import convert
    from .workflow.export import export
    from .workflow.files import load, save
    from .workflow.fit import fit
    from .workflow.freeze import freeze, unfreeze
    from .workflow.inference import evaluate, predict
    from .workflow.quantize import quantize
    from .workflow.quantize_layers import quantize_layers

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
]

# Names load at first use, because most of them settle the backend and import its framework.
_HOMES = {
    "Config": "workflow.config",
    "Error": "errors",
    "Spec": "quant.spec",
    "backend": "selection",
    "calibrate": "workflow.calibrate",
    "compare": "reports.compare",
    "convert": "workflow.convert",
    "evaluate": "workflow.inference",
    "export": "workflow.export",
    "fit": "workflow.fit",
    "freeze": "workflow.freeze",
    "load": "workflow.files",
    "load_state_dict": "nn.state",
    "parameters": "nn.state",
    "predict": "workflow.inference",
    "profile": "reports.profile",
    "quantize": "workflow.quantize",
    "quantize_layers": "workflow.quantize_layers",
    "save": "workflow.files",
    "seed": "rng",
    "state_dict": "nn.state",
    "summary": "reports.summary",
    "tensor": "dispatch",
    "to_numpy": "dispatch",
    "trace": "graph.trace",
    "unfreeze": "workflow.freeze",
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
