"""The commands `unalike shrink` and `unalike export`."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import transformers
from sklearn.datasets import load_digits
from tokenizers import Tokenizer, models, pre_tokenizers

import unalike

VOCABULARY = ["[PAD]", "[UNK]", "good", "bad", "film", "plot", "very", "not"]


@pytest.fixture
def saved_classifier(tmp_path):
    """Write a tiny Transformers model and its tokenizer to `tuned`, and sample texts to `reviews.csv`."""
    word_tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, "[UNK]"))
    word_tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=word_tokenizer, pad_token="[PAD]", unk_token="[UNK]"
    )
    sizes = {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 64, "initializer_range": 0.5}
    config = transformers.DistilBertConfig(vocab_size=len(VOCABULARY), id2label={0: "sad", 1: "glad"}, **sizes)
    for component in (tokenizer, transformers.DistilBertForSequenceClassification(config)):
        component.save_pretrained(tmp_path / "tuned")
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(VOCABULARY[2:], rng.integers(3, 9))) for _ in range(80)]
    pd.DataFrame({"text": texts}).to_csv(tmp_path / "reviews.csv", index=False)


@pytest.mark.usefixtures("saved_classifier")
def test_fine_tuned_directory_is_shrunk_and_exported_to_onnx(cli, tmp_path):
    stdout = cli("shrink", "tuned", "reviews.csv", "--flops", 0.5)
    output_directory = tmp_path / "unalike-shrunk"
    results = json.loads((output_directory / "results.json").read_text())
    assert (results["samples"], results["held_out"]) == (59, 21)  # Duplicate texts stay in one split.
    assert f"On {results['measured_samples']} cross-fitted samples" in stdout
    assert ("unalike export unalike-shrunk" in stdout) == (results["status"] == "ok")
    assert results["flops"]["after"] <= 0.5 * results["flops"]["before"]
    assert {row["class"] for row in results["by_class"]} <= {"sad", "glad"}

    assert "accepts input_ids, attention_mask and returns logits" in cli("export", output_directory)
    tokens = transformers.AutoTokenizer.from_pretrained(output_directory)(["very good film", "bad"], padding=True)
    inputs = {name: np.array(tokens[name]) for name in ("input_ids", "attention_mask")}
    (actual,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)
    expected = unalike.load(output_directory).network(**{name: torch.tensor(array) for name, array in inputs.items()})
    np.testing.assert_allclose(actual, expected.logits.detach(), atol=1e-4)
    with pytest.raises(SystemExit, match="bare network"):
        cli("predict", output_directory, "reviews.csv", "--out", "predictions.csv")


@pytest.mark.usefixtures("short_training")
def test_shrunk_predictor_keeps_its_preprocessing(cli, tmp_path):
    table = load_digits(as_frame=True).frame[:400]
    table.to_csv(tmp_path / "digits.csv", index=False)
    cli("compare", "digits.csv", "--methods", "decov", "--seeds", 1, "--jobs", 1, "--out", "big")
    assert "Accuracy on those samples" in cli("shrink", "big", "digits.csv", "--flops", 0.5, "--out", "small")
    original_predictor, shrunk_predictor = (unalike.load(tmp_path / name) for name in ("big", "small"))
    parameter_counts = [
        sum(weight.numel() for weight in model.network.parameters()) for model in (original_predictor, shrunk_predictor)
    ]
    assert parameter_counts[1] < 0.55 * parameter_counts[0]
    assert (original_predictor.predict(table) == shrunk_predictor.predict(table)).mean() > 0.9


def test_invalid_option_raises_before_the_model_is_loaded(cli, tmp_path):
    with pytest.raises(SystemExit, match="fraction of the FLOPs"):
        cli("shrink", "no/such-model", "digits", "--flops", 25)
    assert not list(tmp_path.iterdir())
