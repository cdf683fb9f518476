"""Fixtures that write small models and datasets to a temporary working directory."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

VOCABULARY = ["[UNK]", "[END]", *(f"w{index}" for index in range(30))]


@pytest.fixture(autouse=True)
def _temporary_working_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def image_directory():
    """Write 6 images for each of the classes "dark" and "light", and return their directory."""
    for class_index, name in enumerate(["dark", "light"]):
        Path("photos", name).mkdir(parents=True)
        for index in range(6):
            pixels = np.random.default_rng(index).integers(60, size=(30 + index, 40, 3)) + 180 * class_index
            Image.fromarray(pixels.astype(np.uint8)).save(f"photos/{name}/{index}.png")
    return "photos"


@pytest.fixture
def save_text_model():
    """Return a function that saves a small Transformers model, with a tokenizer in which "w3" has ID 5."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    def save_model(class_name, **config_options):
        model_class = getattr(transformers, class_name)
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": len(VOCABULARY)}
        model_class(model_class.config_class(**sizes, **config_options)).save_pretrained("model")
        tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, "[UNK]"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="[END]").save_pretrained("model")
        return "model"

    return save_model
