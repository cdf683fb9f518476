"""Store one of everything that the docs let users store, together with the outputs that it must reproduce.

Run this with the release whose formats are to be frozen. release_0_3_0/ was written by commit f326913:

    python -m tests.serialization.write_release_fixtures tests/serialization/release_0_3_0
"""

import copy
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import joblib
import safetensors.torch
import torch

import unalike
from tests.serialization import scenarios
from unalike import penalties, systems
from unalike.integrations import lightning, transformers
from unalike.sklearn import DiverseAutoencoder, DiverseClassifier, DiverseRegressor

TABLE_FACTORY = "tests.serialization.scenarios:create_table_network"


def write_saved_models(directory):
    table, new_rows = scenarios.create_table(), scenarios.create_table(1, 10).drop(columns="label")
    unalike.compare(table, target="label", model=TABLE_FACTORY, methods=["decov"], seeds=2).save(directory / "compared")
    with TemporaryDirectory() as temporary_directory:
        table.to_csv(table_path := Path(temporary_directory, "table.csv"), index=False)
        command = ["shrink", directory / "compared", table_path, "--flops", "0.5", "--model", TABLE_FACTORY]
        subprocess.run([sys.executable, "-m", "unalike", *command, "--out", directory / "compared_shrunk"], check=True)
    return {
        name: torch.tensor(unalike.load(directory / name, TABLE_FACTORY).predict_proba(new_rows).to_numpy())
        for name in ("compared", "compared_shrunk")
    }


def write_shrunk_models(directory):
    result = unalike.shrink(scenarios.create_mlp(64), scenarios.create_batch(0, 256)[0], flops=0.5)
    result.save(directory / "shrunk_mlp")
    outputs = {"shrunk_mlp": result.model(scenarios.create_batch(1)[0])}
    for name, uniform in (("shrunk_bert", False), ("shrunk_bert_uniform", True)):
        data = {"input_ids": scenarios.create_token_ids(0, 128)}
        result = unalike.shrink(scenarios.create_bert(), data, flops=0.6, uniform=uniform)
        result.save(directory / name)
        outputs[name] = result.model(scenarios.create_token_ids(1)).logits
    return outputs


def write_estimators(directory):
    inputs, labels = (tensor.numpy() for tensor in scenarios.create_batch(0, 64))
    settings = {"hidden": (8,), "epochs": 2, "random_state": 0}
    classifier = DiverseClassifier(**settings, validation_fraction=0.25).fit(inputs, labels)
    regressor = DiverseRegressor(**settings, penalty=penalties.WLDLogDet(gamma=5)).fit(inputs, inputs[:, :2])
    autoencoder = DiverseAutoencoder(**settings, n_components=3).fit(inputs)
    (directory / "estimators.pkl").write_bytes(pickle.dumps((classifier, regressor, autoencoder)))
    joblib.dump(classifier, directory / "classifier.joblib")
    return {
        "classifier": torch.tensor(classifier.predict_proba(inputs)),
        "classifier_embedding": torch.tensor(classifier.embed(inputs)),
        "regressor": torch.tensor(regressor.predict(inputs)),
        "autoencoder": torch.tensor(autoencoder.inverse_transform(autoencoder.transform(inputs))),
    }


def write_attached_models(directory):
    outputs = {}
    configurations = {
        "default": (scenarios.create_mlp, {}, 2),
        "untrained": (scenarios.create_mlp, {"max_rows": 16}, 0),
        "critics": (scenarios.create_mlp, {"layer": ["1", "3"], "penalty": penalties.LDMCritics(3, (8,))}, 2),
        "sequence": (scenarios.create_sequence_model, {"layer": "2", "penalty": "decov", "max_rows": 40}, 2),
    }
    for name, (create_model, arguments, step_count) in configurations.items():
        attachment = unalike.attach(model := create_model(), **arguments)
        for seed in range(step_count):
            scenarios.compute_gradients(model, attachment, seed)
        torch.save(model, directory / f"attached_{name}.pt")
        if name in ("critics", "sequence"):
            torch.save(attachment.state_dict(), directory / f"attachment_state_{name}.pt")
        outputs[f"attached_{name}"] = scenarios.compute_gradients(model, attachment, 5)
    return outputs


