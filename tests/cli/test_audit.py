"""Tests of `unalike audit`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import unalike


def create_table(row_count, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=row_count).round(3)
    return pd.DataFrame(
        {"x": x, "site": rng.choice(["a", "b"], row_count), "label": 1 * (x + rng.normal(size=row_count) > 0)}
    )


def read_cell_errors(output_directory, split_name="test"):
    cells = json.loads(Path(output_directory, "results.json").read_text())["cells"]["site"]
    return {(int(row["cell"][0][-1]), row["cell"][1]): row[f"{split_name}_error"] for row in cells}


def compute_expected_errors(table, predictions):
    return pytest.approx((table["label"] != predictions).groupby([table["label"], table["site"]]).mean().to_dict())


@pytest.mark.usefixtures("short_training")
def test_saved_model_and_prediction_file_give_expected_errors(cli, monkeypatch):
    train_table, test_table = create_table(120, 0), create_table(80, 1)
    train_table.to_csv("train.csv", index=False)
    test_table.assign(site=test_table["site"].str.upper().where(test_table.index < 5, test_table["site"])).to_csv(
        "test.csv", index=False
    )
    model = unalike.compare("train.csv", test="test.csv", methods="decov", seeds=1, out="run").model
    monkeypatch.setattr("torch.Tensor.backward", lambda *_: pytest.fail("trained"))

    cli("audit", "train.csv", "--test", "test.csv", "--model", "run", "--group", "site", "--out", "both_splits")
    assert read_cell_errors("both_splits") == compute_expected_errors(test_table, model.predict("test.csv").astype(int))
    assert read_cell_errors("both_splits", "train") == compute_expected_errors(
        train_table, model.predict(train_table).astype(int)
    )
    api_errors = unalike.audit(model, test=(test_table, test_table["label"], test_table["site"])).table["test_error"]
    assert read_cell_errors("both_splits") == pytest.approx(api_errors.rename(int, level=0).to_dict())
    cli("predict", "run", "train.csv", "--out", "predictions.csv")
    cli("audit", "train.csv", "--predictions", "predictions.csv", "--group", "site", "--out", "file")
    assert read_cell_errors("file") == read_cell_errors("both_splits", "train")
    with pytest.raises(SystemExit, match=r"was trained on train\.csv"):
        cli("audit", "train.csv", "--model", "run")


@pytest.mark.usefixtures("short_training")
def test_saved_image_model_uses_test_split_of_archive(cli):
    x, y = np.random.default_rng(0).integers(256, size=(60, 5, 5, 3), dtype=np.uint8), np.arange(60) % 2
    np.savez("images.npz", x_train=x[:40], y_train=y[:40], x_test=x[40:], y_test=y[40:])
    is_error = unalike.compare("images.npz", methods="decov", seeds=1, out="run").model.predict(x).astype(int) != y
    cli("audit", "images.npz", "--model", "run")
    overall_error = json.loads(Path("unalike-audit/results.json").read_text())["overall_error"]
    assert (overall_error["train_error"], overall_error["test_error"]) == pytest.approx(
        (is_error[:40].mean(), is_error[40:].mean())
    )


@pytest.mark.parametrize("class_names", [["0", "1"], ["label_0", "label_1"]])
def test_transformers_directory_is_audited_on_texts(cli, class_names):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import BertConfig, BertForSequenceClassification, PreTrainedTokenizerFast

    model_sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = BertForSequenceClassification(BertConfig(vocab_size=20, initializer_range=1.0, **model_sizes)).eval()
    model.save_pretrained("model")
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(20)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="w0").save_pretrained("model")
    table, token_sequences = create_table(60, 0), [torch.randint(1, 20, (4 + i % 5,)) for i in range(60)]
    texts = [" ".join(f"w{i}" for i in token_ids) for token_ids in token_sequences]
    table.assign(text=texts, label=np.array(class_names)[table["label"]]).to_csv("texts.csv", index=False)
    predictions = np.array([model(token_ids[None]).logits.argmax().item() for token_ids in token_sequences])
    assert 0 < predictions.mean() < 1
    cli("audit", "texts.csv", "--model", "model", "--group", "site", "--out", "audit")
    assert read_cell_errors("audit") == compute_expected_errors(table, predictions)


def test_float_prediction_column_matches_integer_labels(cli):
    table = create_table(100, 2)
    table.assign(predicted=(table["x"] > 0).astype(float)).to_csv("scored.csv", index=False)
    cli("audit", "scored.csv", "--predictions", "predicted", "--group", "site", "--out", "audit")
    assert read_cell_errors("audit") == compute_expected_errors(table, 1 * (table["x"] > 0))


def test_rows_of_one_subject_do_not_mask_memorization(cli):
    rng = np.random.default_rng(0)
    patient_ids = np.repeat(np.arange(40), 5)
    table = pd.DataFrame(rng.normal(size=(40, 40))[patient_ids] + rng.normal(0, 0.01, (200, 40))).add_prefix("x")
    table.assign(patient=patient_ids, label=patient_ids % 2).to_csv("visits.csv", index=False)
    output = cli("audit", "visits.csv", "--column", "patient=subject", "--model", "linear", "--runs", 8, "--jobs", 1)
    assert output.index("trains new models") < output.index("Overall")
    assert json.loads(Path("unalike-audit/results.json").read_text())["overall_error"]["gap"] > 0.3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--predictions x", "has continuous values"),
        ("--predictions label", "both the labels and the predictions"),
        ("--predictions short.csv", "short.csv has 1 rows, but t.csv has 30"),
        ("--predictions gues", "no column"),
        ("--predictions site --sizes 10", "require retraining"),
        ("--test t.csv", "require a trained model"),
        ("--model .", "no model in"),
        ("--column site", "NAME=KIND"),
    ],
)
def test_invalid_options_exit_with_specific_message(cli, arguments, message):
    create_table(30, 0).to_csv("t.csv", index=False)
    Path("short.csv").write_text("prediction\n1\n")
    with pytest.raises(SystemExit, match=message):
        cli("audit", "t.csv", *arguments.split())
    assert not Path("unalike-audit").exists()
