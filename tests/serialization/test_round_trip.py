"""A saved model reloads with equal outputs, or `save` says why it does not."""

import errno
import json
import pickle

import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

import unalike
from unalike import InputError

SIZES = {"vocab_size": 30, "hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
OPTIONS = {"flops": 0.8, "distill": False, "progress": False}


def create_tokens():
    return {"input_ids": torch.randint(30, (48, 8))}


def build_bert(model_class=transformers.BertForSequenceClassification, **options):
    return model_class(transformers.BertConfig(**SIZES, initializer_range=0.3), **options).eval()


def build_llama(**settings):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **settings)).eval()


def build_mlp():
    return nn.Sequential(nn.Linear(6, 64), nn.LeakyReLU(), nn.Linear(64, 3))


def assert_reloads(result, directory, inputs, model=None):
    result.save(directory)
    network = unalike.load(directory, model).network
    torch.testing.assert_close(network(**inputs)[0], result.model(**inputs)[0], atol=0, rtol=0)
    return network


@pytest.mark.parametrize("is_tied_in_config", [False, True])
def test_ties_that_contradict_the_config_are_restored(is_tied_in_config, tmp_path):
    model, inputs = build_llama(tie_word_embeddings=is_tied_in_config), create_tokens()
    model.lm_head.weight = nn.Parameter(torch.randn(30, 16)) if is_tied_in_config else model.model.embed_tokens.weight
    network = assert_reloads(unalike.shrink(model, inputs, **OPTIONS), tmp_path, inputs)
    assert (network.lm_head.weight is network.model.embed_tokens.weight) != is_tied_in_config


def test_uniform_model_keeps_attention_generation_config_and_dtype(tmp_path):
    model, inputs = build_llama(attn_implementation="eager", dtype="float32"), create_tokens()
    model.generation_config.update(eos_token_id=[3, 4], repetition_penalty=1.3)
    result = unalike.shrink(model, inputs, uniform=True, **OPTIONS)
    result.model.bfloat16()
    networks = [assert_reloads(result, tmp_path, inputs), type(model).from_pretrained(tmp_path)]
    model.generation_config = transformers.GenerationConfig()
    for network in (*networks, unalike.load(tmp_path, model).network):
        assert network.config._attn_implementation == "eager"
        assert network.config.intermediate_size == network.model.layers[0].mlp.up_proj.out_features < 64
        assert (network.generation_config.eos_token_id, network.generation_config.repetition_penalty) == ([3, 4], 1.3)
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "bfloat16"
    assert {tensor.dtype for tensor in load_file(tmp_path / "model.safetensors").values()} == {torch.bfloat16}


@pytest.mark.parametrize("uniform", [False, True])
def test_encoder_without_a_pooler_reloads(uniform, tmp_path):
    model, inputs = build_bert(transformers.BertModel, add_pooling_layer=False), create_tokens()
    assert assert_reloads(unalike.shrink(model, inputs, uniform=uniform, **OPTIONS), tmp_path, inputs).pooler is None


def test_timm_constructor_options_are_inferred(tmp_path):
    model = timm.create_model("test_resnet", num_classes=3, in_chans=1, global_pool="max")
    inputs = {"x": torch.randn(40, 1, 16, 16)}
    assert_reloads(unalike.shrink(model, inputs, **OPTIONS), tmp_path, inputs)


def test_setting_outside_the_config_is_detected_with_a_forward_function(tmp_path):
    model, batches = build_bert(), [create_tokens() for _ in range(8)]
    model.bert.embeddings.LayerNorm.eps = 0.5
    result = unalike.shrink(model, batches, forward=lambda network, batch: network(**batch), **OPTIONS)
    with pytest.warns(UserWarning, match="as model=.*outputs on the calibration samples differ"):
        assert_reloads(result, tmp_path, batches[0], model)
    assert any("model=" in note for note in json.loads((tmp_path / "results.json").read_text())["notes"])
    with pytest.raises(InputError, match="Pass the original"):
        unalike.load(tmp_path)


def test_model_that_does_not_reload_is_not_saved(tmp_path):
    result = unalike.shrink(build_mlp(), torch.randn(100, 6), **OPTIONS)
    result.model[1].negative_slope = 0.5
    with pytest.raises(InputError, match="does not reload, even with model="):
        result.save(tmp_path / "small")
    assert not list(tmp_path.iterdir())


def test_uniform_model_that_its_library_does_not_reproduce_is_not_saved(tmp_path):
    model = build_bert()
    model.bert.pooler.activation = nn.ReLU()
    result = unalike.shrink(model, create_tokens(), uniform=True, **OPTIONS)
    with pytest.warns(UserWarning, match="model="), pytest.raises(InputError, match="does not reload from its files"):
        result.save(tmp_path / "small")
    assert not list(tmp_path.iterdir())


def test_result_with_a_forward_function_can_be_pickled_and_saved(tmp_path):
    result = unalike.shrink(build_mlp(), list(torch.randn(8, 16, 6)), forward=lambda model, x: model(x), **OPTIONS)
    assert_reloads(pickle.loads(pickle.dumps(result)), tmp_path, {"input": torch.randn(4, 6)}, build_mlp)


def test_offloaded_parameters_are_rejected():
    model = build_mlp()
    model[2].to("meta")
    with pytest.raises(InputError, match=r"'2\.weight' is on the meta device"):
        unalike.shrink(model, torch.randn(100, 6))


def test_edited_metadata_is_rejected(tmp_path):
    unalike.shrink(build_bert(), create_tokens(), **OPTIONS).save(tmp_path)
    path = tmp_path / "model.json"
    original_text = path.read_text()
    for old_text, new_text, message in [
        ('"hidden_act": "gelu"', '"hidden_act": "relu"', "were edited"),
        ('"dtype": "int64"', '"dtype": "int65"', r"inputs\[0\] is invalid: `dtype` must name"),
        ('"dtype": "float32"', '"dtype": "load"', "`dtype` must name"),
        ('"num_labels": 2', '"num_labels": true', "Expected `int`, got `bool`"),
    ]:
        path.write_text(original_text.replace(old_text, new_text))
        with pytest.raises(InputError, match=message):
            unalike.load(tmp_path)
    path.write_text(json.dumps(json.loads(original_text), indent=2, sort_keys=True))
    unalike.load(tmp_path)


def test_full_disk_leaves_no_partial_model(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    result = unalike.shrink(build_mlp(), torch.randn(100, 6), **OPTIONS)
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(InputError, match="No space left"):
        result.save(tmp_path / "small")
    assert not list(tmp_path.iterdir())
