"""Shrink many tiny architectures with random weights: python benchmarks/compression/sweep.py [NAME ...]

Each must produce a smaller model that runs, trains, saves and reloads, or raise an InputError.
"""

import sys
import tempfile
import time
import traceback
from functools import partial

import timm
import torch
import torchvision
import transformers

import unalike
from unalike.batching.outputs import extract_named_outputs

SAMPLE_COUNT = 48
TINY_VIT_OPTIONS = {"depth": 2, "embed_dim": 48, "num_heads": 4, "img_size": 32}
TIMM_OPTIONS = {
    "test_resnet": {},
    "resnet10t": {"channels": (16, 16, 32, 32)},
    "seresnext26d_32x4d": {"channels": (16, 16, 32, 32), "stem_width": 8},
    "test_efficientnet": {},
    "test_efficientnet_gn": {},
    "tf_efficientnet_lite0": {},
    "mobilenetv2_035": {},
    "mobilenetv3_small_050": {},
    "mobilenetv4_conv_small_035": {},
    "regnety_002": {},
    "ghostnet_050": {},
    "test_byobnet": {},
    "test_nfnet": {},
    "test_convnext": {},
    "convnextv2_atto": {"dims": (16, 16, 32, 32), "depths": (1, 1, 1, 1)},
    "vit_tiny_patch16_224": TINY_VIT_OPTIONS,
    "deit_tiny_distilled_patch16_224": TINY_VIT_OPTIONS,
    "eva02_tiny_patch14_224": TINY_VIT_OPTIONS | {"img_size": 28, "num_heads": 3},
    "beit_base_patch16_224": TINY_VIT_OPTIONS,
    "swin_tiny_patch4_window7_224": {
        "embed_dim": 24,
        "depths": (2, 2),
        "num_heads": (3, 6),
        "img_size": 32,
        "window_size": 4,
    },
    "mixer_s16_224": {"img_size": 32},
    "xcit_nano_12_p16_224": {"depth": 2, "embed_dim": 64},
    "mobilevit_xxs": {},
}
TORCHVISION_OPTIONS = {
    "regnet_x_400mf": {},
    "densenet": {"growth_rate": 16, "block_config": (2, 2), "num_init_features": 16},
    "mobilenet_v2": {"width_mult": 0.25},
    "mobilenet_v3_small": {"width_mult": 0.5},
    "shufflenet_v2_x0_5": {},
    "squeezenet1_1": {},
    "mnasnet0_5": {},
    "vit": {"image_size": 32, "patch_size": 8, "num_layers": 2, "num_heads": 4, "hidden_dim": 32, "mlp_dim": 128},
}
ENCODER_CONFIG = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
TEXT_CONFIG = ENCODER_CONFIG | {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED_QUERY_CONFIG = TEXT_CONFIG | {"num_key_value_heads": 2, "head_dim": 8}
T5_CONFIG = {"vocab_size": 100, "d_model": 32, "d_kv": 8, "d_ff": 128, "num_layers": 2, "num_heads": 4}
BART_CONFIG = {"vocab_size": 100, "d_model": 32} | {
    f"{stack}_{name}": value
    for stack in ("encoder", "decoder")
    for name, value in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 128))
}
TRANSFORMERS_CONFIGS = {
    "BertForSequenceClassification": TEXT_CONFIG,
    "RobertaForTokenClassification": TEXT_CONFIG,
    "DistilBertForQuestionAnswering": {"vocab_size": 100, "dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 128},
    "DebertaV2Model": TEXT_CONFIG,
    "ModernBertForMaskedLM": TEXT_CONFIG | {"cls_token_id": 1, "sep_token_id": 2},
    "MPNetModel": TEXT_CONFIG,
    "AlbertModel": TEXT_CONFIG | {"embedding_size": 16},
    "GPT2LMHeadModel": {"vocab_size": 100, "n_embd": 32, "n_layer": 2, "n_head": 4},
    "GPTNeoXForCausalLM": TEXT_CONFIG,
    "OPTForCausalLM": TEXT_CONFIG | {"ffn_dim": 128, "word_embed_proj_dim": 32},
    "LlamaForCausalLM": GROUPED_QUERY_CONFIG,
    "Qwen3ForCausalLM": GROUPED_QUERY_CONFIG,
    "Gemma2ForCausalLM": GROUPED_QUERY_CONFIG,
    "Phi3ForCausalLM": GROUPED_QUERY_CONFIG,
    "MixtralForCausalLM": GROUPED_QUERY_CONFIG | {"num_local_experts": 4},
    "T5ForConditionalGeneration": T5_CONFIG,
    "MT5ForConditionalGeneration": T5_CONFIG,
    "BartForConditionalGeneration": BART_CONFIG,
    "ViTForImageClassification": ENCODER_CONFIG | {"image_size": 32, "patch_size": 8},
    "Dinov2Model": ENCODER_CONFIG | {"image_size": 32, "patch_size": 8},
    "ResNetForImageClassification": {"embedding_size": 16, "hidden_sizes": [64, 128], "depths": [1, 2]},
}


def build_timm_model(name):
    model = timm.create_model(name, num_classes=10, **TIMM_OPTIONS[name])
    if name.startswith("mixer"):  # Its head starts at zero.
        model.head.reset_parameters()
    return model


def build_torchvision_model(name):
    classes = {"densenet": torchvision.models.DenseNet, "vit": torchvision.models.VisionTransformer}
    model = classes.get(name, partial(torchvision.models.get_model, name))(num_classes=10, **TORCHVISION_OPTIONS[name])
    if name == "vit":  # Its head starts at zero.
        model.heads.head.reset_parameters()
    return model


def build_transformers_model(name):
    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**TRANSFORMERS_CONFIGS[name]))


