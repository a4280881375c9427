"""The summary of a model that has no graph: a row for each layer."""

import re
from typing import Any

from ..nn import slots, state
from ..nn.module import RUNTIME
from ..nn.quantizer import Quantizer
from .summary import Row, add_note, describe_range, new_row, weight_bytes

_SLOTS = {"weight": "weight_quant", "weight_ih": "weight_quant", "weight_hh": "recurrent_quant"}


def layer_rows(model: Any) -> list[Row]:
    modules = state.modules(model)
    quantizers = slots.quantizers(model)
    hidden = tuple(path + "." for path in quantizers if path)
    rows = []
    for path, module in modules.items():
        own, children = RUNTIME.members(module)
        is_weight_slot = path.rpartition(".")[2] in ("weight_quant", "recurrent_quant")
        if is_weight_slot or path.startswith(hidden) or (children and not own and path not in quantizers):
            continue
        op = re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z])", "_", type(module).__name__).lower()
        row = new_row(path or op, op)
        for name, slot in _SLOTS.items():
            if name in own and hasattr(module, slot):
                quantizer = getattr(module, slot)
                row["weights"] = _spec(quantizer)
                scheme = quantizer._scheme if isinstance(quantizer, Quantizer) else None
                row["bytes"] += weight_bytes(tuple(own[name].shape), scheme)
                if quantizer is None:
                    add_note(row, "not quantized: see mq.quantize")
        row["activations"] = _spec(module if path in quantizers else None)
        if isinstance(module, Quantizer) and module.spec.format != "float":
            describe_range(row, module._scheme, state.state_dict(module))
        rows.append(row)
    return rows


def _spec(quantizer: Any) -> str:
    return "float" if quantizer is None else str(quantizer.spec) if isinstance(quantizer, Quantizer) else "own"
