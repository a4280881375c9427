"""Hugging Face models with random weights, exported for `from_pretrained`."""

import json
import warnings

import numpy as np
import pytest
from helpers import few_digits, refused, small_net

import multiquant as mq

TARGET = "compressed-tensors"
TOKENS = np.random.default_rng(0).integers(96, size=(24, 12))
on_torch = pytest.mark.only("torch")


def llama(tied=True, **options):
    pytest.importorskip("compressed_tensors", reason="compressed-tensors needs a newer torch")
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=tied, **options)
    return transformers.LlamaForCausalLM(config).eval()


def assert_loads_as(q, folder="out", tolerance=1e-5):
    expected = mq.predict(q, TOKENS)["logits"]
    found = mq.predict(type(q).from_pretrained(folder), TOKENS)["logits"]
    np.testing.assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())


def stored(folder):
    import safetensors.torch

    return safetensors.torch.load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


@on_torch
@pytest.mark.parametrize(
    ("weights", "kind", "name", "size"),
    [
        ("int4/group32/mse", "pack-quantized", "weight_packed", 64 * 64 // 2),
        ("uint4/group16/last", "pack-quantized", "weight_packed", 64 * 64 // 2),
        ("int4/channel/full/mse", "pack-quantized", "weight_packed", 64 * 64 // 2),
        ("uint8/channel", "pack-quantized", "weight_packed", 64 * 64),
        ("int8/group32", "pack-quantized", "weight_packed", 64 * 64),
        ("fp8e4m3", "naive-quantized", "weight", 64 * 64),
        ("fp8e4m3/channel", "naive-quantized", "weight", 64 * 64),
    ],
)
def test_refined_weights_and_biases_load_as_they_were_evaluated(weights, kind, name, size, tmp_path):
    q = mq.refine(mq.quantize_layers(llama(attention_bias=True), mq.Config(weights, "float")), TOKENS)
    report = mq.export(q, "out", target=TARGET, check=TOKENS[:2])
    assert (report.agrees, report.identical, report.samples, report.target) == (True, 1, 2, TARGET)
    assert "'model.embed_tokens'" in report.notes[0] and 5 < report.float_sqnr_db < 70
    assert_loads_as(q)
    tensors, config = stored(tmp_path / "out")
    assert (config["quantization_config"]["format"], config["quantization_config"]["ignore"]) == (kind, ["lm_head"])
    assert tensors[f"model.layers.0.self_attn.q_proj.{name}"].nbytes == size
    assert not [name for name in tensors if "lm_head" in name or "_quant" in name]


@on_torch
@pytest.mark.parametrize(
    "inputs", ["fp8e4m3/token/dynamic", "fp8e4m3/dynamic", "fp8e4m3", "int8/token/dynamic", "int8"]
)
def test_inputs_are_rounded_there_too(inputs, tmp_path):
    weights = f"{inputs.partition('/')[0]}/channel"
    q = mq.calibrate(mq.quantize_layers(llama(tied=False), mq.Config(weights, inputs)), TOKENS)
    report = mq.export(q, "out", target=TARGET, check=TOKENS[:1])
    assert report.agrees
    (group,) = stored(tmp_path / "out")[1]["quantization_config"]["config_groups"].values()
    assert group["input_activations"]["dynamic"] == ("dynamic" in inputs)
    assert report.identical > (0.99 if inputs.startswith("fp8") else 0.3)


@on_torch
@pytest.mark.parametrize("tied", [True, False])
def test_layers_keep_their_own_specs(tied):
    overrides = {"lm_head": {"weights": "int8/channel"}, "*.embed_tokens": "float", "*.o_proj": "float"}
    q = mq.quantize_layers(llama(tied), mq.Config("int4/group32", "float", overrides=overrides))
    mq.export(q, "out/", target=TARGET)
    assert_loads_as(q)


@on_torch
def test_a_model_in_bfloat16_stays_in_it():
    import torch

    q = mq.quantize_layers(llama().bfloat16(), mq.Config("int8/channel", "float"))
    assert mq.export(q, "out", target=TARGET).agrees
    assert type(q).from_pretrained("out").dtype == torch.bfloat16
    assert_loads_as(q, tolerance=2**-5)


@on_torch
def test_a_refusal_names_the_cause_and_leaves_the_folder_alone(tmp_path):
    import transformers

    (folder := tmp_path / "out").mkdir()
    (folder / "tokenizer.json").write_text("{}")
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1))
    for net, config, phrases in [
        (llama(), mq.Config(), ["'uint8' inputs", 'activations="float"']),
        (llama(), mq.Config("mxfp4", "float"), ["q_proj", "'mxfp4' weights"]),
        (llama(), mq.Config("int4/group64", "float"), ["down_proj", "96 inputs"]),
        (llama(), mq.Config("float", "float"), ["no quantized"]),
        (llama(), mq.Config("fp8e4m3", "fp8e4m3"), ["has seen no data"]),
        (gpt2, mq.Config(activations="float"), ["Conv1D", "packed=True"]),
    ]:
        with refused(ValueError, *phrases):
            mq.export(mq.quantize_layers(net, config), "out", target=TARGET)
    q = mq.quantize_layers(llama(), mq.Config(activations="float"))
    with refused(TypeError, 'target="compressed-tensors"'):
        mq.export(q, "net.onnx")
    with refused(ValueError, "'io'"):
        mq.export(q, "out", target=TARGET, io="int8")
    (other := folder / "model-00001-of-00002.safetensors").touch()
    with refused(ValueError, other.name):
        mq.export(q, "out", target=TARGET)
    other.unlink()
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "tokenizer.json"]
    mq.export(q, "out", target=TARGET)
    assert {path.name for path in folder.iterdir()} >= {"tokenizer.json", "config.json", "model.safetensors"}