def create_inputs(model):
    name = getattr(model, "main_input_name", None)
    if name != "input_ids":
        size = getattr(getattr(model, "patch_embed", None), "img_size", None) or (32, 32)
        return {name or "x": torch.randn(SAMPLE_COUNT, 3, *size)}
    mask = (torch.arange(12) < torch.randint(6, 13, (SAMPLE_COUNT, 1))).long()
    inputs = {"input_ids": torch.randint(3, 100, (SAMPLE_COUNT, 12)) * mask, "attention_mask": mask}
    if getattr(model.config, "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = torch.randint(3, 100, (SAMPLE_COUNT, 7))
    return inputs


def calibrate_batch_norms(model, inputs):
    """Estimate the batch norm statistics on `inputs`, without which a random network's outputs are nearly constant."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
            torch.nn.init.uniform_(module.weight, 0.5, 1)
    with torch.no_grad():
        model.train()(**inputs)
    return model.eval()


def compute_first_output(model, inputs):
    return next(iter(extract_named_outputs(model(**inputs)).values()))


def check_architecture(build_model):
    torch.manual_seed(0)
    model = build_model()
    inputs = create_inputs(model)
    result = unalike.shrink(calibrate_batch_norms(model, inputs), inputs, flops=0.8, distill=1, progress=False)
    assert result.flops_kept <= 0.8001, result.flops_kept
    with tempfile.TemporaryDirectory() as directory, torch.no_grad():
        result.save(directory)
        try:
            loaded_model, load_method = unalike.load(directory), "by itself"
        except unalike.InputError:
            loaded_model, load_method = unalike.load(directory, model=build_model), "with its class"
        torch.testing.assert_close(
            compute_first_output(loaded_model.network, inputs), compute_first_output(result.model, inputs)
        )
    if hasattr(result.model, "generate"):
        result.model.generate(inputs["input_ids"][:1, :5], max_new_tokens=3, decoder_start_token_id=0, pad_token_id=0)
    compute_first_output(result.model.train(), inputs).square().mean().backward()
    assert all(weight.grad.isfinite().all() for weight in result.model.parameters() if weight.grad is not None)
    group_summary = ", ".join(f"{count} of {kind}" for kind, count in result.table.kind.value_counts().items())
    reasons = "; ".join(sorted(set(result.left_alone.values()))[:2])
    return f"shrunk | {result.flops_kept:.2f} | {group_summary} | {load_method} | {len(result.left_alone)} {reasons}"


def main(selected_names):
    builders = {f"timm/{name}": partial(build_timm_model, name) for name in TIMM_OPTIONS}
    builders |= {f"torchvision/{name}": partial(build_torchvision_model, name) for name in TORCHVISION_OPTIONS}
    builders |= {name: partial(build_transformers_model, name) for name in TRANSFORMERS_CONFIGS}
    print("| Architecture | Seconds | Outcome | FLOPs kept | Pruning groups | Reloads | Not pruned |")
    print("|---" * 7 + "|")
    outcomes = []
    for name in selected_names or builders:
        start = time.process_time()
        try:
            outcome = check_architecture(builders[name])
        except unalike.InputError as error:
            outcome = f"rejected | {error}"
        except Exception:
            outcome = "failed | " + traceback.format_exc(-3)
        outcomes.append(outcome.split()[0])
        print(f"| {name} | {time.process_time() - start:.1f} | {outcome} |", flush=True)
    print("\n" + ", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in ("shrunk", "rejected", "failed")))
    return int("failed" in outcomes)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
