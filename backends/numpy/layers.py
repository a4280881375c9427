"""NumPy has no layers of its own, so `quantize_layers` meets only those of `mq.nn`."""

import copy
from collections.abc import Mapping
from typing import Any

from multiquant._base.errors import InvalidType
from multiquant.nn.layer_adapters import Description, Layers


class _Layers:
    NUMBERS_NAMES = False

    def copy_model(self, model: Any) -> Any:
        return copy.deepcopy(model)

    def describe(self, layer: Any) -> Description | None:
        return None

    def attach(self, layer: Any, quantizers: Mapping[str, Any]) -> None:
        raise InvalidType(f"The numpy backend has no native layers, but got a {type(layer).__name__}. Use mq.nn.")

    def finish(self, model: Any, modules: Mapping[str, Any]) -> None:
        pass

    def hold_statistics(self, layer: Any, held: bool) -> None:
        pass


LAYERS: Layers = _Layers()
