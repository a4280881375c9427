"""The warning about what a model has and its graph lacks."""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from .. import nn
from .._base import quote_names
from ..backend_api import Importer, selection
from ..nn.module import TOOLS

_MODE_METHODS = ("train", "eval", "set_train")
_LIBRARIES = (*selection.FRAMEWORKS, "keras", "multiquant")
# Every Hugging Face model has these overrides, which only choose kernels.
_HARMLESS = ("PreTrainedModel.train", "PreTrainedModel.eval")


def warn_of_dropped(modules: Mapping[str, Any], of_the_whole: Sequence[str], stacklevel: int) -> None:
    """`modules` are the model's, by path. `stacklevel` counts from the caller."""
    importer: Importer = selection.part("importer")
    places: dict[str, list[str]] = defaultdict(list)
    name = type(modules[""]).__name__
    for path, module in modules.items():
        for what in (*_features(importer, module), *_mode_overrides(module)):
            places[what].append(path or name)
    dropped = [*(f"{what} (of {quote_names(paths, 3)})" for what, paths in places.items()), *of_the_whole]
    if dropped:
        warnings.warn(
            f"The graph of {name} does not keep {'; '.join(dropped)}. mq.quantize_layers keeps the model as it is.",
            stacklevel=stacklevel + 1,
        )


def _features(importer: Importer, module: Any) -> list[str]:
    if not isinstance(module, nn.Module) and not _is_librarys(type(module), ("multiquant",)):
        return importer.dropped(module)
    hooks = ["a hook, which you can register again on the result"] if TOOLS.has_hooks(module) else []
    return hooks + [what for what in importer.dropped(module) if what == "a gradient hook"]


def _mode_overrides(module: Any) -> list[str]:
    """They are not called to see what they do, since some change weights, as those that merge a LoRA."""
    bases = [base for base in type(module).__mro__ if _is_librarys(base)]
    methods = {name: getattr(module, name) for name in _MODE_METHODS if any(name in vars(base) for base in bases)}
    return [
        f"an overridden {name}(), so call mq.freeze on the layers that it keeps from training"
        for name, method in methods.items()
        if not _is_librarys(method) and getattr(method, "__qualname__", "") not in _HARMLESS
    ]


def _is_librarys(definition: Any, libraries: Sequence[str] = _LIBRARIES) -> bool:
    return str(getattr(definition, "__module__", "")).partition(".")[0] in libraries
