"""The benchmark's models, each with unlabelled calibration data and labelled test data."""

import gzip
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import timm
import torch
import transformers
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from torchvision import transforms

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
VIT, RESNET, GPT2 = "google/vit-base-patch16-224", "resnet50.a1_in1k", "openai-community/gpt2"
WINDOW_LENGTH = 256


@dataclass
class Task:
    """A benchmark task. A batch is a tensor or a dictionary of keyword arguments, and `score` accepts a model."""

    model: torch.nn.Module
    calibration_batches: list
    test_batches: list
    score: Callable
    #: The fraction of the model's FLOPs to keep.
    flops: float
    #: The module names of the last layer and of the list of blocks, if there is one.
    head: str
    blocks: str | None = None


def compute_logits(model, batch):
    output = model(**batch) if isinstance(batch, dict) else model(batch)
    return getattr(output, "logits", output)


def create_accuracy_scorer(batches, labels):
    @torch.no_grad()
    def compute_accuracy(model):
        predictions = torch.cat([compute_logits(model, batch).argmax(1) for batch in batches])
        return 100 * float((predictions == torch.as_tensor(labels)).double().mean())

    return compute_accuracy


def create_sst2_task(directories, sentence_count, flops, split="test"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SST2)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(SST2).eval()

    def tokenize_table(table):
        texts = list(table.text)
        options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
        return [dict(tokenizer(texts[start : start + 64], **options)) for start in range(0, len(texts), 64)]

    def sort_by_length(table):
        return table.iloc[np.argsort([len(ids) for ids in tokenizer(list(table.text)).input_ids], kind="stable")]

    calibration_table = sort_by_length(
        pd.read_csv(directories.data / "text/sst2_train.csv.gz").sample(sentence_count, random_state=0)
    )
    test_table = sort_by_length(pd.read_csv(directories.data / f"text/sst2_{split}.csv.gz"))
    score = create_accuracy_scorer(tokenize_table(test_table), test_table.label.to_numpy().copy())
    return Task(
        model,
        tokenize_table(calibration_table),
        tokenize_table(test_table),
        score,
        flops,
        "classifier",
        "distilbert.transformer.layer",
    )


def load_image_batches(paths, transform):
    return list(torch.stack([transform(Image.open(path).convert("RGB")) for path in paths]).split(16))


def load_resnet():
    model = timm.create_model(RESNET, pretrained=True).eval()
    return model, timm.data.create_transform(**timm.data.resolve_data_config(model=model))


def load_vit():
    steps = [transforms.Resize(224), transforms.CenterCrop(224), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
    return transformers.AutoModelForImageClassification.from_pretrained(VIT).eval(), transforms.Compose(steps)


@torch.no_grad()
def collect_head_inputs(model, head, batches):
    """Return the inputs of the module `head` on `batches`."""
    inputs = []
    handle = model.get_submodule(head).register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    for batch in batches:
        compute_logits(model, batch)
    handle.remove()
    return torch.cat(inputs)


def create_flowers_task(directories, load_model, head, image_count, flops, blocks=None):
    """Train a linear head on half of the photographs, which include the calibration data. Test on the other half."""
    model, transform = load_model()
    paths = np.random.default_rng(0).permutation(sorted((directories.data / "flowers").glob("*/*.jpg")))
    labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    head_path = Path(directories.out, f"flowers-{load_model.__name__}-head.npz")
    if not head_path.exists():
        features = collect_head_inputs(model, head, load_image_batches(paths[:500], transform))
        search = GridSearchCV(LogisticRegression(max_iter=300), {"alpha": [100, 10, 1, 0.1]}, cv=3)
        classifier = search.fit(features.numpy(), labels[:500]).best_estimator_
        np.savez(head_path, weight=classifier.coef_, bias=classifier.intercept_)
    state = {name: torch.tensor(values).float() for name, values in np.load(head_path).items()}
    model.set_submodule(head, torch.nn.Linear(*state["weight"].T.shape))
    model.get_submodule(head).load_state_dict(state)
    test_batches = load_image_batches(paths[500:], transform)
    return Task(
        model.eval(),
        load_image_batches(paths[:image_count], transform),
        test_batches,
        create_accuracy_scorer(test_batches, labels[500:]),
        flops,
        head,
        blocks,
    )


def create_imagenet_task(directories, image_count, flops):
    """Use one photograph per class, so that no test class occurs in the calibration data."""
    model, transform = load_resnet()
    paths = sorted(directories.imagenet.glob("n*.JPEG"))
    order = np.random.default_rng(0).permutation(len(paths))
    calibration_batches, test_batches = (
        load_image_batches([paths[index] for index in indices], transform)
        for indices in (order[:image_count], order[500:])
    )
    return Task(
        model, calibration_batches, test_batches, create_accuracy_scorer(test_batches, order[500:]), flops, "fc"
    )


def create_wikitext_task(directories, window_count, block_flops_fraction, test_window_count=96):
    """Sample calibration windows from the validation split, and test windows from the test split."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2, use_cache=False).eval()

    def load_windows(split, window_count):
        text = gzip.decompress((directories.data / f"text/wikitext2_{split}.txt.gz").read_bytes()).decode()
        tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
        rows = tokens[: len(tokens) // WINDOW_LENGTH * WINDOW_LENGTH].reshape(-1, WINDOW_LENGTH)
        return [
            {"input_ids": ids} for ids in rows[np.random.default_rng(0).permutation(len(rows))[:window_count]].split(4)
        ]

    test_batches = load_windows("test", test_window_count)

    @torch.no_grad()
    def compute_perplexity(model):
        return math.exp(np.mean([float(model(**batch, labels=batch["input_ids"]).loss) for batch in test_batches]))

    width = model.config.n_embd
    block_flops, head_flops = model.config.n_layer * (12 * width + 2 * WINDOW_LENGTH), model.config.vocab_size
    flops = (block_flops_fraction * block_flops + head_flops) / (block_flops + head_flops)
    return Task(
        model, load_windows("valid", window_count), test_batches, compute_perplexity, flops, "lm_head", "transformer.h"
    )


TASKS = {
    "distilbert-512": lambda directories: create_sst2_task(directories, 512, 0.25),
    "distilbert-4000": lambda directories: create_sst2_task(directories, 4000, 0.1),
    "vit-flowers": lambda directories: create_flowers_task(
        directories, load_vit, "classifier", 192, 0.33, "vit.layers"
    ),
    "resnet-flowers": lambda directories: create_flowers_task(directories, load_resnet, "fc", 256, 0.5),
    "gpt2-wikitext": lambda directories: create_wikitext_task(directories, 96, 0.5),
    "resnet-imagenet": lambda directories: create_imagenet_task(directories, 256, 0.7),
}
