"""Names for the layers of an ONNX file, and the constants that become their trainable variables."""

import re
from typing import Any

from ...backend_api import Array
from ...ir.graph import StateInfo, unique
from ...ir.names import join, scopes_of
from ..naming import portable
from .program import Step

LAYERS = ("Conv", "ConvTranspose", "Gemm", "Dense", "MatMul", "Gather", "PRelu", "LSTM", "GRU", "RNN", "Normalization")
_OWN_NAMES = re.compile(r"(weight|bias|running|constant|draws|input|output|narrow|gain)(_\w*)?|\w+_quant")
_MOST_LEVELS, _LONGEST_PART = 16, 60


def _path(parts: list[str]) -> str:
    """torch writes a nested module as "layer1/layer1.0"."""
    kept = [part for part, after in zip(parts, [*parts[1:], ""], strict=True) if not after.startswith(part + ".")]
    words = [re.sub(r"\W+", "_", word, flags=re.ASCII).strip("_")[:_LONGEST_PART] for word in ".".join(kept).split(".")]
    return portable(".".join(word + "_" * bool(_OWN_NAMES.fullmatch(word)) for word in words[-_MOST_LEVELS:] if word))


class Variables:
    """Shared by all traces of a file, so that they agree on names."""

    def __init__(self) -> None:
        self.values: dict[str, Array] = {}
        self.state: dict[str, StateInfo] = {}
        self.modules: set[str] = set()
        self._layers: dict[Step, str] = {}
        self._names: dict[Any, str] = {}
        self._taken: set[str] = set()

    def scope_of(self, step: Step) -> str:
        path = _path(step.name.split("/")[:-1]) if "/" in step.name else ""
        self.modules.update(scopes_of(path))
        return path

    def layer_of(self, step: Step, weight_name: str) -> str:
        """A path of the step's own, from its weight's name if the exporter has kept that, or else from its scope."""
        if step not in self._layers:
            named = _path([weight_name.removesuffix(".weight")]) if weight_name.endswith(".weight") else ""
            path = named or self.scope_of(step) or step.op.lower()
            self._layers[step] = unique(path, self._taken)
            self._taken.add(self._layers[step])
            self.modules.update(scopes_of(self._layers[step]))
        return self._layers[step]

    def name_of(self, key: Any) -> str | None:
        return self._names.get(key)

    def add(self, key: Any, path: str, role: str, value: Array) -> str:
        name = self._names[key] = unique(join(path, role), self.values)
        self.values[name] = value
        self.state[name] = StateInfo(value.shape, value.dtype.name, buffer=role.startswith("running"))
        return name
