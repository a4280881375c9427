"""Arm's compiler for Ethos-U NPUs."""

import csv
import tempfile
from pathlib import Path

from ai_edge_litert import schema_py_generated as schema
from ethosu.vela import vela

_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}


def compile_for(content: bytes, npu: str) -> tuple[list[tuple[str, str]], int, int]:
    """The operators that stay on the CPU, each with the name of its result, the bytes of SRAM, and the new size."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.tflite")).write_bytes(content)
        if vela.main([str(path), "--accelerator-config", npu, "--output-dir", folder]):
            raise RuntimeError("It refused the file.")
        compiled = schema.ModelT.InitFromPackedBuf(content := Path(folder, "model_vela.tflite").read_bytes())
        (summary,) = csv.DictReader(next(Path(folder).glob("*.csv")).read_text().splitlines())
    (graph,), codes = compiled.subgraphs, compiled.operatorCodes
    on_cpu = [
        (_NAMES[codes[op.opcodeIndex].builtinCode], graph.tensors[op.outputs[0]].name.decode())
        for op in graph.operators or ()
        if not codes[op.opcodeIndex].customCode
    ]
    return on_cpu, round(1024 * float(summary["sram_memory_used"])), len(content)
