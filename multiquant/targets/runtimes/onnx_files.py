"""What the runtimes of ONNX files share."""

import functools
import json
from typing import Any

import numpy as np
import onnx

from ..ports import Port

# The metadata entry that has the scale and zero point of each integer input and output.
GRIDS_KEY = "multiquant.grids"
# The first opset with 4-bit and 16-bit codes and blocked scales.
OPSET, IR_VERSION = 21, 10


def ports_of(content: bytes) -> tuple[list[Port], list[Port]]:
    """The inputs and the outputs of a valid file."""
    onnx.checker.check_model(content, full_check=True)
    model = onnx.load_from_string(content)
    grids = json.loads({entry.key: entry.value for entry in model.metadata_props}.get(GRIDS_KEY, "{}"))

    def port(entry: Any) -> Port:
        kind = entry.type.tensor_type
        shape = tuple(size.dim_value if size.HasField("dim_value") else None for size in kind.shape.dim)
        return Port(
            entry.name, shape, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name, *grids.get(entry.name, ())
        )

    return list(map(port, model.graph.input)), list(map(port, model.graph.output))


@functools.cache
def saturates_on(session: Any) -> bool:
    """Whether this CPU's kernels add two products of a uint8 and an int8 in 16 bits, as on x86 without VNNI."""
    model = onnx.parser.parse_model(f"""
        <ir_version: {IR_VERSION}, opset_import: ["" : {OPSET}]>
        probe (float[1, 16, 4, 4] x) => (float[1, 16, 4, 4] y)
        <float one = {{1}}, float step = {{4096}}, uint8 zero = {{0}}, int8 centre = {{0}}> {{
            x_codes = QuantizeLinear(x, one, zero)
            x_values = DequantizeLinear(x_codes, one, zero)
            weights = DequantizeLinear(codes, one, centre)
            sums = Conv(x_values, weights)
            y_codes = QuantizeLinear(sums, step, zero)
            y = DequantizeLinear(y_codes, step, zero)
        }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full((16, 16, 1, 1), 127, np.int8), "codes"))
    (y,) = session(model.SerializeToString()).run([np.full((1, 16, 4, 4), 255, np.float32)])
    return bool(y.max() < 0.9 * 16 * 255 * 127)
