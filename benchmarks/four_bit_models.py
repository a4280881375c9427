"""Language models with 4-bit weights in groups of 32, and the head and embeddings at 8 bits, after `refine`.

    python benchmarks/four_bit_models.py TEXT FOLDER [MODEL ...] [--peer PYTHON]

The models are distilgpt2 and smollm2. TEXT has wikitext2-valid.txt and wikitext2-test.txt, and FOLDER gets the files.
PYTHON is an interpreter that has llmcompressor, whose GPTQ then gets the same samples. It needs the extra
compressed-tensors and Linux, and exits with 1 if a figure misses its mark.
"""

import argparse
import dataclasses
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from reference import medians, on, show

import multiquant as mq

WINDOW, WINDOWS, NEW_TOKENS = 512, 32, 32
WITHOUT_US = Path(__file__).parent / "contenders/language.py"


@dataclasses.dataclass(frozen=True)
class Model:
    name: str
    at_8_bits: tuple[str, ...]
    most_perplexity: float
    exports: bool

    def quantized(self, net):
        overrides = {name: {"weights": "int8/channel"} for name in self.at_8_bits}
        return mq.quantize_layers(net, mq.Config("int4/group32", "float", overrides=overrides))


MODELS = {
    "distilgpt2": Model("distilbert/distilgpt2", ("lm_head", "*.wte", "*.wpe"), 1.05, False),
    "smollm2": Model("HuggingFaceTB/SmolLM2-135M-Instruct", ("lm_head", "*.embed_tokens"), 1.09, True),
}


def write_tokens(model, text, path):
    """Windows from all over each part of the text."""
    import transformers

    tokenizer, found = transformers.AutoTokenizer.from_pretrained(model.name), {}
    for key, part in (("samples", "valid"), ("test", "test")):
        tokens = np.array(tokenizer(Path(text, f"wikitext2-{part}.txt").read_text(), verbose=False).input_ids)
        windows = tokens[: len(tokens) // WINDOW * WINDOW].reshape(-1, WINDOW)
        found[key] = windows[np.linspace(0, len(windows) - 1, WINDOWS).astype(int)]
    np.savez(path, **found)


def gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def refine(model, stem):
    from contenders.language import load

    q, samples = model.quantized(load(model.name)), np.load(f"{stem}.npz")["samples"]
    before, start = gigabytes(), time.perf_counter()
    mq.refine(q, samples, progress=False)
    line = (
        f"refine: {time.perf_counter() - start:.0f} s, and a peak of {gigabytes():.2f} GB, from {before:.2f} before it"
    )
    mq.save(q, f"{stem}.safetensors", packed=True)
    if model.exports:
        line += f"\n{mq.export(q, stem, target='compressed-tensors', check=samples[:1])}"
    return line, sum(row["bytes"] for row in mq.summary(q).rows)


def evaluate(model, stem):
    """Of the packed file: both perplexities, the float model's bytes, and the ratio of the times to generate."""
    import torch
    from contenders.language import load, perplexity

    net, test = load(model.name), np.load(f"{stem}.npz")["test"]
    q = mq.load(f"{stem}.safetensors", into=model.quantized(net))
    options = {"inputs": torch.as_tensor(test[:1, :16]), "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    times = medians([lambda item=item: item.generate(**options, do_sample=False) for item in (net, q)], 7)
    return perplexity(net, test), perplexity(q, test), sum(x.nbytes for x in net.parameters()), times[1] / times[0]


def without_us(python, step, source, stem):
    result = subprocess.run([python, WITHOUT_US, step, source, f"{stem}.npz"], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr[-3000:])
    return float(result.stdout.split()[-1])


def measure(model, stem, args):
    on("torch", write_tokens, model, args.text, f"{stem}.npz")
    line, counted = on("torch", refine, model, stem)
    yield f"{model.name}\n{line}", True
    exact, ours, float_bytes, slowdown = on("torch", evaluate, model, stem)
    size, most = Path(f"{stem}.safetensors").stat().st_size, model.most_perplexity
    yield f"perplexity {ours:.2f}, float {exact:.2f}: {ours / exact:.3f} (at most {most})", ours <= most * exact
    yield f"packed: {size:,} bytes, {size / counted:.3f} of the summary's (at most 1.05)", size <= 1.05 * counted
    yield f"packed: {size / float_bytes:.3f} of float32's {float_bytes:,} (at most 0.25)", size <= float_bytes / 4
    yield f"generate: {slowdown:.2f} of float's time (at most 1.2)", slowdown <= 1.2
    if model.exports:
        loaded = without_us(sys.executable, "loaded", stem, stem)
        yield (
            f"from_pretrained: {loaded:.2f}, {loaded / ours:.4f} of ours (within 0.5%)",
            abs(loaded / ours - 1) <= 0.005,
        )
    if args.peer:
        theirs = without_us(args.peer, "gptq", model.name, stem)
        yield (
            f"llm-compressor's GPTQ: {theirs:.2f}, {theirs / exact:.3f} of float's (no better than ours)",
            ours <= theirs,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--peer")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    sys.exit(max(show(measure(MODELS[name], str(args.folder / name), args)) for name in args.models))
