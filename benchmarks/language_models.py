"""`quantize_layers` on two pretrained language models.

    python benchmarks/language_models.py sentiment    the share of DistilBERT's predictions that stay
    python benchmarks/language_models.py perplexity   DistilGPT2's perplexity against torchao's, and its text

It needs torch, transformers and torchao, and downloads the models. The text is Python's own
reference manual. Exits with 1 if a target is missed.
"""

import argparse
import copy
import math
import os
import re
import sys
from pydoc_data.topics import topics

os.environ["MULTIQUANT_BACKEND"] = "torch"

import torch
import transformers
from contenders.language import with_linear_layers
from torchao import quantization as ao

import multiquant as mq

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
GENERATOR = "distilbert/distilgpt2"
LEAST_AGREEMENT, MOST_PERPLEXITY_RATIO = 0.99, 1.01
WINDOW, BATCH = 256, 8
DYNAMIC, SYMMETRIC = "uint8/token/dynamic", "int8/token/dynamic"  # the latter is torchao's

# torchao leaves embeddings float, so the comparison does too.
FLOAT_EMBEDDINGS = {"*.wte": "float", "*.wpe": "float"}
SETTINGS = [
    ("int8/channel", "float", ao.Int8WeightOnlyConfig),
    ("int8/channel", SYMMETRIC, ao.Int8DynamicActivationInt8WeightConfig),
    ("int4/group32", "float", lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))),
]


def sentences(count):
    """Prose without code or tables, spread evenly over the manual."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    found = [item for item in re.split(r"(?<=\.) ", text) if re.fullmatch(r"[A-Z][A-Za-z ,;’-]{30,200}\.", item)]  # noqa: RUF001
    found = list(dict.fromkeys(found))
    return found[:: max(len(found) // count, 1)][:count]


def by_torchao(model, config):
    model = with_linear_layers(copy.deepcopy(model))
    ao.quantize_(model, config)
    return model


def sentiment(args):
    tokenizer = transformers.AutoTokenizer.from_pretrained(CLASSIFIER)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(CLASSIFIER)
    texts = sorted(sentences(args.sentences), key=len)
    batches = [tokenizer(texts[i : i + 50], padding=True, return_tensors="pt") for i in range(0, len(texts), 50)]

    def classes(model):
        return mq.predict(model, batches)["logits"].argmax(1)

    expected = classes(model)
    print(f"{len(texts)} sentences, {expected.mean():.0%} of them positive in float")
    kept = {}
    for activations in (DYNAMIC, SYMMETRIC):
        q = mq.quantize_layers(model, mq.Config("int8/channel", activations))
        kept[activations] = (classes(q) == expected).mean()
        print(f"int8/channel, inputs {activations}: {kept[activations]:.2%} of the predictions stay", flush=True)
    return kept[DYNAMIC] >= LEAST_AGREEMENT


def perplexity(args):
    tokenizer = transformers.AutoTokenizer.from_pretrained(GENERATOR)
    model = transformers.AutoModelForCausalLM.from_pretrained(GENERATOR)
    tokens = tokenizer(" ".join(sentences(args.sentences)), return_tensors="pt", verbose=False).input_ids[0]
    windows = tokens[: len(tokens) // WINDOW * WINDOW].reshape(-1, WINDOW)[: args.windows]
    prompt = tokenizer("The meaning of life is", return_tensors="pt")

    def measure(model):
        total = sum(model(batch, labels=batch).loss.item() * len(batch) for batch in windows.split(BATCH))
        return math.exp(total / len(windows))

    print(f"{windows.numel()} tokens; float: {measure(model):.2f}")
    ratios = []
    for weights, activations, peer_config in SETTINGS:
        q = mq.quantize_layers(model, mq.Config(weights, activations, overrides=FLOAT_EMBEDDINGS))
        ours, theirs = measure(q), measure(by_torchao(model, peer_config()))
        ratios.append(ours / theirs)
        print(f"{weights}, inputs {activations}: multiquant {ours:.2f}, torchao {theirs:.2f}, ratio {ratios[-1]:.3f}")
        text = q.generate(**prompt, max_new_tokens=8, do_sample=False, pad_token_id=tokenizer.eos_token_id)
        print(f"    {tokenizer.decode(text[0])!r}", flush=True)
    return max(ratios) <= MOST_PERPLEXITY_RATIO


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["sentiment", "perplexity"])
    parser.add_argument("--sentences", type=int, default=500)
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens each, for the perplexity")
    arguments = parser.parse_args()
    with torch.no_grad():
        sys.exit(0 if {"sentiment": sentiment, "perplexity": perplexity}[arguments.task](arguments) else 1)
