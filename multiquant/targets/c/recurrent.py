"""The calls for the LSTM and the GRU."""

import numpy as np

from ...integer.program import Step, Value
from ...quant.codes import code_dtype
from .layers import by_output
from .plan import Call, Codes, Fields, constants
from .planner import Planner, Rule


def _scratch(step: Step, place: str, count: int) -> Codes:
    zero_point, low, high = step.attrs[place]
    return Codes.new(Value(place, (), code_dtype(low, high), 1.0, zero_point, low, high), (count,))


def _common(planner: Planner, step: Step, tensors: dict[str, Codes], tables: dict[str, tuple[str, str]]) -> Fields:
    """`tables` has, by field, the name of a table and the place of its results."""
    (batch, length, features), arrays = tensors["x"].shape, step.arrays
    fields: Fields = {name: codes.tensor for name, codes in tensors.items()}
    fields |= {"batch": batch, "length": length, "features": features, "size": tensors["h"].shape[-1]}
    fields |= {"kernel": by_output(step), "recurrent": by_output(step, "recurrent"), "bias": constants(arrays["bias"])}
    for field, (name, result) in tables.items():
        table = arrays[f"{name}_table"]
        fields[field] = planner.table(step, table.astype(np.int32) - step.attrs[result][0], 2 * table.nbytes)
    return fields | {"has_state": len(step.inputs) > 1, "output_shift": arrays["output_shift"].item()}


_SQUASHING = {"sigmoids": ("sigmoid", "sigmoid"), "tanhs": ("tanh", "tanh")}
_SOURCES = ("from_x", "from_h", "from_first_h")


def _lstm(planner: Planner, step: Step) -> None:
    (x, *given), h, c, arrays = planner.inputs(step), planner.result(step), planner.result(step, 1), step.arrays
    gates = _scratch(step, "gates", 4 * h.shape[-1])
    tensors = zip(("x", "first_h", "first_c", "h", "c", "gates"), (x, *(given or (h, c)), h, c, gates), strict=True)
    fields = _common(planner, step, dict(tensors), _SQUASHING | {"cell_tanhs": ("cell", "tanh")})
    fields["gate_shifts"] = constants(arrays["gates_shift"], gates.count)
    fields |= zip(_SOURCES, map(constants, arrays["gates_multiplier"]), strict=True)
    fields |= zip(("from_gates", "from_c", "from_first_c"), arrays["cell_multiplier"].tolist(), strict=True)
    fields |= {"cell_shift": arrays["cell_shift"].item(), "to_h": arrays["output_multiplier"].item()}
    planner.add(step, [Call("lstm", fields)], scratch=[gates.block])


def _gru(planner: Planner, step: Step) -> None:
    (x, *given), h, arrays = planner.inputs(step), planner.result(step), step.arrays
    scratch = {place: _scratch(step, place, 1) for place in ("gates", "candidate")}
    fields = _common(planner, step, {"x": x, "first_h": (*given, h)[0], "h": h} | scratch, _SQUASHING)
    for place, rows in (
        ("gates", (*arrays["gates_multiplier"], arrays["gates_offset"])),
        ("candidate", arrays["candidate_multiplier"]),
    ):
        shifts, multipliers = arrays[f"{place}_shift"], zip((*_SOURCES, "from_bias"), map(constants, rows), strict=True)
        fields[f"of_{place}"] = dict(multipliers, shifts=constants(shifts, shifts.size))
    names = ("from_n", "from_kept", "from_first_kept", "from_dropped")
    fields |= dict(
        zip(names, arrays["output_multiplier"].tolist(), strict=True), update_first=step.attrs["update_first"]
    )
    planner.add(step, [Call("gru", fields)], scratch=[codes.block for codes in scratch.values()])


RULES: dict[str, Rule] = {"lstm": _lstm, "gru": _gru}
