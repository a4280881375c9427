"""The example that a model is traced on, and how its arrays are passed."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from .._base import InvalidType, InvalidValue
from ..backend_api import Array, Function, numeric_array
from ..ir.model import Model
from ..ir.signature import is_setting, setting_text
from ..simulate.graph_model import GraphModel
from .call_signature import takes_keyword, takes_one_dict


@dataclasses.dataclass(frozen=True)
class Example:
    """
    Attributes:
        keywords: For an example that is a dict, the key of each array.
        settings: Its other entries, such as `output_hidden_states=True`. The graph is made for these values.
        is_bundle: Whether the model takes the dict as one argument.
    """

    arrays: Sequence[Array] = ()
    keywords: tuple[str, ...] = ()
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    is_bundle: bool = False

    def given(self, tensors: Sequence[Any]) -> Any:
        """The arguments with these tensors in place of the arrays: a list, or a dict of keywords."""
        named = dict(zip(self.keywords, tensors, strict=False)) | dict(self.settings)
        return [named] if self.is_bundle else named if self.keywords else list(tensors)

    def passed_to(self, function: Function, tensors: Sequence[Any]) -> Any:
        given = self.given(tensors)
        return function(**given) if isinstance(given, dict) else function(*given)

    def named(self, model: Model) -> Model:
        """The model, with the keys on its inputs."""
        nodes, settings = list(model.graph.nodes), tuple(setting_text(*item) for item in self.settings.items())
        for index, keyword in enumerate(self.keywords):
            attrs = {"keyword": keyword} | ({"settings": settings} if settings and not index else {})
            nodes[index] = dataclasses.replace(nodes[index], attrs=nodes[index].attrs | attrs)
        return model.with_graph(nodes=tuple(nodes))


def read_example(model: Any, example: Any) -> Example:
    if not isinstance(example, Mapping):
        return Example(_arrays(example if isinstance(example, tuple) or _is_list_of_arrays(example) else (example,)))
    if isinstance(model, GraphModel):
        return Example(_arrays(model._ordered((), dict(example))))
    settings = {key: value for key, value in example.items() if is_setting(value)}
    keywords = tuple(key for key in example if key not in settings)
    if not keywords or not all(isinstance(key, str) and key.isprintable() and key.strip() for key in example):
        raise InvalidType(f"An example that is a dict must map argument names to arrays, but got {example!r:.80}.")
    is_bundle = takes_one_dict(model, example, "The example")
    # A cache of keys and values is no tensor, and only serves a later call.
    if hasattr(getattr(model, "config", None), "use_cache") and not is_bundle and takes_keyword(model, "use_cache"):
        settings.setdefault("use_cache", False)
    return Example(_arrays([example[key] for key in keywords]), keywords, settings, is_bundle)


def _arrays(given: Sequence[Any]) -> list[Array]:
    check_flat(given, "The example's inputs")
    arrays = [numeric_array(item, "The example") for item in given]
    if any(array.ndim == 0 for array in arrays):
        raise InvalidValue("The example needs a batch axis first. Pass x[:1], not x[0].")
    return arrays


def check_flat(items: Sequence[Any], what: str) -> None:
    if any(isinstance(item, tuple) and item and hasattr(item[0], "shape") for item in items):
        raise InvalidType(f"{what} are nested in tuples. Give each its own place, as in forward(x, h, c).")


def _is_list_of_arrays(example: Any) -> bool:
    return isinstance(example, list) and all(hasattr(item, "shape") for item in example)
