"""Shrinking, training, saving, loading and exporting of library architectures, at tiny sizes with random weights."""

import json

import numpy as np
import onnxruntime
import peft
import pytest
import timm
import torch
import transformers
from torch import nn

import unalike
from unalike import InputError

TEXT_MODEL_CONFIG = {
    "vocab_size": 50,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 64,
}
TRANSFORMER_CONFIGS = {
    "BertForSequenceClassification": TEXT_MODEL_CONFIG,
    "GPT2LMHeadModel": {"vocab_size": 50, "n_embd": 32, "n_layer": 2, "n_head": 4},
    "LlamaForCausalLM": TEXT_MODEL_CONFIG | {"num_key_value_heads": 2, "head_dim": 8},
    "T5ForConditionalGeneration": {
        "vocab_size": 50,
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 64,
        "num_layers": 2,
        "num_heads": 4,
    },
}


def build_transformer(name):
    torch.manual_seed(0)
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**TRANSFORMER_CONFIGS[name])).eval()
    mask = (torch.arange(10) < torch.randint(5, 11, (48, 1))).long()
    data = {"input_ids": torch.randint(1, 50, (48, 10)) * mask, "attention_mask": mask}
    if name.startswith("T5"):
        data["decoder_input_ids"] = torch.randint(50, (48, 6))
    return model, data


def build_mlp():
    return nn.Sequential(nn.Linear(6, 64), nn.ReLU(), nn.Linear(64, 3))


@pytest.fixture
def saved_result(tmp_path):
    result = unalike.shrink(build_mlp(), torch.randn(100, 6), flops=0.5)
    result.save(tmp_path / "small")
    return result, tmp_path / "small"


@pytest.mark.parametrize("name", TRANSFORMER_CONFIGS)
def test_transformers_prune_heads_and_units_and_reload_without_a_factory(name, tmp_path):
    model, data = build_transformer(name)
    result = unalike.shrink(model, data, flops=0.45, distill=1)
    pruned_layers = result.table[result.table.kept < 1]
    assert set(pruned_layers.kind) == {"heads", "units"}
    result.save(tmp_path)
    torch.testing.assert_close(unalike.load(tmp_path).network(**data).logits, result.model(**data).logits)
    if result.model.can_generate():
        options = {"max_new_tokens": 4, "pad_token_id": 0, "decoder_start_token_id": 0}
        cached_tokens, uncached_tokens = (
            result.model.generate(data["input_ids"][:1, :5], use_cache=use_cache, **options)
            for use_cache in (True, False)
        )
        assert torch.equal(cached_tokens, uncached_tokens)
        assert result.model.config.use_cache
    result.model.train()(**data).logits.square().mean().backward()
    assert all(weight.grad.isfinite().all() for weight in result.model.parameters())


def test_unrelated_attribute_equal_to_the_width_is_preserved():
    model, data = build_transformer("T5ForConditionalGeneration")  # It has 32 buckets, and 4 heads of 8.
    attention = unalike.shrink(model, data, flops=0.27, distill=False).model.decoder.block[0].layer[0].SelfAttention
    assert attention.n_heads < 4
    assert (attention.inner_dim, attention.relative_attention_num_buckets) == (8 * attention.n_heads, 32)


def test_padded_tokens_do_not_affect_the_result():
    model, data = build_transformer("BertForSequenceClassification")
    repadded_data = data | {"input_ids": data["input_ids"].masked_fill(data["attention_mask"] == 0, 7)}
    original_result, repadded_result = (
        unalike.shrink(model, inputs, flops=0.5, distill=False, kind="values") for inputs in (data, repadded_data)
    )
    assert original_result.table.equals(repadded_result.table)
    assert original_result.change == pytest.approx(repadded_result.change, rel=0.05)


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM"])
def test_uniform_widths_load_with_from_pretrained(name, tmp_path):
    model, data = build_transformer(name)
    result = unalike.shrink(model, data, flops=0.65, uniform=True, distill=False)
    result.save(tmp_path)
    loaded_model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded_model(**data).logits, result.model(**data).logits)
    assert loaded_model.num_parameters() < model.num_parameters()
    assert model.config.to_dict() == build_transformer(name)[0].config.to_dict()


