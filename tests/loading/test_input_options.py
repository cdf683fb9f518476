"""Tests that the commands' models receive the rows, tokens and labels of the files, and that no option is ignored."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from unalike import InputError
from unalike.inspection.command import InspectionOptions, ModelSource, inspect_and_save
from unalike.loading.api import load_model_with_data
from unalike.loading.labels import map_classes_to_outputs
from unalike.loading.token_windows import create_window_batch_source

FACTORY_SOURCE = """from torch import nn
def build():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
"""
TEXTS = [" ".join(f"w{word}" for word in range(index, 2 * index + 3)) for index in range(12)]


@pytest.fixture
def load_with_factory(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    Path("pooling_net.py").write_text(FACTORY_SOURCE)
    torch.save(nn.Sequential(nn.Identity(), nn.Identity(), nn.Linear(3, 2)).state_dict(), "weights.pt")
    return lambda data, **options: load_model_with_data(
        "pooling_net:build", data, weights=Path("weights.pt"), **options
    )


@pytest.fixture
def character_tokenizer():
    """A tokenizer that maps each ASCII character to its code, and adds the BOS token 128."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, processors

    tokenizer = Tokenizer(models.BPE({chr(code): code for code in range(128)} | {"<s>": 128}, []))
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 128)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>")


def test_causal_windows_keep_whitespace_and_start_with_bos(save_text_model, character_tokenizer):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=129, n_embd=8, n_layer=1, n_head=2, n_positions=32)
    transformers.GPT2LMHeadModel(config).save_pretrained("model")
    character_tokenizer.save_pretrained("model")
    source_code = "def run():\n\n\n    return 1  \n\t#\n"
    Path("code.txt").write_text(source_code * 5, newline="\r\n")
    model_with_data = load_model_with_data("model", "code.txt")
    (inputs,) = model_with_data.batches
    assert inputs["input_ids"].tolist() == [[128, *source_code.encode()]] * 5
    with pytest.raises(InputError, match=r"got 5\. A sample is a window of 32 tokens"):
        model_with_data.check_sample_count(32)


def test_windows_are_contiguous_and_cover_a_long_corpus(character_tokenizer, monkeypatch):
    monkeypatch.setattr("unalike.loading.token_windows._PASSAGE_CHARACTER_COUNT", 50)
    corpus = "".join(chr(code) * 1000 for code in range(33, 123))
    batches = create_window_batch_source(corpus, character_tokenizer, 16, 600)
    windows = torch.cat([inputs["input_ids"][:, 1:] for inputs in batches])
    assert set(windows.diff().unique().tolist()) <= {0, 1}
    assert np.histogram(windows[:, 0], 3, (33, 123))[0].min() >= 160


def test_padded_decoder_classifier_matches_unpadded_outputs(save_text_model):
    model = save_text_model("GPT2ForSequenceClassification", bos_token_id=1, eos_token_id=1)
    Path("texts.txt").write_text("\n".join(TEXTS))
    model_with_data = load_model_with_data(model, "texts.txt")
    (inputs,) = model_with_data.batches
    original = type(model_with_data.model).from_pretrained(model)
    rows = zip(inputs["input_ids"], inputs["attention_mask"].bool(), strict=True)
    expected = torch.cat([original(token_ids[mask][None]).logits for token_ids, mask in rows])
    torch.testing.assert_close(model_with_data.model(**inputs).logits, expected)


def test_pairs_sheets_and_targets_take_effect(save_text_model):
    model = save_text_model("BertForSequenceClassification", intermediate_size=8)
    frame = pd.DataFrame({"first": "w0", "second": TEXTS, "score": np.arange(12) / 7, "topic": ["x", "y"] * 6})
    with pd.ExcelWriter("pairs.xlsx") as writer:
        frame.to_excel(writer, sheet_name="all", index=False)
        frame[:2].to_excel(writer, sheet_name="head", index=False)
    (inputs,) = load_model_with_data(model, "pairs.xlsx", column=["second", "first"], sheet="head").batches
    assert inputs["input_ids"].tolist() == [[2, 3, 4, 2, 0], [3, 4, 5, 6, 2]]
    with pytest.raises(InputError, match="regression targets"):
        load_model_with_data(model, "pairs.xlsx", column="second", target="score")
    with pytest.raises(InputError, match="'x', 'y' do not match the model's outputs"):
        load_model_with_data(model, "pairs.xlsx", column="second", target="topic").check_accuracy_labels("topic")


