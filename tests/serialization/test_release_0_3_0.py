"""Everything that 0.3.0 stored must open with the same outputs. See write_release_fixtures.py."""

import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import joblib
import pytest
import safetensors.torch
import torch
import transformers

import unalike
from tests.serialization import scenarios
from unalike import penalties, systems
from unalike.integrations.lightning import UnalikeCallback as LightningCallback
from unalike.integrations.transformers import UnalikeCallback as TransformersCallback

FIXTURE_DIRECTORY = Path(__file__).parent / "release_0_3_0"
EXPECTED_OUTPUTS = safetensors.torch.load_file(FIXTURE_DIRECTORY / "expected_outputs.safetensors")


def assert_matches_release(actual, name):
    torch.testing.assert_close(torch.as_tensor(actual).detach(), EXPECTED_OUTPUTS[name], rtol=1e-3, atol=1e-5)


def load_pickle(name):
    return torch.load(FIXTURE_DIRECTORY / name, weights_only=False)


@pytest.mark.parametrize("name", ["compared", "compared_shrunk"])
def test_saved_predictor_returns_the_same_probabilities(name):
    predictor = unalike.load(FIXTURE_DIRECTORY / name, scenarios.create_table_network)
    new_rows = scenarios.create_table(1, 10).drop(columns="label")
    assert_matches_release(predictor.predict_proba(new_rows).to_numpy().copy(), name)


def test_shrunk_custom_model_returns_the_same_outputs():
    network = unalike.load(FIXTURE_DIRECTORY / "shrunk_mlp", scenarios.create_mlp(64)).network
    assert_matches_release(network(scenarios.create_batch(1)[0]), "shrunk_mlp")


@pytest.mark.parametrize("name", ["shrunk_bert", "shrunk_bert_uniform"])
def test_shrunk_transformer_returns_the_same_logits(name):
    assert_matches_release(unalike.load(FIXTURE_DIRECTORY / name).network(scenarios.create_token_ids(1)).logits, name)


def test_uniformly_shrunk_transformer_loads_with_from_pretrained():
    model = transformers.AutoModelForSequenceClassification.from_pretrained(FIXTURE_DIRECTORY / "shrunk_bert_uniform")
    assert_matches_release(model(scenarios.create_token_ids(1)).logits, "shrunk_bert_uniform")


def test_pickled_estimators_return_the_same_predictions():
    classifier, regressor, autoencoder = pickle.loads((FIXTURE_DIRECTORY / "estimators.pkl").read_bytes())
    inputs = scenarios.create_batch(0, 64)[0].numpy()
    assert_matches_release(classifier.predict_proba(inputs), "classifier")
    assert_matches_release(classifier.embed(inputs), "classifier_embedding")
    assert_matches_release(regressor.predict(inputs), "regressor")
    assert_matches_release(autoencoder.inverse_transform(autoencoder.transform(inputs)), "autoencoder")
    assert_matches_release(joblib.load(FIXTURE_DIRECTORY / "classifier.joblib").predict_proba(inputs), "classifier")


@pytest.mark.parametrize("name", ["default", "untrained", "critics", "sequence"])
@pytest.mark.parametrize("is_pickled_again", [False, True])
def test_pickled_attached_model_computes_the_same_gradients(name, is_pickled_again):
    model = load_pickle(f"attached_{name}.pt")
    if is_pickled_again:
        model = pickle.loads(pickle.dumps(model))
    (attachment,) = unalike.attachments(model)
    assert isinstance(attachment, unalike.Attachment)
    assert_matches_release(scenarios.compute_gradients(model, attachment, 5), f"attached_{name}")
    unalike.detach(model)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_pickled_attached_model_loads_without_a_prior_import_of_unalike():
    script = f"import torch; torch.load({str(FIXTURE_DIRECTORY / 'attached_default.pt')!r}, weights_only=False)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_attachment_state_dict_restores_the_critics():
    attachment = unalike.attach(model := scenarios.create_mlp(), ["1", "3"], penalties.LDMCritics(3, (8,)))
    attachment.load_state_dict(torch.load(FIXTURE_DIRECTORY / "attachment_state_critics.pt"))
    assert_matches_release(scenarios.compute_gradients(model, attachment, 5), "attached_critics")


def test_attachment_state_dict_restores_the_subsampling_seed():
    attachment = unalike.attach(model := scenarios.create_sequence_model(), "2", "decov", max_rows=40)
    attachment.load_state_dict(torch.load(FIXTURE_DIRECTORY / "attachment_state_sequence.pt"))
    assert_matches_release(scenarios.compute_gradients(model, attachment, 5), "attached_sequence")


def test_pickled_penalties_return_the_same_values():
    modules = load_pickle("penalties.pt")
    assert len(modules) == sum(name.startswith("penalty_") for name in EXPECTED_OUTPUTS)
    for name, module in modules.items():
        assert_matches_release(scenarios.compute_penalty_value(module), f"penalty_{name}")


def test_critics_state_dict_returns_the_same_value():
    critics = penalties.LDMCritics(3, (8,))
    critics.load_state_dict(torch.load(FIXTURE_DIRECTORY / "critics_state.pt"))
    assert_matches_release(scenarios.compute_penalty_value(critics), "penalty_ldm-critics")


def test_bag_of_features_returns_the_same_histogram():
    inputs = scenarios.create_batch()[0].view(-1, 2, 3)
    assert_matches_release(load_pickle("bag_of_features.pt")(inputs), "bag_of_features")
    layer = unalike.nn.BagOfFeatures(3, 4)
    layer.load_state_dict(torch.load(FIXTURE_DIRECTORY / "bag_of_features_state.pt"))
    assert_matches_release(layer(inputs), "bag_of_features")


def test_system_state_dict_keeps_its_column_names():
    autoencoder = systems.Autoencoder(torch.nn.Linear(2, 3), torch.nn.Linear(3, 2))
    autoencoder.load_state_dict(torch.load(FIXTURE_DIRECTORY / "autoencoder_state.pt"))
    table = scenarios.create_table().assign(color=lambda table: (table.color == "red").astype(float))
    assert_matches_release(autoencoder.encode(table[["color", "length"]]), "system_autoencoder")


def test_lightning_checkpoint_resumes_to_the_same_parameters():
    unalike.attach((module := scenarios.LightningClassifier()).network, max_rows=8)
    scenarios.fit_with_lightning(module, LightningCallback(), 2, FIXTURE_DIRECTORY / "lightning.ckpt")
    assert_matches_release(scenarios.flatten_parameters(module), "lightning")


def test_trainer_checkpoint_resumes_to_the_same_parameters(tmp_path):
    checkpoint_path = shutil.copytree(FIXTURE_DIRECTORY / "trainer_checkpoint", tmp_path / "checkpoint-2")
    unalike.attach(model := scenarios.create_bert(), max_rows=8)
    scenarios.fit_with_transformers(model, TransformersCallback(), tmp_path, 4, str(checkpoint_path))
    assert_matches_release(scenarios.flatten_parameters(model), "trainer")