def test_lora_adapters_are_pruned_with_their_base_layers():
    model, data = build_transformer("BertForSequenceClassification")
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["query", "dense"], init_lora_weights=False))
    student = unalike.shrink(model, data, flops=0.6, distill=False).model
    expected = student(**data).logits
    torch.testing.assert_close(student.merge_and_unload()(**data).logits, expected)


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext", "test_vit"])
def test_timm_models_shrink_and_reload(name, tmp_path):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=5, **({"img_size": 32} if "vit" in name else {}))
    x = torch.randn(40, 3, 32, 32)
    result = unalike.shrink(model, x, flops=0.7, distill=False)
    assert result.flops_kept <= 0.7
    result.save(tmp_path)
    torch.testing.assert_close(unalike.load(tmp_path).network(x), result.model(x))


def test_onnx_export_matches_at_different_input_shapes(tmp_path):
    model, data = build_transformer("BertForSequenceClassification")
    result = unalike.shrink(model, data, flops=0.5, distill=False)
    result.save(tmp_path)
    export_result = unalike.export(tmp_path, tmp_path / "model.onnx")
    assert (export_result.inputs, export_result.outputs) == (["input_ids", "attention_mask"], ["logits"])
    session = onnxruntime.InferenceSession(export_result.path)
    for sample_count, length in ((1, 4), (20, 10)):
        batch = {name: tensor[:sample_count, :length] for name, tensor in data.items()}
        (actual,) = session.run(None, {name: tensor.numpy() for name, tensor in batch.items()})
        np.testing.assert_allclose(actual, result.model(**batch).logits.detach(), atol=1e-5)
    assert b"site-packages" not in export_result.path.read_bytes()


def test_torch_export_matches_and_does_not_overwrite(saved_result, tmp_path):
    result, directory = saved_result
    unalike.export(directory, output_path := tmp_path / "model.pt2", model=build_mlp)
    x = torch.randn(11, 6)
    torch.testing.assert_close(torch.export.load(output_path).module()(input=x)["output"], result.model(x))
    with pytest.raises(InputError, match="already exists"):
        unalike.export(directory, output_path, model=build_mlp)
    with pytest.raises(InputError, match=r"end in \.onnx or \.pt2"):
        unalike.export(directory, tmp_path / "model.pt", model=build_mlp)


def test_loading_a_custom_class_requires_the_model_argument(saved_result):
    result, directory = saved_result
    original_model, x = build_mlp(), torch.randn(5, 6)
    for model in (build_mlp, original_model):
        torch.testing.assert_close(unalike.load(directory, model=model).network(x), result.model(x))
    assert original_model[0].weight.shape == (64, 6)
    with pytest.raises(InputError, match="shrunk Sequential, and loading imports nothing"):
        unalike.load(directory)
    with pytest.raises(InputError, match="differ in"):
        unalike.load(directory, model=nn.Linear(6, 3))
    with pytest.raises(InputError, match="already holds"):
        result.save(directory)


@pytest.mark.parametrize(
    "origin",
    [
        {"library": "transformers", "class": "pipeline", "config": {}},
        {"library": "timm", "name": "hf-hub:someone/model", "options": {}, "images": {}},
        {"library": "os"},
    ],
)
def test_metadata_origin_must_name_an_architecture(saved_result, origin):
    path = saved_result[1] / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"origin": origin}))
    with pytest.raises(InputError, match=r"has no model|Cannot load"):
        unalike.load(saved_result[1])


def test_library_model_with_a_replaced_layer_requires_the_model_argument(tmp_path):
    model, data = build_transformer("BertForSequenceClassification")
    model.bert.pooler.activation = nn.ReLU()
    with pytest.warns(UserWarning, match="another class"):
        unalike.shrink(model, data, flops=0.6, distill=False).save(tmp_path)
    with pytest.raises(InputError, match="Pass the original"):
        unalike.load(tmp_path)


def test_model_without_a_storable_config_is_saved(tmp_path):
    model = timm.create_model("test_vit", img_size=32, num_classes=5)
    model.pretrained_cfg["fixed_input_size"] = False  # The rebuilt model then has a different image size.
    x = torch.randn(40, 3, 32, 32)
    result = unalike.shrink(model, x, flops=0.7, distill=False)
    with pytest.warns(UserWarning, match="timm cannot rebuild"):
        result.save(tmp_path)
    torch.testing.assert_close(unalike.load(tmp_path, model=model).network(x), result.model(x))


def test_layer_names_are_escaped_in_the_html_report():
    model = nn.Sequential()
    for name, layer in zip(("<script>$x$", "act", "head"), build_mlp(), strict=True):
        model.add_module(name, layer)
    html = unalike.shrink(model, torch.randn(100, 6), flops=0.5).to_html()
    assert "&lt;script&gt;" in html
    assert "<script>" not in html