def test_label_lists_are_skipped_unless_requested(save_text_model):
    model = save_text_model("BertForSequenceClassification", intermediate_size=8)
    pd.DataFrame({"label": [0, [0, 1]] * 6, "text": TEXTS}).to_json("rows.jsonl", orient="records", lines=True)
    assert load_model_with_data(model, "rows.jsonl").batches.labels is None
    with pytest.raises(InputError, match="lists or records"):
        load_model_with_data(model, "rows.jsonl", target="label")


def test_decoder_receives_the_target_column(save_text_model):
    model = save_text_model("T5ForConditionalGeneration", d_ff=8, d_kv=4, decoder_start_token_id=0)
    pd.DataFrame({"article": TEXTS, "summary": "w9 w8 w7"}).to_csv("rows.csv", index=False)
    (inputs,) = load_model_with_data(model, "rows.csv", target="summary").batches
    assert inputs["decoder_input_ids"].tolist() == [[0, 11, 10]] * 12


@pytest.mark.parametrize("split_names", [("train", "test"), ("Train", "val", "test"), ("test",)])
def test_images_under_split_directories_keep_their_labels(load_with_factory, image_directory, split_names):
    for name in split_names:
        shutil.copytree(image_directory, Path("splits", name))
    model_with_data = load_with_factory("splits", preprocessing="imagenet")
    assert (model_with_data.sample_count, model_with_data.classes) == (12 * len(split_names), ["dark", "light"])
    for images, labels in model_with_data.batches:
        assert ((images.mean((1, 2, 3)) > 0).numpy() == labels).all()


def test_inapplicable_and_missing_options_are_rejected(load_with_factory, image_directory):
    np.savez("rows.npz", x=np.ones((40, 3, 2, 2), np.float32), y=np.arange(40) % 2, price=np.arange(40) / 7)
    assert load_with_factory("rows.npz").labels_index_outputs
    for data, options, message in [
        (image_directory, {}, "preprocessing of pooling_net:build is unknown"),
        (image_directory, {"preprocessing": "clip"}, "no --preprocessing 'clip'"),
        (image_directory, {"preprocessing": "imagenet", "target": "label"}, "--target does not apply"),
        ("rows.npz", {"target": "price"}, "regression targets"),
        ("rows.npz", {"sheet": "first"}, "not a workbook"),
        ("rows.npz", {"factory": "pooling_net:build"}, "--model applies only"),
    ]:
        with pytest.raises(InputError, match=message):
            load_with_factory(data, **options)


def test_embedding_file_is_subsampled_and_rejects_model_options():
    np.save("embeddings.npy", np.random.default_rng(0).normal(size=(100, 4)))
    sources = [ModelSource("embeddings.npy")]
    inspections, _ = inspect_and_save(sources, InspectionOptions(None, None, None, 30, None, True, "cpu"), None, True)
    assert inspections["embeddings.npy"].sample_count == 30
    with pytest.raises(InputError, match="omit --text-column"):
        inspect_and_save(sources, InspectionOptions(None, None, ["text"], None, None, True, "cpu"), None, True)


def test_class_indices_map_to_outputs_only_if_plausible():
    assert map_classes_to_outputs(["0.0", "2.0"], list("abc")).tolist() == [0, 2]
    assert map_classes_to_outputs(["1", "2", "3"], list("abc")) is None
    assert map_classes_to_outputs(["0", "1"], list("abcdefgh")) is None
    assert map_classes_to_outputs(["0", "1"], list("abcdefgh"), is_requested=True).tolist() == [0, 1]
