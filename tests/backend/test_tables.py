"""Each table by op is complete, so an op that is forgotten in one fails here and not for a user."""

import ast
import inspect
import json
from pathlib import Path

import freeze
import numpy as np
import pytest
from float_recipes import RECIPES
from helpers import ROOT, calibrated, from_file, model, python, random, refused, small_net, succeeded

import multiquant as mq
from multiquant import nn
from multiquant.conformance import graphs
from multiquant.integer.ops import KERNELS, LOWERINGS
from multiquant.ir import operations
from multiquant.ir.operations import OPERATIONS
from multiquant.ir.resolved import Unsupported
from multiquant.quant import elements, formats
from multiquant.quant.formats import FORMATS
from multiquant.quant.ranges import RULES
from multiquant.simulate.cursor import Cursor
from multiquant.targets.onnx.operations import RULES as ONNX_RULES
from multiquant.targets.tflite.operations import RULES as TFLITE_RULES

pytestmark = pytest.mark.only("numpy")
RELEASED = json.loads((ROOT / "tests/frozen/0.1.0/file_format.json").read_text())


def test_no_two_records_have_one_name():
    assert len(OPERATIONS) == len(operations._STRUCTURE) + sum(len(file.RECORDS) for file in operations._FAMILIES)


@pytest.mark.parametrize("op", OPERATIONS.values(), ids=OPERATIONS)
def test_a_record_lists_its_functions_keywords_as_attrs(op):
    parameters = inspect.signature(op.run).parameters
    required = {name for name, x in parameters.items() if x.kind is x.KEYWORD_ONLY and x.default is x.empty}
    assert required <= op.attrs.keys() <= parameters.keys()
    assert (bool(op.results) or op.attends) == (op.run_rounded is not None)


def test_every_op_has_an_entry_in_lowerings():
    assert LOWERINGS.keys() == OPERATIONS.keys() - {"item"}, "see step 4 of Adding an op in docs/architecture.md"


def test_every_op_has_an_onnx_rule():
    assert ONNX_RULES.keys() == OPERATIONS.keys() - {"input", "item"}, "see step 5 of Adding an op"


def test_every_kernel_has_a_tflite_rule():
    assert TFLITE_RULES.keys() == KERNELS.keys(), "see step 5 of Adding an op"


def test_every_op_is_in_a_recipe():
    found = {node.op for _, q, _ in freeze.models() for node in q._graph.nodes}
    assert found == OPERATIONS.keys(), "see step 6 of Adding an op"


def test_the_conformance_recipes_reach_every_lowering_and_kernel():
    models = [graphs.quantized(recipe, 0, samples=2)[0] for recipe in graphs.OPERATIONS.values()]
    lowered = {name for name, rule in LOWERINGS.items() if not isinstance(rule, Unsupported)}
    missing = lowered - {node.op for q in models for node in q._graph.nodes}
    assert all(OPERATIONS[name].is_identity for name in missing), missing
    assert {step.op for q in models for step in mq.convert(q).steps} == KERNELS.keys()


@pytest.mark.parametrize("name", RECIPES)
def test_an_op_without_an_integer_step_is_right_in_onnx_or_refused_by_name(name):
    q, inputs = graphs.quantized(RECIPES[name], 0, mq.Config("float", "float"))
    if isinstance(ONNX_RULES.get(name), Unsupported):
        with refused(ValueError, f"mq.quant.{name}", "nn.Quantizer"):
            mq.export(q, "op.onnx")
    else:
        np.testing.assert_allclose(
            from_file(mq.export(q, "op.onnx").path, *inputs)[0], mq.predict(q, inputs), atol=1e-5
        )


@pytest.mark.parametrize("name", graphs.OPERATIONS | RECIPES)
def test_an_op_treats_axes_as_its_record_says(name):
    """Along each axis that its attrs can name, the batch's too, since recipes keep to the others."""
    q, inputs = graphs.quantized((graphs.OPERATIONS | RECIPES)[name], 1, mq.Config("float", "float"), samples=7)
    cursor = Cursor.start(q, inputs)
    for node in q._graph.main_nodes:
        (x, *others), op, cursor = cursor.operands(), node.operation, cursor.step()
        if (
            node.is_input
            or op.results
            or not isinstance(x, np.ndarray)
            or any(np.ndim(y) and len(y) == 7 for y in others)
        ):
            continue
        kind = type(node.attrs.get("axis"))
        axes = range(x.ndim) if kind in (int, tuple) else ()
        for attrs in [node.attrs, *({**node.attrs, "axis": i if kind is int else (i,)} for i in axes)]:
            y = op.run(x, *others, **attrs)
            if len(x) == 7 and op.axes.keeps_samples_apart(attrs, x.ndim):
                np.testing.assert_allclose(op.run(x[:3], *others, **attrs), y[:3], atol=1e-5, err_msg=node.op)
            order = (0, *range(2, x.ndim), 1)
            if not any(map(np.ndim, others)) and (moved := op.axes.before_transpose(attrs, order)) is not None:
                before, gone = op.run(x.transpose(np.argsort(order)), *others, **moved), op.axes.dropped(moved)
                left = np.argsort(np.argsort([axis for axis in order if axis not in gone]))
                np.testing.assert_allclose(before.transpose(left), y, atol=1e-5, err_msg=node.op)


