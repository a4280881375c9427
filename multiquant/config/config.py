"""`Config`, which tells `quantize` how to quantize each node."""

import dataclasses
import fnmatch
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .._base import InvalidType, InvalidValue, as_path, atomic, nearest
from ..quant.spec import ROLES, Spec
from ..targets.catalog import target_named
from .settings import KEYS, checked

Rules = list[tuple[str, dict[str, Any]]]


@dataclasses.dataclass(frozen=True)
class Config:
    """How to quantize a model.

    Attributes:
        weights: The spec for weights, a quantizer module to copy for each weight, or a function
            from the number of channels to such a module.
        activations: The spec, module or function for each node's output.
        delay: The number of the model's first training call that is quantized. Earlier calls run in float.
        freeze_bn_delay: The training call from which BatchNorm uses its running statistics, and
            stops updating them. None means never.
        overrides: Maps a glob over node and module names to "float", or to a dict of `weights`,
            `activations` and `delay`. Later entries win, key by key.
        target: The runtime that the model is for: "onnxruntime", "openvino", "litert", "tflite-micro", "ethos-u"
            or "c". Eval mode then has that runtime's arithmetic, and `quantize` refuses what it cannot run.
    """

    weights: Any = "int8/channel"
    activations: Any = "uint8"
    _: dataclasses.KW_ONLY
    delay: int = 0
    freeze_bn_delay: int | None = None
    overrides: Mapping[str, Any] | None = None
    target: str | None = None

    def __post_init__(self) -> None:
        if target := target_named(self.target):
            object.__setattr__(self, "target", target.name)
        defaults_of(self)
        if self.freeze_bn_delay is not None:
            checked("freeze_bn_delay", self.freeze_bn_delay, "Config")
        if self.overrides is not None:
            if not isinstance(self.overrides, Mapping):
                raise InvalidType(
                    f"overrides must be a dict such as {{'head': 'float'}}, but got {self.overrides!r:.80}."
                )
            # A copy, so that editing the caller's dict does not change a frozen config.
            copied = {key: dict(item) if isinstance(item, Mapping) else item for key, item in self.overrides.items()}
            object.__setattr__(self, "overrides", copied)
        rules_of(self)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Config":
        """Read a .toml, .json or .yaml file of these fields, or an object-detection config in protobuf text."""
        from .files import read_settings  # few programs need its parsers

        return cls(**read_settings(as_path(path)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .toml, .json or .yaml file that `load` reads. It cannot hold a custom quantizer."""
        from .files import write_settings

        target, rules = atomic.check_writable(path), rules_of(self)
        for place, settings in [("the config", defaults_of(self)), *((f"the override {x!r}", y) for x, y in rules)]:
            if custom := [key for key, value in settings.items() if callable(value)]:
                raise InvalidValue(
                    f"The {custom[0]} of {place} are a custom quantizer, and a file holds no code. Use a spec there."
                )
        fields = {key: value for key, value in as_data(self).items() if value is not None and key != "overrides"}
        overrides = {pattern: {key: _plain(value) for key, value in settings.items()} for pattern, settings in rules}
        write_settings(fields | ({"overrides": overrides} if overrides else {}), target)

    def __hash__(self) -> int:
        settings = self.weights, self.activations, self.delay, self.freeze_bn_delay, self.target
        return hash((*settings, tuple(self.overrides or ())))


def given_to(call: str, config: Any) -> Config:
    """The config that a user gave to `call`, or the default one for None."""
    if config is not None and not isinstance(config, Config):
        raise InvalidType(f"{call} takes an mq.Config, but got {config!r:.80}. Use mq.Config or mq.Config.load.")
    return config or Config()


def rules_of(config: Config) -> Rules:
    """The overrides as (pattern, settings), with specs parsed."""
    rules = []
    for pattern, settings in (config.overrides or {}).items():
        place = f"the override {pattern!r}"
        if not isinstance(pattern, str):
            raise InvalidType(f"The key of {place} must be a string. Write {str(pattern)!r}.")
        if isinstance(settings, str) and settings.strip().lower() == "float":
            settings = dict.fromkeys(ROLES, "float")
        if not isinstance(settings, Mapping):
            raise InvalidValue(
                f"The value of {place} is {settings!r:.80}. "
                "Write 'float', or a dict such as {'weights': 'int8', 'activations': 'uint8'}."
            )
        for key in settings:
            if key not in KEYS:
                raise InvalidValue(
                    f"There is no key {key!r} for {place}. Use weights, activations or delay "
                    f"(the closest is {nearest(str(key), KEYS)})."
                )
        rules.append((pattern, {key: checked(key, value, place) for key, value in settings.items()}))
    return rules


def defaults_of(config: Config) -> dict[str, Any]:
    return {key: checked(key, getattr(config, key), "Config") for key in KEYS}


def matches(pattern: str, names: Iterable[str]) -> bool:
    forms = {pattern, pattern.replace("/", ".")}  # a slash may stand for a dot, or be part of a name
    return any(name == form or fnmatch.fnmatchcase(name, form) for name in names for form in forms)


def overrides_for(names: Sequence[str], rules: Rules) -> dict[str, Any]:
    """The settings of all the rules that match one of the names. Later rules win, key by key."""
    return {key: value for pattern, changes in rules if matches(pattern, names) for key, value in changes.items()}


def check_matches(pattern: str, names: Sequence[str], what: str) -> None:
    if not matches(pattern, names):
        raise InvalidValue(
            f"{what} {pattern!r} matches no node or module of this model. Change it to a name that exists "
            f"(the closest are {nearest(pattern.replace('/', '.'), names, 3)}), or remove it."
        )


def as_data(config: Config) -> dict[str, Any]:
    """The config as JSON data, for a checkpoint. For a custom quantizer, only its name is stored."""

    def plain(settings: Mapping[str, Any]) -> dict[str, Any]:
        return {key: _plain(value) for key, value in settings.items()}

    # A list, since the order of the overrides matters and that of a JSON object does not.
    overrides = [{"pattern": pattern, **plain(settings)} for pattern, settings in rules_of(config)]
    freeze = None if config.freeze_bn_delay is None else int(config.freeze_bn_delay)
    target = {} if config.target is None else {"target": config.target}
    return plain(defaults_of(config)) | {"freeze_bn_delay": freeze, "overrides": overrides} | target


def from_data(data: Mapping[str, Any]) -> Config:
    """The inverse of `as_data`. It raises for a config that had a custom quantizer."""
    overrides = {item["pattern"]: {key: item[key] for key in KEYS if key in item} for item in data["overrides"]}
    return Config(**{**data, "overrides": overrides})


def _plain(value: Any) -> Any:
    if isinstance(value, (int, Spec)):
        return value if isinstance(value, int) else str(value)
    return f"<{getattr(value, '__name__', type(value).__name__)}>"
