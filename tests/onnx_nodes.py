"""The node tests that ship with the onnx package, as files that `mq.load` can be given."""

import functools
import warnings

import numpy as np
import onnx
from onnx.backend.test.case import node

import multiquant as mq
from multiquant.frontends.onnx.interpreter import RULES


@functools.cache
def cases():
    """Those whose operators all have rules, by name."""
    with warnings.catch_warnings(action="ignore"):
        found = node.collect_testcases()
    known = {*RULES, "Constant", "Shape", "Size"}
    return {case.name: case for case in found if case.model and {x.op_type for x in case.model.graph.node} <= known}


def as_array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x


def outcome(case, path):
    """None if the graph gives the case's outputs, or the text of a refusal. All inputs but the first are stored."""
    model, (inputs, expected) = onnx.ModelProto(), ([as_array(x) for x in part] for part in case.data_sets[0])
    model.CopyFrom(case.model)
    if not inputs or not all(isinstance(x, (np.ndarray, np.generic)) for x in (*inputs, *expected)):
        return "no tensors"
    for info, value in zip(model.graph.input[1:], inputs[1:], strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), info.name))
    del model.graph.input[1:]
    onnx.save(model, path)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        try:
            graph = mq.load(path, example=inputs[0] if inputs[0].dtype.kind in "fiub" and inputs[0].ndim else None)
            found = graph(np.asarray(inputs[0], graph._graph.inputs[0].dtype))
        except mq.Error as error:
            return str(error)
    for y, wanted in zip(found.values() if isinstance(found, dict) else [found], expected, strict=True):
        y, is_half = mq.to_numpy(y), wanted.dtype.itemsize == 2 or inputs[0].dtype.itemsize == 2
        assert y.shape == wanted.shape, case.name
        tolerance = (1e-2 if is_half else 1e-6) * np.abs(np.nan_to_num(wanted.astype(float), posinf=0, neginf=0)).max(
            initial=0
        )
        np.testing.assert_allclose(
            y.astype(float), wanted.astype(float), case.rtol, tolerance + case.atol, err_msg=case.name
        )
    return None
