"""Arm's compiler for Ethos-U NPUs."""

import csv
import tempfile
from pathlib import Path

from ai_edge_litert import schema_py_generated as schema
from ethosu.vela import vela


def compile_for(content: bytes, npu: str) -> tuple[list[str], int]:
    """The results of the operators that stay on the CPU, by their tensors' names, and the bytes of SRAM."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.tflite")).write_bytes(content)
        if vela.main([str(path), "--accelerator-config", npu, "--output-dir", folder]):
            raise RuntimeError("It refused the file.")
        compiled = schema.ModelT.InitFromPackedBuf(Path(folder, "model_vela.tflite").read_bytes())
        (summary,) = csv.DictReader(next(Path(folder).glob("*.csv")).read_text().splitlines())
    graph = compiled.subgraphs[0]
    on_cpu = [op for op in graph.operators or () if not compiled.operatorCodes[op.opcodeIndex].customCode]
    return [graph.tensors[op.outputs[0]].name.decode() for op in on_cpu], round(
        1024 * float(summary["sram_memory_used"])
    )
