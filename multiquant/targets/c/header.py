"""The header, which is all that a user's program sees."""

from collections.abc import Mapping

import numpy as np

from .names import comment
from .network import Network
from .plan import Codes

MARK = "A quantized neural network, written by multiquant."
EXTERN_C = '#ifdef __cplusplus\nextern "C" {\n#endif', "#ifdef __cplusplus\n}\n#endif"


def accessor(function: str, codes: Codes, is_input: bool) -> str:
    const = "" if is_input else "const "
    return f"{const}int{8 * codes.width}_t *{function}({const}void *arena)"


def header_text(
    prefix: str, network: Network, functions: Mapping[str, str], labels: Mapping[str, str], size: int
) -> str:
    macro = prefix.upper()
    lines = [
        f"/* {MARK} Write the inputs, run it, and read the outputs. */",
        "/* They share the arena, so a run may overwrite the inputs, and new inputs may overwrite the outputs. */",
        "/* A code stands for (code - ZERO_POINT) * SCALE. The last axis of SHAPE changes fastest. */",
        f"#ifndef MULTIQUANT_{macro}_H\n#define MULTIQUANT_{macro}_H\n\n#include <stdint.h>\n\n{EXTERN_C[0]}\n",
        "/* The size of the caller's buffer, which must be aligned to 16 bytes. */",
        f"#define {macro}_ARENA_BYTES {size}",
    ]
    for name, codes in (network.inputs | network.outputs).items():
        role = "Input" if name in network.inputs else "Output"
        about = (
            f'{role} "{labels[name]}".' + " Its code is 1 for a value of at least 0, and else -1." * codes.value.binary
        )
        if name in network.carried:
            about += f' It is carried state: each run sets it to "{labels[network.carried[name]]}", so leave it alone.'
        lines += ["", comment(about), *_macros(functions[name].upper(), codes)]
        lines.append(accessor(functions[name], codes, name in network.inputs) + ";")
    lines += ["", f"void {prefix}_run(void *arena);"]
    if network.carried:
        lines += [
            "\n/* Sets the carried state to zeros. Call it before the first run. */",
            f"void {prefix}_reset(void *arena);",
        ]
    lines += [
        f"\n#ifdef {macro}_SELF_TEST",
        "/* Runs a recorded input, and returns 0 if the outputs are the recorded ones. It resets any state. */",
        f"int {prefix}_self_test(void *arena);\n#endif\n\n{EXTERN_C[1]}\n\n#endif\n",
    ]
    return "\n".join(lines)


def _macros(macro: str, codes: Codes) -> list[str]:
    found = {"SIZE": str(codes.count), "SHAPE": "{" + ", ".join(map(str, codes.shape)) + "}"}
    if codes.value.scale is not None:
        found["SCALE"] = np.format_float_scientific(np.float32(codes.value.scale), trim="0") + "f"
        numbers = zip(("ZERO_POINT", "MIN", "MAX"), (codes.zero_point, *codes.limits.values()), strict=True)
        found |= {name: f"({number})" if number < 0 else str(number) for name, number in numbers}
    if codes.value.binary:  # so that code which rounds to the nearest code does not compile
        del found["MIN"], found["MAX"]
    return [f"#define {macro}_{name} {text}" for name, text in found.items()]
