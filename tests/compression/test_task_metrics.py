"""The task metrics of `shrink` agree with independent computations."""

import json
import math

import pytest
import torch
import transformers
from sklearn.metrics import r2_score
from sklearn.neighbors import NearestNeighbors
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import unalike
from unalike.batching.iteration import iter_batches
from unalike.compression.evaluation.outputs import OutputReader, OutputSpec
from unalike.compression.evaluation.task_metrics.measurement import measure_task_metrics
from unalike.compression.evaluation.task_metrics.names import NameResolver

TRANSFORMER_SIZES = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


class LetterTokenizer:
    def decode(self, token_ids):
        return "".join(chr(ord("A") + token_id) for token_id in token_ids)


class CumulativeLanguageModel(nn.Module):
    """A causal language model without a `generate` method."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(30, 8), nn.Linear(8, 30)

    def forward(self, tokens):
        return self.head(self.embedding(tokens).cumsum(1).sin())


def measure_metrics(teacher, student, data, task, kind="scores", **name_sources):
    batches = dict(enumerate(iter_batches(data, teacher.eval(), 16)))
    name = "logits" if hasattr(teacher, "config") else "output"
    reader = OutputReader([OutputSpec(name, kind, -1, task)], lambda output: output)
    names = NameResolver(teacher, **name_sources)
    return measure_task_metrics(
        teacher, student.eval(), reader, batches, lambda index: reader.compute_rows(teacher, batches[index]), names
    )[name]


def create_linear_pair(input_count, output_count):
    teacher, student = nn.Linear(input_count, output_count), nn.Linear(input_count, output_count)
    student.load_state_dict(
        {name: value + 0.1 * torch.randn_like(value) for name, value in teacher.state_dict().items()}
    )
    return teacher.requires_grad_(False), student.requires_grad_(False)


def create_padded_tokens():
    attention_mask = (torch.arange(12) < torch.randint(6, 13, (20, 1))).long()
    return {"input_ids": torch.randint(3, 30, (20, 12)) * attention_mask, "attention_mask": attention_mask}


@pytest.mark.parametrize("label_format", ["indices", "column", "one_hot", "ignored"])
def test_accuracy_counts_only_labeled_rows(label_format):
    (teacher, student), x, y = create_linear_pair(5, 3), torch.randn(100, 5), torch.randint(3, (100,))
    is_labeled = torch.arange(100) % 3 > 0 if label_format == "ignored" else torch.ones(100, dtype=torch.bool)
    labels = {"column": y[:, None], "one_hot": functional.one_hot(y).float()}.get(
        label_format, y.where(is_labeled, -100)
    )
    values = measure_metrics(teacher, student, (x, labels), "classification").values
    expected = [(model(x).argmax(1) == y)[is_labeled].double().mean().item() for model in (teacher, student)]
    assert list(values["accuracy"].values()) == pytest.approx(expected)
    assert values["top1_agreement"] == (teacher(x).argmax(1) == student(x).argmax(1)).double().mean()


def test_labels_outside_the_classes_give_a_note_and_no_accuracy():
    metrics = measure_metrics(
        *create_linear_pair(5, 3), (torch.randn(60, 5), torch.arange(60) % 3 + 1), "classification"
    )
    assert "accuracy" not in metrics.values
    assert "the label 3 is not a class index from 0 to 2" in metrics.notes[0]


@pytest.mark.parametrize("class_names", [None, ["a", "A", "b"], ["x", "y", "z"]])
def test_string_labels_are_mapped_only_through_class_names(class_names):
    model, x = nn.Sequential(nn.Linear(5, 32), nn.ReLU(), nn.Linear(32, 3, bias=False)), 5 * torch.randn(200, 5)
    rows = [(row, ["a", "A", "b"][index]) for row, index in zip(x, model(x).argmax(1), strict=True)]
    loader = DataLoader(sorted(rows, key=lambda row: row[1], reverse=True), batch_size=50)
    result = unalike.shrink(model, loader, flops=0.5, class_names=class_names)
    if class_names == ["a", "A", "b"]:
        assert result.accuracy.before == 1
        assert set(result.by_class.index) <= set(class_names)
    else:
        assert result.accuracy is None
        assert "Accuracy was not computed, because the labels" in str(result)


def test_numeric_string_labels_are_not_class_indices():
    data = (torch.randn(60, 5), ["1", "2"] * 30)
    metrics = measure_metrics(*create_linear_pair(5, 3), data, "classification", class_names=["a", "b", "c"])
    assert "accuracy" not in metrics.values


@pytest.mark.parametrize("arguments", [{"class_names": ["a", "b"]}, {"tokenizer": "gpt2"}])
def test_invalid_name_source_raises(arguments):
    model = nn.Sequential(nn.Linear(5, 32), nn.ReLU(), nn.Linear(32, 3))
    with pytest.raises(unalike.InputError, match=next(iter(arguments))):
        unalike.shrink(model, torch.randn(100, 5), **arguments)


def test_imagenet_names_apply_only_to_the_pretrained_head():
    timm = pytest.importorskip("timm")
    names = NameResolver(timm.create_model("test_resnet")).find_class_names(1000)
    assert (names[985], len(set(names))) == ("daisy", 1000)
    assert NameResolver(timm.create_model("test_resnet", num_classes=5)).find_class_names(5) == []


def test_multi_label_agreement_is_reported_for_each_label():
    (teacher, student), x = create_linear_pair(5, 3), torch.randn(100, 5)
    data = (x, (teacher(x) > 0).float())
    values = measure_metrics(teacher, student, data, "multi_label", "multi_label", class_names=["a", "b", "c"]).values
    expected = (teacher(x).sigmoid().round() == student(x).sigmoid().round()).double().mean(0)
    assert values["agreement_by_label"] == pytest.approx(dict(zip("abc", expected.tolist(), strict=True)))
    assert values["label_accuracy"] == pytest.approx({"before": 1, "after": expected.mean().item()})


def test_embedding_metrics_match_scikit_learn():
    (teacher, student), x = create_linear_pair(8, 8), torch.randn(100, 8)
    values = measure_metrics(teacher, student, x, "embedding", "embedding").values
    expected, actual = (
        NearestNeighbors(n_neighbors=10, metric="cosine").fit(model(x)).kneighbors(return_distance=False)
        for model in (teacher, student)
    )
    shared_count = sum(len(set(first) & set(second)) for first, second in zip(expected, actual, strict=True))
    assert values["neighbor_overlap"] == pytest.approx(shared_count / 1000)
    assert values["cosine"] == pytest.approx(functional.cosine_similarity(teacher(x), student(x)).mean().item())


@pytest.mark.parametrize("kind", ["values", "scores"])
def test_rank_correlation_is_the_correlation_of_the_ranks(kind):
    (teacher, student), x = create_linear_pair(8, 1), torch.randn(100, 8)
    ranks = torch.stack([model(x).flatten().argsort().argsort() for model in (teacher, student)])
    actual = measure_metrics(teacher, student, x, "reranking", kind).values["rank_correlation"]
    assert actual == pytest.approx(ranks.double().corrcoef()[0, 1].item())


def test_unexplained_variance_is_reported_for_each_column():
    (teacher, student), x = create_linear_pair(5, 3), torch.randn(100, 5)
    teacher.weight[0] *= 1000
    actual = measure_metrics(teacher, student, x, "regression", "values").values["unexplained_variance"]
    expected = 1 - r2_score(teacher(x), student(x), multioutput="raw_values")
    assert list(actual.values()) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("background_bias", [0.5, 100])
def test_tagger_agreement_excludes_background_and_padding(background_bias):
    config = transformers.BertConfig(
        **TRANSFORMER_SIZES, intermediate_size=8, initializer_range=0.3, id2label={0: "B-PER", 1: "O", 2: "B-LOC"}
    )
    teacher, student = (transformers.BertForTokenClassification(config).eval() for _ in range(2))
    teacher.classifier.bias.data[1] = background_bias
    inputs = create_padded_tokens()
    is_token = inputs["attention_mask"].bool()
    expected, actual = (model(**inputs).logits.argmax(2) for model in (teacher, student))
    data = inputs | {"labels": expected.where(is_token, -100)}
    values = measure_metrics(teacher, student, data, "token_classification").values
    is_entity = is_token & ((expected != 1) | (actual != 1))
    agreement = None if background_bias == 100 else (expected == actual)[is_entity].double().mean()
    assert (values["background_class"], values["non_background_agreement"]) == ("O", agreement)
    assert values["accuracy"]["before"] == 1


@pytest.mark.parametrize("padding_side", ["left", "right"])
def test_perplexity_matches_the_transformers_loss(padding_side):
    config = transformers.LlamaConfig(**TRANSFORMER_SIZES, intermediate_size=8, initializer_range=0.3)
    teacher, student = (transformers.LlamaForCausalLM(config) for _ in range(2))
    inputs = {
        name: value.flip(1) if padding_side == "left" else value for name, value in create_padded_tokens().items()
    }
    metrics = measure_metrics(teacher, student, inputs, "language_modeling", tokenizer=LetterTokenizer())
    is_token = inputs["attention_mask"].bool()
    labels = inputs["input_ids"].where(is_token & is_token.roll(1, 1), -100)
    expected = [math.exp(model(**inputs, labels=labels).loss.item()) for model in (teacher, student)]
    assert list(metrics.values["perplexity"].values()) == pytest.approx(expected, rel=1e-4)
    generation = metrics.values["generation"]
    tokens = [ord(letter) - ord("A") for letter in generation["prompt"]]
    for letter in generation["after"]:
        tokens.append(student(torch.tensor([tokens])).logits[0, -1].argmax().item())
        assert letter == LetterTokenizer().decode(tokens[-1:])
    assert generation["after"]
    assert all(isinstance(token, str) for token in metrics.by_class.index)


def test_masked_language_model_has_no_next_token_perplexity():
    config = transformers.BertConfig(**TRANSFORMER_SIZES, intermediate_size=8)
    models = (transformers.BertForMaskedLM(config) for _ in range(2))
    values = measure_metrics(*models, create_padded_tokens(), "language_modeling").values
    assert not {"perplexity", "generation"} & set(values)


def test_encoder_decoder_reports_perplexity_and_a_generation():
    config = transformers.T5Config(vocab_size=30, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0)
    teacher, student = (transformers.T5ForConditionalGeneration(config) for _ in range(2))
    data = create_padded_tokens() | {"labels": torch.randint(3, 30, (20, 5))}
    data["labels"][::2, 3:] = -100
    values = measure_metrics(teacher, student, data, "language_modeling").values
    assert values["perplexity"]["before"] == pytest.approx(math.exp(teacher(**data).loss.item()), rel=1e-4)
    assert values["generation"]["before"]


def test_custom_language_model_uses_its_tokenizer_attribute():
    teacher, student, tokens = CumulativeLanguageModel(), CumulativeLanguageModel(), torch.randint(30, (20, 13))
    teacher.tokenizer = LetterTokenizer()
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    values = measure_metrics(teacher, student, (inputs, targets), "language_modeling").values
    expected = functional.cross_entropy(teacher(inputs).flatten(0, 1), targets.flatten()).exp().item()
    assert values["perplexity"]["before"] == pytest.approx(expected, rel=1e-4)
    sequence = inputs[:1, :6]
    for _ in range(6):
        sequence = torch.cat([sequence, student(sequence)[:, -1:].argmax(2)], 1)
    assert values["generation"]["prompt"] + values["generation"]["after"] == LetterTokenizer().decode(sequence[0])


def test_language_model_report_shows_perplexity_generations_and_head_counts(tmp_path):
    sizes = TRANSFORMER_SIZES | {"hidden_size": 36, "num_attention_heads": 9, "num_key_value_heads": 3}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, intermediate_size=8, initializer_range=0.3))
    data = {"input_ids": torch.randint(3, 30, (64, 12))}
    result = unalike.shrink(model, data, flops=0.8, distill=False, tokenizer=LetterTokenizer())
    for text in (str(result), result.to_html()):
        assert all(phrase in text for phrase in ("Perplexity went from", "Compressed:", "from 9 to 6", "quartiles"))
    result.save(tmp_path / "small")
    expected_metrics = dict(result.metrics["logits"])
    prompt = expected_metrics.pop("generation")["prompt"]
    assert json.loads((tmp_path / "small" / "results.json").read_text())["metrics"] == {"logits": expected_metrics}
    assert "Greedy generation" not in (tmp_path / "small" / "report.html").read_text()
    assert prompt in str(result)
