"""The type of each output comes from evidence, and every prediction tensor is an output."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

from unalike.batching.iteration import iter_batches
from unalike.batching.outputs import extract_named_outputs
from unalike.compression.evaluation.outputs import create_output_reader
from unalike.errors import InputError

ALL_READINGS = ("softmax", "sigmoid", "values")


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


class Postprocessed(nn.Module):
    def __init__(self, network, postprocess):
        super().__init__()
        self.network, self.postprocess = network, postprocess

    def forward(self, inputs):
        return self.postprocess(self.network(inputs))


def infer_specs(model, data, kind=None, select_output=None):
    batches = list(iter_batches(data, model.eval(), 64, None, None))
    return create_output_reader(model, batches[0].select_samples(range(4)), select_output, kind, batches).specs


@pytest.mark.parametrize("gain", [0.01, 3, 1000])
def test_spread_is_not_evidence(gain):
    (spec,) = infer_specs(nn.Linear(8, 5), gain * torch.randn(64, 8))
    assert (spec.kind, spec.task, spec.readings) == ("unknown", "unknown", ALL_READINGS)


@pytest.mark.parametrize(
    ("postprocess", "expected_kind", "expected_readings"),
    [
        (lambda x: x.softmax(1), "probabilities", ("softmax",)),
        (lambda x: (x.softmax(1) + (2 * x).softmax(1)) / 2, "probabilities", ("softmax",)),
        (lambda x: x.log_softmax(1), "scores", ("softmax",)),
        (lambda x: x.softmax(1)[:, 1], "unknown", ("sigmoid", "values")),
        (torch.sigmoid, "multi_label", ("sigmoid", "values")),
        (functional.normalize, "embedding", ("embedding",)),
        (lambda x: x / x.norm(dim=1, keepdim=True), "embedding", ("embedding",)),
        (functional.relu, "embedding", ("embedding",)),
        (lambda x: x[:, :2].relu(), "values", ("values",)),
        (functional.softplus, "values", ("values",)),
        (lambda x: torch.cat([x[:, :4], x[:, 4:].softmax(1)], 1), "values", ("values",)),
    ],
)
def test_last_operation_is_evidence(postprocess, expected_kind, expected_readings):
    (spec,) = infer_specs(Postprocessed(nn.Linear(8, 40), postprocess), torch.randn(64, 8))
    assert (spec.kind, spec.readings) == (expected_kind, expected_readings)


def test_each_output_has_its_own_last_operation_and_axis():
    def postprocess(maps):
        return maps.softmax(1), maps.permute(0, 2, 3, 1), maps.flatten(2).sigmoid(), maps.mean((2, 3)).log_softmax(1)

    specs = infer_specs(Postprocessed(nn.Conv2d(2, 5, 1), postprocess), torch.randn(8, 2, 5, 5))
    assert [(spec.kind, spec.axis) for spec in specs] == [
        ("probabilities", -3),
        ("unknown", -1),
        ("unknown", -2),
        ("scores", -1),
    ]


@pytest.mark.parametrize(
    ("column_count", "create_labels", "expected_kind", "expected_task"),
    [
        (4, lambda _: torch.arange(128) // 32, "scores", "classification"),
        (4, lambda _: functional.one_hot(torch.arange(128) % 4).float(), "scores", "classification"),
        (1, lambda _: torch.arange(128.0) % 2, "scores", "classification"),
        (500, lambda outputs: outputs.argmax(1), "scores", "classification"),
        (4, lambda outputs: (outputs > 0).float(), "multi_label", "multi_label"),
        (4, lambda outputs: 3 * outputs, "values", "regression"),
        (4, lambda outputs: outputs.sigmoid(), "unknown", "unknown"),
        (64, lambda _: torch.arange(128) % 4, "unknown", "unknown"),
    ],
    ids=["sorted", "one_hot", "binary", "missing_classes", "multi_hot", "real", "fractions", "projection_head"],
)
def test_labels_are_evidence(column_count, create_labels, expected_kind, expected_task):
    model, inputs = nn.Linear(8, column_count).requires_grad_(False), torch.randn(128, 8)
    (spec,) = infer_specs(model, (inputs, create_labels(model(inputs))))
    assert (spec.kind, spec.task) == (expected_kind, expected_task)


def test_transposed_similarity_matrix_has_its_samples_first():
    specs = infer_specs(Postprocessed(nn.Linear(8, 5), lambda x: (torch.ones(3, 5) @ x.T).T), torch.randn(64, 8))
    assert [(spec.axis, spec.column_count) for spec in specs] == [(-1, 3)]


def test_class_labels_describe_only_the_matching_output():
    model = Postprocessed(nn.Linear(8, 7), lambda x: {"boxes": x[:, :4], "classes": x[:, 4:]})
    specs = infer_specs(model, (torch.randn(64, 8), torch.arange(64) % 3))
    assert [spec.kind for spec in specs] == ["unknown", "scores"]


def test_images_and_diffusion_noise_are_values():
    class Denoiser(nn.Conv2d):
        def forward(self, sample, timestep):
            return super().forward(sample + timestep[:, None, None, None])

    (noise_spec,) = infer_specs(Denoiser(4, 4, 1), {"sample": torch.randn(8, 4, 6, 6), "timestep": torch.rand(8)})
    (image_spec,) = infer_specs(nn.Sequential(nn.ConvTranspose2d(4, 3, 2), nn.Sigmoid()), torch.randn(8, 4, 6, 6))
    assert [(spec.kind, spec.readings, spec.axis) for spec in (noise_spec, image_spec)] == 2 * [
        ("values", ("values",), -3)
    ]


def test_custom_language_model_is_recognized():
    (spec,) = infer_specs(nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50)), torch.randint(50, (8, 6)))
    assert (spec.kind, spec.task) == ("scores", "language_modeling")


@pytest.mark.parametrize(
    ("class_name", "options", "expected_kind", "expected_task"),
    [
        ("BertForSequenceClassification", {}, "scores", "classification"),
        ("BertForSequenceClassification", {"problem_type": "multi_label_classification"}, "multi_label", "multi_label"),
        ("BertForSequenceClassification", {"problem_type": "regression"}, "values", "regression"),
        ("BertForSequenceClassification", {"num_labels": 1}, "unknown", "reranking"),
        ("BertForTokenClassification", {}, "scores", "token_classification"),
        ("BertForQuestionAnswering", {}, "scores", "question_answering"),
        ("BertForMaskedLM", {}, "scores", "language_modeling"),
        ("BertModel", {}, "embedding", "embedding"),
    ],
)
def test_transformers_class_and_config_are_evidence(class_name, options, expected_kind, expected_task):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8, **options
    )
    model, tokens = getattr(transformers, class_name)(config), torch.randint(20, (8, 6))
    wrapper = Postprocessed(model, lambda output: output[0])
    specs = [*infer_specs(model, {"input_ids": tokens}), *infer_specs(wrapper, tokens)]
    assert {(spec.kind, spec.task) for spec in specs} == {(expected_kind, expected_task)}


@pytest.mark.parametrize(
    ("activation", "kind", "expected_kind", "is_probability"),
    [
        (nn.Softmax(1), "scores", "probabilities", True),
        (nn.Sigmoid(), "probabilities", "multi_label", True),
        (nn.Sigmoid(), "values", "values", False),
        (nn.Identity(), "multi_label", "multi_label", False),
    ],
)
def test_kind_never_applies_an_activation_twice(activation, kind, expected_kind, is_probability):
    (spec,) = infer_specs(nn.Sequential(nn.Linear(8, 5), activation), torch.randn(64, 8), kind)
    assert (spec.kind, spec.is_probability, len(spec.readings)) == (expected_kind, is_probability, 1)


def test_logits_are_rejected_as_probabilities():
    with pytest.raises(InputError, match="Pass kind='scores' for logits"):
        infer_specs(nn.Linear(8, 5), torch.randn(64, 8), "probabilities")


def test_no_prediction_tensor_is_dropped():
    @dataclass
    class Head:
        logits: torch.Tensor
        loss: torch.Tensor

    tensor = torch.zeros(2, 3)
    output = {
        "pred_mask": tensor,
        "gloss": tensor,
        "encoder_latent": tensor,
        "first": {"logits": tensor},
        "second": Head(tensor, tensor),
        "third": SimpleNamespace(boxes=[tensor]),
        "attention_mask": tensor,
        "hidden_states": (tensor, tensor),
        "past_key_values": ((tensor,),),
    }
    expected_names = ["pred_mask", "gloss", "encoder_latent", "first.logits", "second.logits", "boxes_0"]
    assert list(extract_named_outputs(output)) == expected_names
