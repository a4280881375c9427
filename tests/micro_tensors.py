"""Test vectors against the tensors inside TFLite Micro."""

from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from tflite_micro import runtime

import multiquant as mq
from multiquant.fixedpoint import recording


def as_stored(codes):
    return codes.astype(int) - 128 * (codes.dtype == np.uint8)


def differing_steps(q, path, x):
    """For a file with io="int8" and one input: the steps whose recorded result is not the runtime's, and how many
    were compared. A step that only renames its input has no tensor."""
    file = schema.ModelT.InitFromPackedBuf(Path(path).read_bytes())
    file.metadata = None  # without the memory plan, the runtime can keep every tensor
    builder = flatbuffers.Builder(0)
    builder.Finish(file.Pack(builder), b"TFL3")
    keeping = runtime.InterpreterConfig.kPreserveAllTensors
    interpreter = runtime.Interpreter.from_bytes(bytes(builder.Output()), None, 2**26, keeping)
    program, (graph,) = mq.convert(q), file.subgraphs
    # A tensor is named after its step, and the last one of a step is its result.
    places = {graph.tensors[op.outputs[0]].name.decode().rpartition("/")[0]: op.outputs[0] for op in graph.operators}
    makers = {step.outputs[0]: step.name for step in program.steps}
    places |= {makers[name]: index for name, index in zip(program._program.outputs, graph.outputs, strict=True)}
    steps, wrong = [step.name for step in program.steps if step.name in places], set()
    for sample in x:
        with recording(True):
            program(sample[None])
        reader = next(step for step in program.steps if "input" in step.inputs)
        codes = program.records[reader.name][f"input_{reader.inputs.index('input')}"]
        interpreter.set_input(as_stored(codes).astype(np.int8), 0)
        interpreter.invoke()
        for name in steps:
            tensor = interpreter.GetTensor(int(places[name]), 0)["tensor_data"]
            if not np.array_equal(tensor, as_stored(program.records[name]["output_0"])):
                wrong.add(name)
    return sorted(wrong), len(steps)
