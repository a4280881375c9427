"""Plain C, written straight from the integer program: a header, and a source file with the kernels that it needs."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ..._base import FileError, InvalidValue, atomic
from ...backend_api import Array
from ...integer.arithmetic import host_device
from ...integer.interpreter import Interpreter
from ...ir.resolved import ResolvedGraph
from ..file_formats import Request, Written
from . import kernel_files, names
from .arena import arena_for
from .header import MARK, accessor, header_text
from .network import Network, network_for
from .plan import Codes
from .steps_text import StepsText, array_text

RUNTIME = "host_c"
_MOST_ARENA_BYTES = 2**31 - 1


def write(request: Request) -> Written:
    prefix, network = names.prefix_for(request.stem), network_for(request)
    ports = network.inputs | network.outputs
    _check_io(request.interface.io, ports)
    kept = [x.block for name, x in ports.items() if name in network.outputs or name in network.carried]
    arena = arena_for(network.tasks, [x.block for x in network.inputs.values()], kept)
    if arena.size > _MOST_ARENA_BYTES:
        raise InvalidValue(f"The arena would take {arena.size:,} bytes, which int32 cannot count. Use smaller shapes.")
    steps, tasks = StepsText(arena.offsets), {"run": [*arena.tasks, *network.carrying], "reset": network.resetting}
    calls = [call for group in tasks.values() for task in group for call in task.calls]
    kernels, labels = kernel_files.text_of({x.kernel for x in calls}), {x: request.interface.name(x) for x in ports}
    functions = names.port_names(prefix, labels, kernels)
    macros = sorted({name for call in calls for name in call.needs})

    public = []
    for name, codes in ports.items():
        signature = accessor(functions[name], codes, name in network.inputs)
        kind, const = signature.partition("*")[0], "const " * (name in network.outputs)
        place = f"({const}int8_t *)arena + {arena.offsets[codes.block]}"
        public.append(_function(signature, [f"return ({kind}*)({const}void *)({place});"]))
    for name in ("run", "reset")[: 1 + bool(network.carried)]:
        body = ["int8_t *const bytes = (int8_t *)arena;", *(steps.statements(tasks[name]) or ["(void)bytes;"])]
        public.append(_function(f"void {prefix}_{name}(void *arena)", body))
    source = [
        f"/* {MARK} */",
        f'#include "{request.stem}.h"\n\n#include <string.h>\n',
        *(f"#define {name} {max(call.needs.get(name, 0) for call in calls)}" for name in macros),
        f"\n{kernels}\n/* The model. Places in the arena are in bytes. */",
        *steps.definitions,
        *public,
        _self_test(prefix, request, network, functions),
    ]
    remarks = dict(network.remarks)
    if not re.fullmatch(prefix, request.stem, re.IGNORECASE):
        remarks["The names in the header start with {}."] = [prefix]
    header = header_text(prefix, network, functions, labels, arena.size)
    return Written(
        "\n".join(source).encode(),
        remarks,
        header=header.encode(),
        arena_bytes=arena.size,
        flash_bytes=steps.flash_bytes,
    )


def header_beside(source: Path) -> Path:
    """Users name only the source file, so a header of their own must not be lost."""
    header = atomic.check_writable(source.with_suffix(".h"))
    if header.exists() and MARK.encode() not in header.read_bytes():
        raise FileError(
            f"The export would replace {str(header)!r}, which multiquant did not write. Use another name, or delete it."
        )
    return header


def write_in_float(request: Request, float_graph: ResolvedGraph) -> bytes:
    raise InvalidValue("The C kernels have no floats. Export the float model to ONNX or TFLite.")


def _check_io(io: str, ports: Mapping[str, Codes]) -> None:
    for name, codes in ports.items():
        if codes.value.scale is not None and io not in ("float", f"int{8 * codes.width}"):  # "float" is the default
            raise InvalidValue(
                f"io is {io!r}, but in C {name!r} holds its own codes, which are int{8 * codes.width}. Leave io out. "
                "The header has each scale and zero point."
            )


def _function(signature: str, statements: Sequence[str]) -> str:
    return "\n    ".join([f"\n{signature} {{", *statements]) + "\n}"


def _self_test(prefix: str, request: Request, network: Network, functions: Mapping[str, str]) -> str:
    """The expected codes come from the integer program, and not from the C code."""
    interpreter, tables, statements = Interpreter(network.program, host_device()), [], ["int differs = 0;"]
    with np.errstate(all="ignore"):
        inputs = interpreter.quantize(request.sample)
        recorded: list[Array] = [*inputs, *interpreter.run(inputs)]
    for index, ((name, codes), x) in enumerate(zip((network.inputs | network.outputs).items(), recorded, strict=True)):
        stored = (np.transpose(x, request.interface.orders.get(name, range(np.ndim(x)))) + codes.zero_point).astype(
            f"i{codes.width}"
        )
        tables.append(array_text(table := f"recorded{index + 1}", stored))
        arguments = f"{functions[name]}(arena), {table}, sizeof {table}"
        statements += [f"{prefix}_run(arena);"] * (index == len(inputs))
        statements.append(f"memcpy({arguments});" if index < len(inputs) else f"differs |= memcmp({arguments}) != 0;")
    statements += [*[f"{prefix}_reset(arena);"] * bool(network.carried), "return differs;"]
    function = _function(f"int {prefix}_self_test(void *arena)", statements)
    return "\n".join([f"\n#ifdef {prefix.upper()}_SELF_TEST", *tables, function, "#endif\n"])
