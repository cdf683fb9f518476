"""Pickle the object graphs that write_release_fixtures.py does not cover, with the outputs that they must reproduce.

Run this with the release whose pickles are to be frozen. release_0_3_0/object_graphs/ was written by commit f326913:

    python -m tests.serialization.write_migration_fixtures tests/serialization/release_0_3_0/object_graphs
"""

import pickle
import shutil
import sys
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

import unalike
from tests.serialization import scenarios
from unalike import systems
from unalike.integrations.lightning import UnalikeCallback
from unalike.sklearn import DiverseClassifier


def write_attached_models(directory):
    outputs = {}

    def write_model(name, model, attachment):
        torch.save(model, directory / f"attached_{name}.pt")
        outputs[f"attached_{name}"] = scenarios.compute_gradients(model, attachment, 5)

    # After exactly one step, the hook that stops axis tracing is still registered.
    attachment = unalike.attach(model := scenarios.FunctionalDropoutClassifier(), max_rows=16)
    scenarios.compute_gradients(model, attachment, 0)
    write_model("functional_dropout", model, attachment)

    attachment = unalike.attach(model := scenarios.TimeFirstClassifier(), "rnn", "ldm", select=0)
    scenarios.compute_gradients(model, attachment, 0)
    write_model("time_first", model, attachment)

    attachment = unalike.attach((module := scenarios.LightningClassifier()).network, max_rows=8)
    scenarios.fit_with_lightning(module, UnalikeCallback(), 1)
    write_model("after_callback", module.network, attachment)

    attachment = unalike.attach(model := scenarios.FunctionalDropoutClassifier(), "body", unalike.functional.decov)
    with unalike.capture(model):
        model(scenarios.create_batch()[0])
        write_model("within_capture", model, attachment)

    # The attachment is the root of this pickle, so its cycle with the model is traversed in the opposite direction.
    attachment = unalike.attach(model := scenarios.create_mlp())
    with attachment.paused():
        torch.save((attachment, model), directory / "paused_attachment_and_model.pt")
    return outputs | {"paused_attachment_and_model": scenarios.compute_gradients(model, attachment, 5)}


def write_sparse_estimator(directory):
    inputs, labels = scenarios.create_sparse_inputs(), scenarios.create_batch(0, 64)[1].numpy()
    penalty = unalike.penalties.LDMCritics(3, (8,))
    classifier = DiverseClassifier((8,), penalty=penalty, epochs=2, random_state=0).fit(inputs, labels)
    (directory / "sparse_classifier.pkl").write_bytes(pickle.dumps(classifier))
    return {"sparse_classifier": torch.tensor(classifier.predict_proba(inputs))}


def write_pooling_models(directory):
    inputs = scenarios.create_batch(0, 256)[0]
    torch.save(model := scenarios.create_pooling_model(), directory / "uninitialized_pooling.pt")
    outputs = {"uninitialized_pooling": model(inputs[:32])}
    result = unalike.shrink(model.eval(), inputs, flops=0.7)
    result.save(directory / "shrunk_pooling")
    for path in (directory / "shrunk_pooling").iterdir():
        if path.name not in ("model.json", "model.safetensors"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    return outputs | {"shrunk_pooling": result.model(inputs[:32])}


def write_systems(directory):
    def create_encoder():
        return nn.Sequential(nn.Flatten(), nn.Linear(6, 4), nn.Tanh())

    def create_decoder():
        return nn.Sequential(nn.Linear(4, 6), nn.Unflatten(1, (1, 2, 3)))

    torch.manual_seed(0)
    augment = systems.Jitter(shift=1)
    systems_by_name = {
        "dense_autoencoder": systems.dense_autoencoder((1, 2, 3), 2, (4,), noise=0.1),
        "conv_autoencoder": systems.conv_autoencoder((1, 2, 3), (2,)),
        "average_pooling": systems.pooled_cnn(1, 3, "average", filters=2, trunk=()),
        "classifier": systems.Classifier(nn.Sequential(create_encoder(), nn.Linear(4, 3)), "0", augment, 0.1),
        "regressor": systems.EnergyRegressor(create_encoder(), 4, (-1, 3), width=4, candidates=8),
        "generator": systems.EnergyGenerator(create_encoder(), 4, (1, 2, 3), sampler=systems.Langevin(2), buffer=8),
        "incremental": systems.IncrementalClassifier(create_encoder(), 4, 3, [[0, 1, 2]]),
        "beta_vae": systems.BetaVAE(create_encoder(), 4, create_decoder(), 4),
        "infogan": systems.InfoGAN(create_encoder(), 4, create_decoder(), 4, 2, 1),
        "contrastive": systems.SupervisedContrastive(create_encoder(), 4, augment),
    }
    classifier, schedule = systems_by_name["classifier"], systems.Schedule(1, 16)
    inputs, labels = scenarios.create_batch()
    history = systems.fit(classifier, inputs.view(-1, 1, 2, 3), labels, schedule=schedule)
    unalike.attach(classifier, classifier.layer)
    torch.save({"systems": systems_by_name, "schedule": schedule, "history": history}, directory / "systems.pt")
    return {f"system_{name}": scenarios.compute_system_loss(system) for name, system in systems_by_name.items()}


def main(directory):
    directory.mkdir(exist_ok=True)
    (directory / "public_globals.pkl").write_bytes(pickle.dumps(scenarios.get_public_globals()))
    outputs = {}
    for write_fixtures in (write_attached_models, write_sparse_estimator, write_pooling_models, write_systems):
        outputs |= write_fixtures(directory)
    tensors = {name: tensor.detach().contiguous().clone() for name, tensor in outputs.items()}
    safetensors.torch.save_file(tensors, directory / "expected_outputs.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