@on_torch
def test_save_pretrained_keeps_the_trainable_state_and_warns(tmp_path):
    net = llama()
    q = mq.refine(mq.quantize_layers(net, mq.Config("int4/group32", "float")), TOKENS)
    with pytest.warns(UserWarning, match='from_pretrained would give the float model.*target="compressed-tensors"'):
        q.save_pretrained("state")
    twin = mq.quantize_layers(llama(), mq.Config("int4/group32", "float"))
    twin.load_state_dict(stored(tmp_path / "state")[0], strict=False)
    np.testing.assert_array_equal(mq.predict(twin, TOKENS)["logits"], mq.predict(q, TOKENS)["logits"])
    assert q.config.use_cache
    with warnings.catch_warnings(action="error"):
        net.save_pretrained("float")


def test_other_models_are_told_what_to_call():
    with refused((TypeError, ValueError), "packed=True"):
        mq.export(mq.quantize_layers(small_net()), "out", target=TARGET)
    with refused(TypeError, "mq.quantize_layers"):
        mq.export(mq.quantize(small_net(), example=few_digits(1)[0]), "out", target=TARGET)


@on_torch
@pytest.mark.parametrize("spec", ["int8/channel/fixed(-0.1,0.1)", "int4/group16/fixed(-0.1,0.1)"])
def test_a_fixed_range_is_given_to_every_group(spec):
    mq.export(q := mq.quantize_layers(llama(), mq.Config(spec, "float")), "out", target=TARGET)
    assert_loads_as(q)


@on_torch
def test_a_float_model_is_not_replaced_and_a_family_that_cannot_load_is_refused(tmp_path):
    import transformers

    (net := llama()).save_pretrained("source")
    with refused(ValueError, "holds a float model"):
        mq.export(mq.quantize_layers(net, mq.Config(activations="float")), "source", target=TARGET)
    t5 = transformers.T5EncoderModel(transformers.T5Config(vocab_size=9, d_model=8, d_kv=8, d_ff=8, num_layers=1))
    with refused(ValueError, "cannot load a T5EncoderModel", "packed=True"):
        mq.export(mq.quantize_layers(t5, mq.Config(activations="float")), "out", target=TARGET)
    assert not (tmp_path / "out").exists()
