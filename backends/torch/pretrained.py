"""What models of the `transformers` package need. Only a user's own model ever brings that package in."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from multiquant._base import InvalidType
from multiquant.backend_api import contract, selection
from multiquant.nn import layer_adapters

from . import compressed_folder


class Pretrained(contract.Pretrained):
    read_compressed = staticmethod(compressed_folder.read)

    def write_compressed(self, model: Any, folder: Path) -> list[str]:
        if not is_a(model, "PreTrainedModel"):
            raise InvalidType(
                f"The target 'compressed-tensors' is for models of the transformers package, and this is a "
                f"{type(model).__name__}. Call mq.save(model, path, packed=True) for a small file."
            )
        selection.require_extra("compressed-tensors", "The target 'compressed-tensors'")
        return compressed_folder.write(model, folder)

    def sample_inputs(self, model: Any) -> Any:
        return model.dummy_inputs if getattr(model, "main_input_name", None) == "input_ids" else None

    @contextlib.contextmanager
    def without_caches(self, model: Any) -> Iterator[None]:
        """By default, a decoder keeps the keys and values of all its blocks until the call ends."""
        configs = {id(module.config): module.config for module in model.modules() if is_a(module, "PreTrainedModel")}
        caching = [config for config in configs.values() if getattr(config, "use_cache", False) is True]
        try:
            for config in caching:
                config.use_cache = False
            yield
        finally:
            for config in caching:
                config.use_cache = True


def is_a(module: Any, name: str) -> bool:
    return any(kind.__name__ == name and kind.__module__.startswith("transformers.") for kind in type(module).mro())


def warn_when_saved(modules: Iterable[Any]) -> None:
    for module in modules:
        if is_a(module, "PreTrainedModel"):
            layer_adapters.reroute(module, "save_pretrained", _save_pretrained)


def _save_pretrained(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = type(model).save_pretrained(model, *args, **kwargs)
    if any(layer_adapters.sites_in_use(module) for module in model.modules()):
        warnings.warn(
            "save_pretrained has written the float weights and the quantizers' state, from which training can go on. "
            "from_pretrained would give the float model. For the quantized one, call "
            'mq.export(model, folder, target="compressed-tensors"), or mq.save(model, path, packed=True).',
            stacklevel=2,
        )
    return result
