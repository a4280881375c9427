"""TensorLayer's helpers. They take a model where TensorFlow 1 had global collections."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..._base import InvalidValue, checks
from ...backend_api import Variable, framework_of, selection, to_numpy
from ...ir.graph import unique
from ...ir.names import join
from ...nn import state
from . import initializers

_TENSORLAYER_NAMES = {"weight": ("weights", "filters"), "bias": ("biases",)}
_warned: set[str] = set()


def _warn_once(message: str, depth: int = 3) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, DeprecationWarning, stacklevel=depth)


def _is_verbose(verbose: bool, printable: bool | None) -> bool:
    if printable is None:
        return verbose
    _warn_once("printable= is the old name of verbose=. Use verbose=.", depth=4)
    return printable


def list_remove_repeat(x: Iterable[Any]) -> list[Any]:
    """A new list of the first occurrences. Tensors and arrays count as repeats only if they are one object."""
    kept: list[Any] = []
    for item in x:
        if not any(
            item is other or (not _is_tensor(item) and not _is_tensor(other) and item == other) for other in kept
        ):
            kept.append(item)
    return kept


def _is_tensor(value: Any) -> bool:
    return framework_of(value) != "" or getattr(value, "ndim", 0) > 0


def _scopes(path: str, module: Any) -> list[str]:
    """The names that find a module: its `name=` if it has one, and its path with dots and with slashes."""
    return [*filter(None, [getattr(module, "_label", None)]), path, path.replace(".", "/")]


def _variables(model: Any, train_only: bool) -> list[tuple[list[str], Variable]]:
    """Each variable with the names that find it. The first is the one to show."""
    modules, found = state.modules(model), []
    for dotted, variable in (state.parameters if train_only else state.variables)(model).items():
        path, _, leaf = dotted.rpartition(".")
        leaves = (leaf, *_TENSORLAYER_NAMES.get(leaf, ()))
        scopes = _scopes(path, modules.get(path))
        given = [variable._given_name] if hasattr(variable, "_given_name") else []
        labelled = [f"{scopes[0]}/{leaf}"] if scopes[0] != path else []
        found.append(
            ([*given, *labelled, dotted, *(f"{scope}/{name}" for scope in scopes for name in leaves)], variable)
        )
    return found


def _show(rows: Sequence[tuple[str, Any]]) -> None:
    for index, (name, variable) in enumerate(rows):
        print(f"{index:3}  {'' if variable is None else tuple(variable.shape)!s:20}  {name}")


def get_layers_with_name(
    net: Any, name: str = "", verbose: bool = False, *, printable: bool | None = None
) -> list[Any]:
    """The layers inside `net` whose `name=` or path contains `name`. `verbose` prints them."""
    from ...nn.quantizer_factory import SLOTS  # importing it settles the backend

    found = [
        (scopes[0], module)
        for path, module in state.modules(net).items()
        if (scopes := _scopes(path, module))[0] and not set(path.split(".")) & set(SLOTS)
        if any(name in scope for scope in scopes)
    ]
    if _is_verbose(verbose, printable):
        _show([(label, getattr(module, "weight", None)) for label, module in found])
    return [module for _, module in found]


def get_variables_with_name(
    model: Any,
    name: str | None = None,
    train_only: bool = True,
    verbose: bool = False,
    *,
    printable: bool | None = None,
) -> list[Variable]:
    """The variables whose name, such as "fc1/weight" or "body.0.weight", contains `name`."""
    if name is None:
        raise InvalidValue("get_variables_with_name needs a name, as in get_variables_with_name(model, 'dense').")
    found = [(names[0], item) for names, item in _variables(model, train_only) if any(name in x for x in names)]
    if _is_verbose(verbose, printable):
        _show(found)
    return [variable for _, variable in found]


def get_collection_trainable(model: Any, name: str = "") -> list[Variable]:
    """The trainable variables that belong directly to the layer or scope called `name`."""

    def parents(names: list[str]) -> set[str]:
        scopes = {full.rpartition("/")[0] for full in names if "/" in full}
        return scopes | {scope.rpartition("/")[2] for scope in scopes}

    return [variable for names, variable in _variables(model, True) if name in parents(names)]


def print_all_variables(model: Any, train_only: bool = False) -> None:
    """Print each variable's index, shape and name."""
    _show([(names[0], variable) for names, variable in _variables(model, train_only)])


