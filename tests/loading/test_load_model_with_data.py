"""Tests of loading a model together with its input batches."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn

from unalike import InputError
from unalike.loading.api import load_model_with_data

FACTORY_SOURCE = (
    "from torch import nn\ndef build():\n    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2))\n"
)


@pytest.fixture
def factory_model(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    Path("factory_net.py").write_text(FACTORY_SOURCE)
    model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2))
    safetensors.torch.save_model(model, "weights.safetensors")
    torch.save(model.state_dict(), "weights.pt")
    torch.save(model, "pickled_model.pt")
    np.savez("rows.npz", x=np.arange(400.0).reshape(100, 4), y=np.arange(100) // 50)
    np.save("narrow.npy", np.ones((10, 3)))
    return model


@pytest.mark.parametrize("weights", ["weights.safetensors", "weights.pt"])
def test_factory_model_receives_seeded_shuffled_sample(factory_model, weights):
    model_with_data = load_model_with_data("factory_net:build", "rows.npz", weights=Path(weights), max_samples=30)
    ((x, y),) = model_with_data.batches
    assert torch.equal(model_with_data.model[0].weight, factory_model[0].weight)
    assert (y == x[:, 0] // 200).all()
    assert 8 < y.sum() < 22
    assert np.array_equal(next(iter(model_with_data.unlabeled_batches)), x)
    assert model_with_data.notes == ["Sampled 30 of the 100 rows at random. --samples sets the sample size."]


@pytest.mark.parametrize(
    ("model", "data", "weights", "message"),
    [
        ("factory_net:build", "rows.npz", None, "--weights"),
        ("factory_net:build", "rows.npz", "pickled_model.pt", "not a state dict"),
        ("factory_net:build", "rows.npz", "absent.safetensors", "Cannot load absent"),
        ("factory_net:build", "narrow.npy", "weights.pt", "cannot run on narrow.npy"),
        ("factory_net:build", "absent.npy", "weights.pt", "no file absent.npy"),
        ("weights.pt", "rows.npz", None, "is a file"),
        (".", "rows.npz", None, "no model in"),
    ],
)
def test_invalid_model_data_or_weights_raise_input_error(factory_model, model, data, weights, message):
    with pytest.raises(InputError, match=message):
        load_model_with_data(model, data, weights=weights and Path(weights))


def test_text_column_is_tokenized_and_labels_are_mapped_to_model_outputs(save_text_model):
    model = save_text_model("BertForSequenceClassification", max_position_embeddings=40, id2label={0: "ODD", 1: "EVEN"})
    texts = [" ".join([f"w{n % 30}"] * (n % 50)) for n in range(150)]  # Three texts are empty.
    pd.DataFrame({"review": texts, "label": ["even", "odd"] * 75}).to_csv("reviews.csv", index=False)
    model_with_data = load_model_with_data(model, "reviews.csv")
    assert (model_with_data.sample_count, model_with_data.classes, model_with_data.labels_index_outputs) == (
        147,
        ["ODD", "EVEN"],
        True,
    )
    assert model_with_data.notes == [
        "The texts are the column 'review' of reviews.csv.",
        "Dropped for an empty text: row 2, 52, 102 of reviews.csv.",
        "27 of the texts were truncated to the model's limit of 40 tokens.",
    ]
    for inputs, labels in model_with_data.batches:
        assert (1 - inputs["input_ids"][:, 0].numpy() % 2 == labels).all()
    masks = [inputs["attention_mask"] for inputs in model_with_data.unlabeled_batches]
    assert max(mask.shape[1] for mask in masks) == 40
    assert sum(mask.sum() for mask in masks) > 0.7 * sum(mask.numel() for mask in masks)


def test_causal_language_model_receives_contiguous_token_windows(save_text_model):
    model = save_text_model("GPT2LMHeadModel", bos_token_id=1, eos_token_id=1)
    Path("book.txt").write_text((" ".join(f"w{n}" for n in range(30)) + "\n") * 40)
    model_with_data = load_model_with_data(model, "book.txt")
    windows = torch.cat([inputs["input_ids"] for inputs in model_with_data.batches])
    assert windows.shape == (4, 256)
    assert (windows.diff() % 30 == 1).all()
    assert model_with_data.processor.eos_token == "[END]"


def test_neither_pickled_weights_nor_remote_code_are_loaded(save_text_model):
    model = save_text_model("BertModel")
    Path("texts.txt").write_text("w1 w2\nw3\n")
    config = json.loads(Path("model/config.json").read_text())
    Path("model/config.json").write_text(json.dumps(config | {"architectures": ["pipeline"]}))
    with pytest.raises(InputError, match="no model class"):
        load_model_with_data(model, "texts.txt")
    Path("model/config.json").write_text(json.dumps(config))
    torch.save(safetensors.torch.load_file("model/model.safetensors"), "model/pytorch_model.bin")
    Path("model/model.safetensors").unlink()
    with pytest.raises(InputError, match="safetensors"):
        load_model_with_data(model, "texts.txt")


def test_transformers_image_model_uses_its_image_processor(image_directory):
    transformers = pytest.importorskip("transformers")
    config = transformers.ViTConfig(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8, image_size=16, patch_size=8
    )
    transformers.ViTModel(config).save_pretrained("model")
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    processor.save_pretrained("model")
    model_with_data = load_model_with_data("model", image_directory)
    ((inputs, labels),) = model_with_data.batches
    assert (model_with_data.classes, model_with_data.labels_index_outputs) == (["dark", "light"], False)
    assert ((inputs["pixel_values"].mean((1, 2, 3)) > 0).numpy() == labels).all()
    expected = processor(Image.open("photos/dark/0.png"), return_tensors="pt")["pixel_values"]
    assert (inputs["pixel_values"] - expected).abs().amax((1, 2, 3)).min() < 0.02


def test_timm_directory_loads_and_matches_timm_transform_on_unlabeled_images(image_directory):
    timm = pytest.importorskip("timm")
    saved_model = timm.create_model("test_resnet")
    timm.models._hub.save_for_hf(saved_model, "model", safe_serialization=True)
    model_with_data = load_model_with_data("model", "photos/dark")
    (images,) = model_with_data.batches
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(saved_model))
    assert (images - transform(Image.open("photos/dark/0.png"))).abs().amax((1, 2, 3)).min() < 0.02
    assert torch.equal(model_with_data.model.fc.weight, saved_model.fc.weight)