def write_penalties(directory):
    modules = {name: create_penalty() for name, create_penalty in penalties.PENALTIES.items()}
    modules |= {"ldm-critics": penalties.LDMCritics(3, (8,)), "wld-loss": penalties.WLDLoss()}
    weight_penalties = ("CodebookCorrelation", "OrthoReg", "WeightAngles", "WeightCosine", "WeightRedundancy")
    modules |= {name: getattr(penalties, name)() for name in weight_penalties}
    for seed in range(2):
        modules["ldm-critics"](*scenarios.create_batch(seed))
    torch.save(modules, directory / "penalties.pt")
    torch.save(modules["ldm-critics"].state_dict(), directory / "critics_state.pt")
    return {f"penalty_{name}": scenarios.compute_penalty_value(module) for name, module in modules.items()}


def write_modules(directory):
    torch.manual_seed(0)
    inputs = scenarios.create_batch()[0]
    layer = unalike.nn.BagOfFeatures(3, 4)
    layer(inputs.view(-1, 2, 3))
    torch.save(layer, directory / "bag_of_features.pt")
    torch.save(layer.state_dict(), directory / "bag_of_features_state.pt")
    return {"bag_of_features": copy.deepcopy(layer)(inputs.view(-1, 2, 3))}


def write_callback_checkpoints(directory):
    unalike.attach((module := scenarios.LightningClassifier()).network, max_rows=8)
    scenarios.fit_with_lightning(module, lightning.UnalikeCallback(), 1).save_checkpoint(directory / "lightning.ckpt")
    unalike.attach((module := scenarios.LightningClassifier()).network, max_rows=8)
    scenarios.fit_with_lightning(module, lightning.UnalikeCallback(), 2, directory / "lightning.ckpt")
    with TemporaryDirectory() as output_directory:
        unalike.attach(model := scenarios.create_bert(), max_rows=8)
        scenarios.fit_with_transformers(model, transformers.UnalikeCallback(), output_directory, 4)
        # The Trainer's own pickled arguments hold the output path, and resuming does not read them.
        ignore = shutil.ignore_patterns("training_args.bin")
        shutil.copytree(Path(output_directory, "checkpoint-2"), directory / "trainer_checkpoint", ignore=ignore)
    return {"lightning": scenarios.flatten_parameters(module), "trainer": scenarios.flatten_parameters(model)}


def write_system_states(directory):
    table = (
        scenarios.create_table().assign(color=lambda table: table.color == "red").drop(columns="label").astype(float)
    )
    torch.manual_seed(0)
    autoencoder = systems.Autoencoder(torch.nn.Linear(2, 3), torch.nn.Linear(3, 2))
    systems.fit(autoencoder, table, schedule=systems.Schedule(1, 32))
    torch.save(autoencoder.state_dict(), directory / "autoencoder_state.pt")
    return {"system_autoencoder": torch.as_tensor(autoencoder.encode(table))}


def main(directory):
    outputs = {}
    for write_fixtures in (
        write_saved_models,
        write_shrunk_models,
        write_estimators,
        write_attached_models,
        write_penalties,
        write_modules,
        write_callback_checkpoints,
        write_system_states,
    ):
        outputs |= write_fixtures(directory)
    tensors = {name: tensor.detach().contiguous().clone() for name, tensor in outputs.items()}
    safetensors.torch.save_file(tensors, directory / "expected_outputs.safetensors")
    for path in [*directory.glob("compared*/*"), *directory.glob("shrunk*/*")]:
        if path.name not in ("model.json", "model.safetensors", "config.json"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
