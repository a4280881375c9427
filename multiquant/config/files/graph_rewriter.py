"""TensorFlow object detection's `graph_rewriter` and `quant_configs`, as a config's settings."""

import re
from collections.abc import Collection
from typing import Any

from ..._base import nearest
from . import text_proto
from .source import Source
from .text_proto import Field

# Each field's default, or its type if it is required.
_BITS = {"weight_bits": 8, "activation_bits": 8}
_QUANTIZATION = {"delay": 500_000, **_BITS, "symmetric": False}
_OVERRIDE = {
    "op_name": str,
    "quant_op_name": str,
    "fixed_range": bool,
    "min": -6.0,
    "max": 6.0,
    "delay": 500_000,
    **_BITS,
}
_OURS = ("graph_rewriter", "quantization", "quant_overrides", "quant_configs")
_PIPELINE = ("model", "train_config", "train_input_reader", "eval_config", "eval_input_reader")
_TRUTH = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


def settings(*sources: Source) -> dict[str, Any]:
    main: dict[str, Any] | None = None
    overrides: dict[str, Any] = {}
    for source in sources:
        blocks = _our_blocks(source, text_proto.parse(source), (*_OURS, *_PIPELINE))
        if not blocks:
            source.refuse(None, "there is no graph_rewriter { quantization { ... } } and no quant_configs { ... }")
        for block in blocks:
            if block.name == "quant_configs":
                name, override = _override(source, block)
                if name in overrides:
                    source.refuse(block.line, f"the op {name!r} has two quant_configs. Keep one")
                overrides[name] = override
            elif main is not None:
                source.refuse(block.line, "quantization is there twice. Keep one")
            else:
                main = _record(source, block, _QUANTIZATION)
    main = main or _QUANTIZATION
    weights, activations = main["weight_bits"], main["activation_bits"]
    return {
        "weights": f"int{weights}/last" if main["symmetric"] else f"uint{weights}/last/narrow",
        "activations": f"int{activations}/ema/full" if main["symmetric"] else f"uint{activations}/ema",
        "delay": main["delay"],
        "freeze_bn_delay": main["delay"] or None,
        "overrides": overrides or None,
    }


def _our_blocks(source: Source, fields: list[Field], allowed: Collection[str]) -> list[Field]:
    """Collect the `quantization` and `quant_configs` blocks, at the top level or inside their wrapper blocks."""
    found, seen = [], set()
    for field in fields:
        name = field.name.strip("[]").rpartition(".")[2] if field.name.startswith("[") else field.name
        if name not in allowed and not (field.name.startswith("[") and "model" in allowed):  # a pipeline's extension
            _refuse_unknown(source, field, allowed)
        if name in ("graph_rewriter", "quant_overrides"):
            if name in seen:
                source.refuse(field.line, f"{name} is there twice. Keep one")
            seen.add(name)
            inner = "quantization" if name == "graph_rewriter" else "quant_configs"
            found += _our_blocks(source, _fields_of(source, field), (inner,))
        elif name in _OURS:
            found.append(Field(name, field.value, field.line))
        else:
            _refuse_misplaced(source, field)
    return found


def _refuse_misplaced(source: Source, block: Field) -> None:
    for field in block.value if isinstance(block.value, list) else ():
        if field.name in ("graph_rewriter", "quant_configs"):
            source.refuse(field.line, f"{field.name} would be ignored inside {block.name}. Move it to the top level")
        _refuse_misplaced(source, field)


def _refuse_unknown(source: Source, field: Field, known: Collection[str]) -> None:
    source.refuse(field.line, f"there is no field {field.name!r} here (the closest is {nearest(field.name, known)})")


def _fields_of(source: Source, block: Field) -> list[Field]:
    if isinstance(block.value, str):
        source.refuse(block.line, f"{block.name} must be a block in braces, but is {block.value!r:.60}")
    return block.value


def _record(source: Source, block: Field, schema: dict[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for field in _fields_of(source, block):
        if field.name not in schema:
            _refuse_unknown(source, field, schema)
        if field.name in values:
            source.refuse(field.line, f"{field.name} is there twice. Keep one")
        default = schema[field.name]
        values[field.name] = _scalar(source, field, default if isinstance(default, type) else type(default))
    for name, default in schema.items():
        if isinstance(default, type) and name not in values:
            source.refuse(block.line, f"{block.name} lacks {name}, which is required")
    return schema | values


def _scalar(source: Source, field: Field, kind: type) -> Any:
    text = field.value.strip() if isinstance(field.value, str) else "{ ... }"
    if kind is str and isinstance(field.value, str) and text:
        return text
    if kind is bool and text.lower() in _TRUTH:
        return _TRUTH[text.lower()]
    is_bits = field.name in _BITS
    if kind is int and re.fullmatch(r"[0-9]{1,18}", text) and (not is_bits or 2 <= int(text) <= 16):
        return int(text)
    is_number = re.fullmatch(r"(?i)[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?f?", text)
    if kind is float and is_number and abs(number := float(text.rstrip("fF"))) < 1e38:
        return number
    whole = "a whole number " + ("from 2 to 16" if is_bits else "of 0 or more")
    wanted = {str: "a name in quotes", bool: "true or false", float: "a number", int: whole}[kind]
    source.refuse(field.line, f"{field.name} must be {wanted}, but is {text!r:.60}")


def _override(source: Source, block: Field) -> tuple[str, dict[str, Any]]:
    values = _record(source, block, _OVERRIDE)
    if values["min"] >= values["max"]:
        source.refuse(block.line, f"min ({values['min']:g}) must be below max ({values['max']:g})")
    rule = "fixed({min:.9g},{max:.9g})".format(**values) if values["fixed_range"] else "ema"
    return values["op_name"], {"activations": f"uint{values['activation_bits']}/{rule}", "delay": values["delay"]}
