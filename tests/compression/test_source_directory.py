"""The source directory is validated, its files are inherited, and no input is overwritten."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import unalike
from unalike import InputError
from unalike.loading.models import load_model

WORDS = [f"w{index}" for index in range(20)]
SIZES = {"vocab_size": 25, "hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXTS = [" ".join(words) for words in np.random.default_rng(0).choice(WORDS, (64, 6))]
OPTIONS = ["--flops", 0.8, "--no-distill"]


def save_checkpoint(model_class=transformers.BertForSequenceClassification, directory="source", **options):
    model_class(transformers.BertConfig(**SIZES, initializer_range=0.3), **options).save_pretrained(directory)
    vocabulary = {token: index for index, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=32).save_pretrained(directory)


def edit_json(path, **fields):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | fields))


def read_tree(directory):
    paths = Path(directory).rglob("*")
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths if path.is_file()}


def shrink_in_python(model):
    return unalike.shrink(model, {"input_ids": torch.randint(25, (48, 8))}, flops=0.8, distill=False)


@pytest.fixture(autouse=True)
def _write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_checkpoint()
    Path("texts.txt").write_text("\n".join(TEXTS))


@pytest.mark.parametrize("interface", ["command", "python"])
def test_source_files_are_inherited_without_stale_weights_or_local_paths(interface, cli, tmp_path):
    kept_names = ["LICENSE", "chat_template.jinja", "additional_chat_templates/tools.jinja", "docs/a/labels.txt"]
    stale_names = ["pytorch_model.bin", "onnx/model.onnx", "checkpoint-5/vocab.txt", "training_args.bin", ".git/HEAD"]
    for name in kept_names + stale_names:
        Path("source", name).parent.mkdir(parents=True, exist_ok=True)
        Path("source", name).write_text(name)
    Path("source/README.md").write_text(f"base_model: {tmp_path}/base")
    edit_json("source/tokenizer_config.json", special_tokens_map_file=f"{tmp_path}/map.json")
    tokenizer_config = json.loads(Path("source/tokenizer_config.json").read_text())
    del tokenizer_config["tokenizer_class"]
    Path("source/tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    if interface == "command":
        shutil.copy("texts.txt", "source/private.txt")
        assert "'onnx/'" in cli("shrink", tmp_path / "source", "source/private.txt", *OPTIONS, "--out", "small")
    else:
        shrink_in_python(transformers.BertForSequenceClassification.from_pretrained(tmp_path / "source")).save("small")
    files, source_files = read_tree("small"), read_tree("source")
    assert all(files[name] == source_files[name] for name in [*kept_names, "tokenizer.json"])
    assert not files.keys() & {*stale_names, "private.txt", "config.json"}
    assert [name for name, content in files.items() if bytes(tmp_path) in content] == []
    assert files["README.md"] == b"base_model: base"
    assert transformers.AutoTokenizer.from_pretrained("small")("w0 w3")["input_ids"] == [2, 5, 8, 3]

    shrink_in_python(transformers.BertModel(transformers.BertConfig(**SIZES))).save("small", overwrite=True)
    expected_names = {"model.json", "model.safetensors", "report.html", "results.json"}
    assert {path.name for path in Path("small").iterdir()} == expected_names


def test_tokenizer_is_not_inherited_after_the_vocabulary_was_resized():
    model = transformers.BertForSequenceClassification.from_pretrained("source")
    model.resize_token_embeddings(28, mean_resizing=False)
    (result := shrink_in_python(model)).save("small")
    assert "tokenizer.json" not in read_tree("small")
    assert "tokenizer.json" in str(result)


def test_sentence_transformer_keeps_its_projection_and_prompts(cli):
    library = pytest.importorskip("sentence_transformers")
    modules = library.sentence_transformer.modules
    save_checkpoint(transformers.BertModel, "encoder")
    layers = [modules.Transformer("encoder"), modules.Pooling(16, "max"), modules.Dense(16, 8), modules.Normalize()]
    model = library.SentenceTransformer(modules=layers, prompts={"query": "w1 "}, device="cpu")
    model.save("embedder", create_model_card=False)
    result = unalike.shrink(model, TEXTS, flops=0.9, uniform=True, distill=False)
    result.save("from_python")
    cli("shrink", "embedder", "texts.txt", "--flops", 0.9, "--uniform", "--out", "from_command")
    for directory in ("from_command", "from_python"):
        loaded_model = library.SentenceTransformer(directory, device="cpu")
        assert loaded_model.prompts["query"] == "w1 "
        assert loaded_model.config.intermediate_size < 64
        assert (loaded_model.encode(TEXTS) * model.encode(TEXTS)).sum(1).mean() > 0.9
    for network in (loaded_model, unalike.load("from_python", model).network):
        np.testing.assert_allclose(network.encode(TEXTS), result.model.encode(TEXTS), atol=1e-6)


def test_timm_directory_keeps_its_constructor_arguments_and_labels():
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_vit", img_size=32, num_classes=2, depth=1)
    model_args, model_config = {"img_size": 32, "depth": 1}, {"label_names": ["cat", "dog"]}
    timm.models.save_for_hf(model, "vit", model_config=model_config, model_args=model_args, safe_serialization=True)
    Path("vit/LICENSE").write_text("terms")
    images = torch.randn(40, 3, 32, 32)
    result = unalike.shrink(timm.create_model("local-dir:vit", pretrained=True), images, flops=0.9, distill=False)
    result.save("small")
    network = unalike.load("small").network
    torch.testing.assert_close(network(images), result.model(images))
    assert network.pretrained_cfg["label_names"] == ["cat", "dog"]
    assert read_tree("small")["LICENSE"] == b"terms"


@pytest.mark.parametrize(
    "arguments",
    [
        ["shrink", "source", "texts.txt", "--out", "link"],
        ["shrink", "source", "texts.txt", "--out", "texts.txt"],
        ["shrink", "linked_files", "texts.txt", "--out", "source"],
        ["shrink", "package:build", "texts.txt", "--weights", "source/model.safetensors", "--out", "source"],
        ["inspect", "source", "texts.txt", "--out", "source/../source"],
        ["audit", "texts.txt", "--model", "source", "--out", "source"],
        ["compare", "source", "--out", "link"],
    ],
)
def test_output_that_is_an_input_is_rejected(arguments, cli):
    Path("link").symlink_to("source")
    Path("linked_files").mkdir()
    Path("linked_files/model.safetensors").symlink_to("../source/model.safetensors")
    expected_files = read_tree(".")
    with pytest.raises(SystemExit, match="would overwrite the input"):
        cli(*arguments, "--overwrite")
    assert read_tree(".") == expected_files


def test_save_rejects_the_source_and_foreign_checkpoints(cli):
    result = shrink_in_python(transformers.BertForSequenceClassification.from_pretrained("source"))
    result.save("unalike-shrunk")
    second_result = shrink_in_python(unalike.load("unalike-shrunk").network)
    expected_files = read_tree(".")
    for rejected_result, directory, message in [
        (result, "source", "would overwrite the input"),
        (second_result, "unalike-shrunk", "would overwrite the input"),
        (second_result, "source", "unalike did not write"),
    ]:
        with pytest.raises(InputError, match=message):
            rejected_result.save(directory, overwrite=True)
    cli("shrink", "unalike-shrunk", "texts.txt", *OPTIONS, "--overwrite")
    assert "tokenizer.json" in read_tree("unalike-shrunk-2")
    assert expected_files.items() <= read_tree(".").items()


def test_missing_and_unused_weights_are_rejected():
    tensors = load_file("source/model.safetensors")
    for stored_tensors, message in [
        ({name: tensors[name] for name in tensors if name != "classifier.bias"}, r"initialized: 'classifier\.bias'"),
        (tensors | {"crf.transitions": torch.ones(2, 2)}, r"would be lost: 'crf\.transitions'"),
    ]:
        save_file({name: tensor.clone() for name, tensor in stored_tensors.items()}, "edited.safetensors")
        Path("edited.safetensors").replace("source/model.safetensors")
        with pytest.raises(InputError, match=message):
            load_model("source", None, None, "cpu")


@pytest.mark.parametrize("class_name", ["BertForPreTraining", "BertForMaskedLM"])
def test_base_checkpoint_loads_without_its_pretraining_heads(class_name):
    save_checkpoint(getattr(transformers, class_name))
    edit_json("source/config.json", architectures=None)
    network = load_model("source", None, None, "cpu").network
    assert (network.pooler is None) == (class_name == "BertForMaskedLM")


def test_tokenizer_config_without_a_vocabulary_is_rejected(cli):
    Path("source/tokenizer.json").unlink()
    with pytest.raises(SystemExit, match="no tokenizer files"):
        cli("inspect", "source", "texts.txt")


def test_full_disk_while_the_tokenizer_is_written_is_reported(cli, monkeypatch):
    def raise_disk_full(*_):
        raise Exception("No space left on device (os error 28)")

    monkeypatch.setattr(transformers.BertTokenizer, "save_pretrained", raise_disk_full)
    with pytest.raises(SystemExit, match=r"Cannot write the tokenizer.*No space left"):
        cli("shrink", "source", "texts.txt", *OPTIONS, "--out", "small")
    assert not Path("small").exists()
