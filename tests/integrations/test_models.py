"""Tests of `attach` on randomly initialized timm, torchvision, Transformers and PEFT models."""

from copy import deepcopy

import peft
import pytest
import timm
import torch
import torchvision
import transformers

import unalike
from tests.references import compute_relative_error
from tests.regularization.helpers import copy_and_attach, flatten_gradients

TOKENS = torch.arange(96).view(8, 12) * 7 % 49 + 1
MASK = (torch.arange(12) < torch.arange(5, 13)[:, None]).long()
LABELS = torch.arange(8) % 2


def create_transformer(model_type, task="SequenceClassification"):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=50, pad_token_id=0, **sizes)
    return getattr(transformers, f"AutoModel{'For' * bool(task)}{task}").from_config(config)


def compute_seeded_gradients(model, compute_loss):
    torch.manual_seed(1)
    model.zero_grad()
    compute_loss(model).backward()
    return flatten_gradients(model)


@pytest.mark.parametrize(
    ("library", "name", "head"),
    [
        ("timm", "resnet18", "fc"),
        ("timm", "vit_tiny_patch16_224", "head"),
        ("timm", "swin_tiny_patch4_window7_224", "head.fc"),
        ("timm", "efficientnet_b0", "classifier"),
        ("torchvision", "resnet18", "fc"),
        ("torchvision", "mobilenet_v2", "classifier.1"),
        ("torchvision", "vit_b_16", "heads.head"),
        ("torchvision", "googlenet", "fc"),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_head_of_vision_models_is_detected(library, name, head):
    with torch.device("meta"):
        model = (timm.create_model if library == "timm" else torchvision.models.get_model)(name)
    assert unalike.attach(model).layers == [head]


def test_timm_functional_dropout_is_intercepted_under_fullgraph_compilation():
    model = timm.create_model("test_resnet", drop_rate=0.5, num_classes=2)
    x = torch.randn(8, 3, 32, 32)

    def compute_loss(model):
        return torch.nn.functional.cross_entropy(model(x), LABELS)

    compiled_model = torch.compile(copy_and_attach(model), backend="aot_eager", fullgraph=True)
    assert (
        compute_relative_error(
            compute_seeded_gradients(compiled_model, compute_loss),
            compute_seeded_gradients(copy_and_attach(model, "global_pool"), compute_loss),
        )
        < 1e-4
    )


def test_swin_feature_maps_are_channels_last():
    model = timm.create_model("swin_tiny_patch4_window7_224", img_size=64, depths=(1, 1, 1, 1))
    with unalike.capture(model, "layers.0") as features:
        model(torch.randn(2, 3, 64, 64))
    assert features["layers.0"].shape == (2 * 16 * 16, 96)


def compute_classification_loss(model):
    return model(input_ids=TOKENS * MASK, attention_mask=MASK, labels=LABELS).loss


def test_default_layer_of_bert_is_the_pooler_output_before_dropout():
    model = create_transformer("bert")
    default_gradients = compute_seeded_gradients(copy_and_attach(model, penalty="ldm"), compute_classification_loss)
    assert torch.equal(
        default_gradients,
        compute_seeded_gradients(copy_and_attach(model, "bert.pooler", "ldm"), compute_classification_loss),
    )
    assert (
        compute_relative_error(default_gradients, compute_seeded_gradients(model, compute_classification_loss)) > 0.01
    )


@pytest.mark.parametrize("use_lora", [False, True])
@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert", "gpt2", "llama"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_sequence_classifiers_are_regularized_with_one_row_per_sample(model_type, use_lora):
    model = create_transformer(model_type)
    if use_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", target_modules="all-linear"))
    attachment = unalike.attach(model, penalty="ldm")
    compute_classification_loss(model).backward()
    assert "lora" not in attachment.layers[0]
    assert (attachment.stats["pushes"], attachment.stats["rows"]) == (1, 8)


@pytest.mark.parametrize(("model_type", "task"), [("gpt2", "CausalLM"), ("llama", "CausalLM"), ("bert", "MaskedLM")])
def test_language_models_use_supervised_tokens_only(model_type, task):
    model = create_transformer(model_type, task)
    attachment = unalike.attach(model, penalty="ldm")
    labels = TOKENS.masked_fill((MASK == 0) | (torch.arange(12) < 4), -100)
    model(input_ids=TOKENS, attention_mask=MASK, labels=labels).loss.backward()
    assert attachment.stats["rows"] == (labels != -100).sum()


def test_head_with_an_adapter_is_detected_as_one_layer():
    model = peft.get_peft_model(timm.create_model("test_vit"), peft.LoraConfig(target_modules=["qkv", "head"]))
    assert unalike.attach(model).layers == ["base_model.model.head"]


@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_lm_head_of_encoder_decoder_models_is_detected(model_type):
    with torch.device("meta"):
        model = transformers.AutoModelForSeq2SeqLM.from_config(transformers.AutoConfig.for_model(model_type))
    assert unalike.attach(model).layers == ["lm_head"]


def test_models_without_a_head_raise():
    for model in (create_transformer("bert", ""), timm.create_model("test_resnet", num_classes=0)):
        with pytest.raises(unalike.InputError, match="Candidates"):
            unalike.attach(model)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_preserves_gradients(reentrant):
    model = create_transformer("bert")
    checkpointed_model = deepcopy(model)
    checkpointed_model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    layer = "bert.encoder.layer.0.intermediate"
    assert (
        compute_relative_error(
            *(
                compute_seeded_gradients(copy_and_attach(tested_model, layer, "ldm"), compute_classification_loss)
                for tested_model in (checkpointed_model, model)
            )
        )
        < 1e-5
    )
