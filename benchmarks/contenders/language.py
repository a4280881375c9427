"""The steps of `four_bit_models.py` that run without multiquant. Each prints a perplexity.

python benchmarks/contenders/language.py loaded FOLDER TOKENS.npz   of the model that from_pretrained gives
python benchmarks/contenders/language.py gptq NAME TOKENS.npz       after llm-compressor's GPTQ
"""

import math
import sys

import numpy as np
import torch
import transformers
from transformers.pytorch_utils import Conv1D


def load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


@torch.no_grad()
def perplexity(model, windows):
    batches = torch.as_tensor(windows).split(1)
    return math.exp(np.mean([model(batch, labels=batch, use_cache=False).loss.item() for batch in batches]))


def with_linear_layers(model):
    """Other libraries know only nn.Linear, so GPT-2's Conv1D layers are rewritten as those."""
    for path, module in list(model.named_modules()):
        if isinstance(module, Conv1D):
            linear = torch.nn.Linear(*module.weight.shape)
            linear.load_state_dict({"weight": module.weight.T, "bias": module.bias})
            model.set_submodule(path, linear)
    return model


def by_gptq(name, samples):
    """With its defaults, which order the inputs by importance. The head and the embeddings stay float."""
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    model, weights = with_linear_layers(load(name)), {"num_bits": 4, "strategy": "group", "group_size": 32}
    recipe = GPTQModifier(config_groups={"all": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"])
    batches = torch.utils.data.DataLoader([{"input_ids": torch.as_tensor(row)} for row in samples])
    oneshot(model=model, dataset=batches, recipe=recipe, num_calibration_samples=len(samples))
    return model


if __name__ == "__main__":
    step, source, path = sys.argv[1:]
    tokens = np.load(path)
    found = perplexity(load(source) if step == "loaded" else by_gptq(source, tokens["samples"]), tokens["test"])
    assert "multiquant" not in sys.modules
    print(found)
