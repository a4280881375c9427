"""What users should know of a TFLite file: where it will not load, and where it will be slow."""

from collections.abc import Iterator, Sequence

from ...integer.arithmetics.tflite_limits import HAVE_OPERATORS
from ...integer.program import Step
from ..catalog import TARGETS
from .writer import Writer

_MICRO = TARGETS["tflite-micro"]
_FOR_MICRO, _FOR_NPU = 'Use the target "tflite-micro".', 'Use the target "ethos-u".'
PACKED_BY_CHANNEL = (
    f"TFLite Micro will not load this file: the 4-bit weights of {{}} have scales by channel. {_FOR_MICRO}"
)
PACKED = f"Vela crashes on the 4-bit weights of {{}}. {_FOR_NPU}"
UNPACKED = "The low-bit weights of {} take a byte each. docs/targets.md says which layers each target packs."
UNPACKED_BY_CHANNEL = (
    "The low-bit weights of {} take a byte each, since TFLite Micro has no packed dense layer with scales by channel. "
    'Weights with one scale, such as "int4", can be packed.'
)
IN_FLOAT = "TFLite has no integer operator for {}, so the file computes that in float, between two quantizers."
_BY_OPERATOR = (*HAVE_OPERATORS, "relu6", "clip", "maximum", "minimum")
_MOST_EXACT_SCORES = 511


def add_all(writer: Writer, steps: Sequence[Step]) -> None:
    for step in steps:
        writer.node = step.node
        for text in (_without_target if writer.target is None else _with_target)(writer, step):
            writer.remark(text)
    for name, shape in writer.sizes.inputs.items():
        writer.node = name
        if writer.target is None and None in shape:
            writer.remark(
                "The input {} has a free size. TFLite Micro takes only the declared one and refuses some operators "
                'then, and Vela leaves many to the CPU. The targets "tflite-micro" and "ethos-u" fix all sizes.'
            )


def _without_target(writer: Writer, step: Step) -> Iterator[str]:
    if step.op == "concat" and len(step.inputs) > (_MICRO.most_joined or 0):
        yield f"TFLite Micro will not load this file: {{}} joins over {_MICRO.most_joined} tensors. {_FOR_MICRO}"
    if step.op == "slice" and len(writer.values[step.inputs[0]].shape) > (_MICRO.most_sliced_axes or 0):
        yield f"TFLite Micro will not load this file: {{}} slices over {_MICRO.most_sliced_axes} axes. {_FOR_MICRO}"
    if step.op == "table" and writer.nodes[step.node].op in _BY_OPERATOR:
        yield (
            "A look-up by GATHER stands for {}. It is slow, takes 9 bytes of RAM for each value, and stays off an NPU. "
            "Quantize for a TFLite target, which uses the runtime's own operator."
        )
    if step.op == "avg_pool2d" and max(step.attrs["stride"]) > 3:
        yield f"Vela leaves the average pool {{}} to the CPU, since it is written as a convolution. {_FOR_NPU}"


def _with_target(writer: Writer, step: Step) -> Iterator[str]:
    is_looked_up = step.op == "table" and "function" not in step._hints
    if is_looked_up and writer.nodes[step.node].op in HAVE_OPERATORS:
        yield (
            "The runtime's operator cannot take the ranges of {}, so the file looks it up by GATHER, which is slow. "
            "A config with this target gives sigmoid and tanh the ranges that it needs."
        )
    elif is_looked_up:
        yield (
            "TFLite has no integer operator for {}, so the file looks it up by GATHER. That is slow, and takes 9 bytes "
            "of RAM for each value. ReLU, ReLU6, leaky ReLU, hard swish, SiLU, sigmoid and tanh have operators."
        )
    is_micro = step.op == "softmax" and step.attrs.get("rounding") == "twice"
    if is_micro and (writer.values[step.inputs[0]].shape[step.attrs["axis"]] or 0) > _MOST_EXACT_SCORES:
        yield (
            f"The softmax {{}} has over {_MOST_EXACT_SCORES} scores. TFLite Micro's kernel aborts if no probability "
            "reaches 1/512. Export the model without it: the largest score is the same."
        )
