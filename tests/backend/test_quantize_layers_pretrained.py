"""Hugging Face's models. benchmarks/language_models.py has the figures against torchao."""

import copy

import numpy as np
import pytest
from helpers import rows
from native_layers import check_layer, framework, matrix

import multiquant as mq

pytestmark = [pytest.mark.only("torch"), pytest.mark.downloads]
TEXTS = ["A warm, funny and moving film.", "Dull from start to finish.", "I would not watch it again.", "Superb!"]


def pretrained(kind, name):
    import transformers

    return getattr(transformers, kind).from_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)


def test_conv1d_is_a_dense_layer():
    from transformers.pytorch_utils import Conv1D

    x = np.random.default_rng(0).normal(size=(2, 3, 5)).astype(np.float32)
    check_layer(Conv1D(4, 5), x * 20, {"weight": matrix()}, matrix())


def test_distilbert_calibrates_on_its_tokenizers_output():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model, tokenizer = pretrained("AutoModelForSequenceClassification", name)
    batch, labels = tokenizer(TEXTS, padding=True, return_tensors="pt"), np.array([1, 0, 0, 1])
    q = mq.calibrate(mq.quantize_layers(model), [batch])
    assert mq.evaluate(q, (batch, labels))["accuracy"] == 1
    assert {row["op"] for row in mq.summary(q).rows if row["weights"] == "float"} == {"layer_norm"}


def test_distilgpt2_generates_and_stays_tied():
    model, tokenizer = pretrained("AutoModelForCausalLM", "distilbert/distilgpt2")
    config = mq.Config(activations="uint8/token/dynamic")
    q, prompt = mq.quantize_layers(model, config), tokenizer("One, two, three, four,", return_tensors="pt")
    assert type(q) is type(model)
    assert q.lm_head.weight is q.transformer.wte.weight
    assert rows(q)["transformer.h.0.attn.c_attn"]["weights"] == "int8/channel"
    assert tokenizer.decode(q.generate(**prompt, max_new_tokens=3, do_sample=False)[0]).endswith("five, six")

    fresh = copy.deepcopy(q)
    q(**prompt, labels=prompt.input_ids).loss.backward()
    framework().optim.SGD(q.parameters(), 1e-3).step()
    mq.save(q, "gpt2.safetensors")
    expected = mq.predict(q, prompt)["logits"]
    assert (mq.predict(fresh, prompt)["logits"] != expected).any()
    np.testing.assert_array_equal(mq.predict(mq.load("gpt2.safetensors", into=fresh), prompt)["logits"], expected)