@pytest.mark.parametrize("name", graphs.OPERATIONS)
def test_an_onnx_rule_takes_a_tensor_whose_axes_are_in_another_order(name):
    """After a convolution, the file's tensor has its channels first."""

    def after_a_convolution(g):
        net, shapes = graphs.OPERATIONS[name](g)
        if len(shapes[0]) != 3:
            return net, shapes
        return model(
            lambda self, x, *y: self.op(self.conv(x), *y), conv=nn.Conv2d(*shapes[0][2:] * 2, 1), op=net
        ), shapes

    q, inputs = graphs.quantized(after_a_convolution, 0)
    assert mq.export(q, "op.onnx", check=inputs).mean_lsb < 0.2


def test_the_passes_name_no_op():
    for path in (ROOT / "multiquant/passes").glob("*.py"):
        for test in (x for x in ast.walk(ast.parse(path.read_text())) if isinstance(x, ast.Compare)):
            names = {x.value for x in ast.walk(test) if isinstance(x, ast.Constant)} & OPERATIONS.keys()
            assert not names, f"{path.name}:{test.lineno} should read the op's record"


def test_passes_lowering_and_exporters_need_no_backend():
    mq.save(mq.trace(small_net(), random(1, 8, 8, 1)), "float")
    script = """
from pathlib import Path
from multiquant.integer.lowering import lower
from multiquant.ir import checkpoint
from multiquant.ir.model import Model
from multiquant.passes import conventions, merge_patterns, placement, resolve, simplify
from multiquant.quant.spec import Spec
from multiquant.targets import file_formats, onnx, sizes

saved = checkpoint.read(Path("float"))
model = merge_patterns.merge_patterns(simplify.simplify(Model(saved.graph, saved.state)))
choice = placement.Choice(Spec.parse("int8/channel"), Spec.parse("int8/fixed(-4,4)"), delay=0, overridden=False)
resolved = resolve.resolve(placement.place_quantizers(model, lambda names: choice, {}, None, conventions.Conventions()))
assert onnx.write(file_formats.Request(resolved, sizes.Sizes(resolved, None), resolved.graph.outputs)).content
print(*(step.op for step in lower(resolved).steps))
"""
    assert succeeded(python("-c", script, MULTIQUANT_BACKEND="no such backend")).split() == [
        "conv2d",
        "flatten",
        "linear",
    ]


@pytest.mark.parametrize("name", RULES)
def test_a_range_rule_has_the_functions_that_its_kind_of_update_calls(name):
    rule = RULES[name]
    assert (rule.blend is not None) == (rule.update == "running")
    assert (rule.from_histogram is not None) == (rule.update in ("once", "learned"))


def test_an_unknown_format_or_range_rule_is_an_error():
    with refused(ValueError, "format must be one of"):
        mq.Spec("posit", 8)
    with refused(ValueError, "range rule must be one of"):
        mq.Spec("int", 8, range="entropy")


def test_a_format_is_added_by_its_record_alone(monkeypatch):
    """Signed powers of two, which no integer program can hold."""
    element = elements._small_float(0, -2, 16.0)
    monkeypatch.setitem(FORMATS, "powers", formats._float_format(4, element))
    assert nn.Quantizer("powers/fixed(-1,1)")(np.float32([0.3, -0.9, 0.11])).tolist() == [0.25, -1, 0.125]
    with refused(ValueError, "'linear", "powers"):
        mq.convert(calibrated(nn.Linear(2, 2), random(8, 2), mq.Config("powers")))


def file_format():
    """The names that a checkpoint takes from the code."""
    q = calibrated(small_net(), random(2, 8, 8, 1))
    mq.save(q, "q")
    content = Path("q").read_bytes()
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    graph = json.loads(header["__metadata__"]["multiquant.graph"])
    keys = {"graph": graph, "node": graph["nodes"][0], "variable": graph["state"]["0.weight"]}
    keys |= {"quantizer": graph["quantizers"]["0.weight_quant"], "formats": FORMATS, "range rules": RULES}
    return keys | {f"op {name}": op.attrs for name, op in OPERATIONS.items()}


def test_every_name_in_the_released_file_format_is_kept():
    names = file_format()
    assert {group: [name for name in RELEASED[group] if name in names[group]] for group in RELEASED} == RELEASED