def get_variable_with_initializer(
    scope_name: str,
    var_name: str,
    shape: Sequence[int],
    init: initializers.Initializer = initializers.normal,
    trainable: bool = True,
) -> Variable:
    """Create a variable that the other helpers find as "scope_name/var_name". Assign it to an attribute of a module."""
    sizes = tuple(checks.whole(size, "Each size in shape", minimum=0) for size in shape)
    values = initializers.draw(initializers.checked(init, "init"), sizes, "init")
    variable = selection.runtime().variable(values, trainable=bool(trainable), buffer=False)
    variable._given_name, variable._given_init = f"{scope_name}/{var_name}", init
    return variable


def initialize_global_variables(model: Any) -> None:
    """Deprecated. Run the initializers of the library's layers, and of `get_variable_with_initializer`, again."""
    if model is None:
        raise InvalidValue("initialize_global_variables got None. Pass the model; there is no session.")
    _warn_once("initialize_global_variables is not needed: variables get their values when a layer is made.")
    values = state.state_dict(model)
    for path, module in state.modules(model).items():
        fresh = module._fresh_state() if hasattr(module, "_fresh_state") else {}
        values |= {key: value for name, value in fresh.items() if (key := join(path, name)) in values}
    for name, variable in state.variables(model).items():
        if hasattr(variable, "_given_init"):
            values[name] = initializers.draw(variable._given_init, values[name].shape, "init")
    state.load_state_dict(model, values)


def initialize_rnn_state(state: Any, feed_dict: Any = None) -> Any:
    """A recurrent state as NumPy: an array, or a tuple, which is (c, h) if the state has those fields.

    `feed_dict`, a mapping or a list of pairs, gives values to use in place of some of its tensors.
    """
    if feed_dict is not None:
        _warn_once("feed_dict belongs to TensorFlow 1 sessions. Pass the values themselves as the state.")
    pairs = list(feed_dict.items() if isinstance(feed_dict, Mapping) else feed_dict or ())
    # A TensorFlow tensor can be a key only through its ref().
    fed = {id(key.deref() if hasattr(key, "deref") else key): value for key, value in pairs}

    def convert(part: Any) -> Any:
        part = fed.get(id(part), part)
        if hasattr(part, "c") and hasattr(part, "h"):
            part = part.c, part.h
        return tuple(map(convert, part)) if isinstance(part, tuple) else to_numpy(part)

    return convert(state)


def merge_networks(layers: Sequence[Any] | None = None) -> Any:
    """Attach the other networks to the first, so that they train and save with it, and return the first.

    It also gets TensorLayer's lists `all_params` and `all_layers`, and the dict `all_drop` of
    dropout rates by path, in which a later network's entry wins.
    """
    from ...nn.layers import Dropout  # importing it settles the backend

    if not layers:
        raise InvalidValue(f"merge_networks got {layers!r}. Pass a list of one or more networks.")
    first, *others = networks = list_remove_repeat(layers)
    listed = {
        "all_params": list_remove_repeat(item for net in networks for item in state.parameters(net).values()),
        "all_layers": list_remove_repeat(item for net in networks for item in get_layers_with_name(net) or [net]),
        "all_drop": {
            path: module.p
            for net in networks
            for path, module in state.modules(net).items()
            if isinstance(module, Dropout)
        },
    }
    for other in others:
        if not any(other is module for module in state.modules(first).values()):
            setattr(first, unique("merged", dir(first), start=1), other)
    vars(first).update(listed)
    return first


def set_name_reuse(enable: bool = True) -> None:
    """Deprecated, and does nothing."""
    _warn_once("set_name_reuse does nothing: names need not be unique. To share weights, call one layer twice.")
