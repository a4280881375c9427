"""Write a quantized neural network once; train it on PyTorch, TensorFlow or MindSpore."""

from typing import TYPE_CHECKING

from ._base.lazy import lazy_exports
from .version import __version__ as __version__

if TYPE_CHECKING:
    from . import datasets, fixedpoint, nn, ops, optim, quant, workers
    from ._base.errors import AccuracyWarning, Error
    from ._base.rng import seed
    from .backend_api.dispatch import tensor, to_numpy
    from .backend_api.selection import backend
    from .config.config import Config
    from .frontends.trace import trace
    from .inference.predict import evaluate, predict
    from .layerwise.quantize_layers import quantize_layers
    from .nn.gradients import value_and_grad
    from .nn.state import parameters
    from .nn.state_dicts import load_state_dict, state_dict
    from .ptq.calibrate import calibrate
    from .quant.spec import Spec
    from .refining.refine import refine
    from .reports.compare import compare
    from .reports.profile import profile
    from .reports.summary import summary
    from .searching.search import search
    from .train.fit import fit
    from .train.freeze import freeze, unfreeze
    from .workflow.convert import convert
    from .workflow.copy_weights import copy_weights
    from .workflow.export import export
    from .workflow.quantize import quantize
    from .workflow.save_load import load, save

__all__ = [
    "AccuracyWarning",
    "Config",
    "Error",
    "Spec",
    "backend",
    "calibrate",
    "compare",
    "convert",
    "copy_weights",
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
    "refine",
    "save",
    "search",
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

_HOMES = {
    "._base.errors": "AccuracyWarning Error",
    "._base.rng": "seed",
    ".backend_api.dispatch": "tensor to_numpy",
    ".backend_api.selection": "backend",
    ".config.config": "Config",
    ".frontends.trace": "trace",
    ".inference.predict": "evaluate predict",
    ".layerwise.quantize_layers": "quantize_layers",
    ".nn.gradients": "value_and_grad",
    ".nn.state": "parameters",
    ".nn.state_dicts": "load_state_dict state_dict",
    ".ptq.calibrate": "calibrate",
    ".quant.spec": "Spec",
    ".refining.refine": "refine",
    ".reports.compare": "compare",
    ".reports.profile": "profile",
    ".reports.summary": "summary",
    ".searching.search": "search",
    ".train.fit": "fit",
    ".train.freeze": "freeze unfreeze",
    ".workflow.convert": "convert",
    ".workflow.copy_weights": "copy_weights",
    ".workflow.export": "export",
    ".workflow.quantize": "quantize",
    ".workflow.save_load": "load save",
}
__getattr__, __dir__ = lazy_exports(globals(), _HOMES)
