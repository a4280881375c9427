"""Quantize a float model on samples, write the file, and check it on its runtime."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

from .._base import InvalidValue, as_path
from .._base.progress import share_bar
from ..backend_api import selection
from ..frontends.files import is_onnx
from ..targets.catalog import TARGETS, target_named
from ..targets.file_formats import format_for
from ..targets.runtimes import RUNTIMES, process
from . import export, files
from .outcome import Outcome, Reference
from .samples import Samples, read_samples

_CHECKPOINT = ".safetensors"
_USUAL_TARGETS = {".onnx": "onnxruntime", ".tflite": "litert", ".c": "c"}
_TAKE_FREE_SIZES = ("onnxruntime", "openvino", "litert")
# More samples hardly improve the codes. A limit on accuracy is measured on half of those that `search` gets.
_MOST_FITTED, _MOST_SEARCHED, _MOST_CHECKED = 256, 2048, 64
_SEVEN_BITS = (
    "The weights have 7 bits, because 8 can overflow on this CPU, which has no VNNI. "
    "For a file that runs only on other CPUs, add --weights int8/channel."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a float .onnx file, a .keras file or a checkpoint")
    parser.add_argument("data", metavar="DATA", help="an .npy of inputs, or an .npz of inputs by name and of labels")
    parser.add_argument("-o", "--output", required=True, metavar="OUT", help="an .onnx, .tflite, .c or .safetensors")
    parser.add_argument("--weights", metavar="SPEC", help="as in int4/channel/full; else int8/channel")
    parser.add_argument("--activations", metavar="SPEC", help="else uint8")
    parser.add_argument("--config", metavar="FILE", help="a config in TOML, JSON or YAML, which other options override")
    parser.add_argument("--max-bytes", type=int, metavar="N", help="choose each layer's bits to fit N bytes")
    parser.add_argument("--max-drop", type=float, metavar="SHARE", help="or to lose at most this accuracy, as in 0.01")
    parser.add_argument("--report", metavar="PAGE.html", help="also write the error of each layer, or the search")
    export.add_options(parser, checked="some of DATA", target="the usual one for OUT")


def run(args: argparse.Namespace) -> int:
    options, suffix = export.options_of(args), Path(args.output).suffix.lower()
    _check_output(args, suffix, options)
    samples = read_samples(args.data)
    if args.max_drop is not None and samples.labels is None:
        raise InvalidValue(f"--max-drop needs labels, and {args.data!r} has none. Use np.savez(path, x=x, labels=y).")
    is_keras = Path(args.model).suffix.lower() == ".keras"
    selection.prefer("tensorflow" if is_keras else "numpy")
    config, check = _config(args, suffix), args.check and files.read_arrays(args.check)
    is_default = all(option is None for option in (args.weights, args.config, args.max_bytes, args.max_drop))
    notes = [_SEVEN_BITS] if is_default and suffix == ".onnx" and _overflows_here(config.target) else []
    config = dataclasses.replace(config, weights="int7/channel") if notes else config
    with files.plain_warnings():
        with share_bar(True) as show:
            show("Loading", 0.0)
            model = _float_model(args.model, is_keras, samples)
            show("Loaded", 1.0)
        declared = {}
        if not is_keras and is_onnx(as_path(args.model)):
            from ..frontends.onnx.reading import Outline

            outline = Outline(as_path(args.model))
            files.check_targets([args.output, args.report], outline.data_files)
            options["names"], declared = _with_output_name(options["names"], outline.outputs), outline.shapes
        outcome = _quantized_and_written(args, model, config, samples, options | {"check": check})
    outcome.notes += notes + _of_bytes(model, samples) + ([] if args.shape else _of_fixed_sizes(declared, outcome))
    print(json.dumps(dataclasses.asdict(outcome), indent=2) if args.json else outcome)
    return 0 if outcome.export is None or outcome.export.agrees or not outcome.export.samples else 1


def _check_output(args: argparse.Namespace, suffix: str, options: dict[str, Any]) -> None:
    if suffix not in (*_USUAL_TARGETS, _CHECKPOINT):
        raise InvalidValue(f"The output {args.output!r} must end in {', '.join(_USUAL_TARGETS)} or {_CHECKPOINT}.")
    if suffix != _CHECKPOINT:
        format_for(as_path(args.output), target_named(args.target))
    elif args.check or args.io != "float" or any(options[name] for name in ("shapes", "names", "layout")):
        raise InvalidValue("--check, --io, --shape, --name and --layout are for a runtime's file. Leave them out.")
    if args.report is not None:
        selection.require_extra("report", "--report")
    header = str(Path(args.output).with_suffix(".h")) if suffix == ".c" else None
    sources = [args.model, args.data, *filter(None, [args.config]), *(args.check or [])]
    files.check_targets([args.output, header, args.report], sources)


def _config(args: argparse.Namespace, suffix: str) -> Any:
    from ..config.config import Config

    config = Config() if args.config is None else Config.load(args.config)
    given = {"weights": args.weights, "activations": args.activations}
    given["target"] = args.target or config.target or _USUAL_TARGETS.get(suffix)
    config = dataclasses.replace(config, **{key: value for key, value in given.items() if value is not None})
    if suffix != _CHECKPOINT:
        format_for(as_path(args.output), target_named(config.target))
    return config


def _overflows_here(target: str) -> bool:
    runtime = TARGETS[target].runtimes[0]
    if not RUNTIMES[runtime].is_installed:
        return False
    with process.started(runtime) as child:
        return bool(child.call("ask_module", "saturates"))


def _float_model(path: str, is_keras: bool, samples: Samples) -> Any:
    import multiquant as mq  # its names settle the backend

    if is_keras:
        native, names = selection.part("importer").read_keras_file(as_path(path))
        inputs = samples[:2].ordered(names or list(samples.inputs))
        return mq.trace(native, dict(zip(names, inputs, strict=True)) if len(names) > 1 else inputs)
    if is_onnx(as_path(path)):
        return mq.load(path, example=samples.example)
    model = files.open_model(path)
    return mq.quantize(model, mq.Config("float", "float"), example=samples[:1].ordered(_input_names(model)))


def _with_output_name(given: dict[str, str], own: list[str]) -> dict[str, str]:
    """A graph knows the names only of several outputs. A single one keeps its name too, by which --name knows it."""
    if len(own) > 1:
        return given
    return {"output": own[0]} | {"output" if old == own[0] else old: new for old, new in given.items()}


def _of_bytes(model: Any, samples: Samples) -> list[str]:
    pairs = zip(model._graph.inputs, samples[:1].ordered(_input_names(model)), strict=True)
    if any(x.dtype == np.uint8 and node.dtype == "float32" and "holds_bytes" not in node.attrs for node, x in pairs):
        return [
            "The samples are bytes, and were used as 0 to 255. If the model expects another scale, scale them first."
        ]
    return []


def _of_fixed_sizes(declared: dict[str, list[int | None]], outcome: Outcome) -> list[str]:
    return [
        f"The float file left sizes of {port.name!r} free, and this one takes only {port.shape[1:]}. To keep them "
        f"free, add --shape {port.name}={','.join(map(str, declared[port.name]))}."
        for port in (outcome.export.inputs if outcome.export and outcome.target in _TAKE_FREE_SIZES else ())
        if declared.get(port.name, [])[1:].count(None) > port.shape[1:].count(None)
    ]


def _input_names(model: Any) -> list[str]:
    return [node.keyword or node.name for node in model._graph.inputs]


def _quantized_and_written(
    args: argparse.Namespace, model: Any, config: Any, samples: Samples, options: dict[str, Any]
) -> Outcome:
    import multiquant as mq

    fitted, judged = samples.split(_MOST_FITTED if args.max_drop is None else _MOST_SEARCHED)
    names, found = _input_names(model), None
    x, x_judged = fitted.ordered(names), judged.ordered(names)
    reference = Reference(model, x_judged, judged.labels)
    if args.max_drop is not None and reference.scores != reference.usual_scores:
        raise InvalidValue(
            f"The labels fit the output {list(reference.outputs)[reference.scores or 0]!r}, but --max-drop judges the "
            "first one, or one named 'logits'. Export the model so, or use --max-bytes."
        )
    if args.max_bytes is None and args.max_drop is None:
        q = mq.refine(mq.quantize(model, config, example=tuple(item[:1] for item in x)), x)
    else:
        labels = None if args.max_drop is None else fitted.labels
        found = mq.search(model, x, config, labels=labels, max_bytes=args.max_bytes, max_drop=args.max_drop)
        q = found.model
    with share_bar(True) as show:
        show("Comparing with the float model", 0.0)
        outcome = Outcome.of(reference, q, len(fitted), is_held_out=judged is not fitted)
        outcome.weight_bytes = None if found is None else found.bytes
        page = args.report and (found or mq.compare(model, q, tuple(item[:_MOST_CHECKED] for item in x_judged)))
        show("Writing and checking", 0.5)
        if Path(args.output).suffix.lower() == _CHECKPOINT:
            mq.save(q, args.output, packed=any(info.role == "weights" for info in q._graph.quantizers.values()))
            outcome.bytes = as_path(args.output).stat().st_size
        else:
            options["check"] = options["check"] or tuple(item[:_MOST_CHECKED] for item in x_judged)
            outcome.export = mq.export(q, args.output, **options)
            outcome.bytes = outcome.export.flash_bytes or outcome.export.bytes
        if page:
            page.save(args.report)
        show("Written", 1.0)
    outcome.path = args.output
    return outcome
