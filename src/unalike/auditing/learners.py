"""The built-in learners of `unalike audit`, which accept row indices so that each run fits its own preprocessing."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from unalike.arrays import Array
from unalike.auditing.rows import select_top_classes
from unalike.data.dataset import Dataset
from unalike.data.preprocessing import apply_preprocessing, get_input_shape
from unalike.devices import validate_device
from unalike.errors import InputError
from unalike.inference.predictor import fit_model_preprocessing, prepare_dataset
from unalike.models.architectures import Architecture
from unalike.seeding import set_seed, use_seed
from unalike.training.perceptrons import choose_stack_size
from unalike.training.reference_models import REFERENCE_MODEL_NAMES, create_reference_candidates
from unalike.training.supervised import compute_outputs, create_default_schedule, fit_networks
from unalike.training.supervised_run import Regularizers, SupervisedRun


@dataclass(frozen=True)
class BuiltinLearner:
    """A network or a reference model that trains on rows of `dataset` with default hyperparameters."""

    dataset: Dataset
    #: A network's architecture, or a reference model's name.
    model: Architecture | str
    regularizers: Regularizers
    device: str
    #: The fingerprint of a user's factory, which invalidates the cached runs when the factory changes.
    factory_fingerprint: str = ""

    @classmethod
    def from_name(
        cls, dataset: Dataset, model: str | None, regularizers: Regularizers, device: str
    ) -> "BuiltinLearner":
        """Create the learner named `model`, which defaults to "mlp" for a table and "cnn" for images."""
        if model in REFERENCE_MODEL_NAMES:
            if not dataset.columns or regularizers.penalty:
                raise InputError(f"--model {model} requires a table, and does not support --penalty.")
            if device != "cpu":
                raise InputError(f"--model {model} trains on the CPU, so --device {device} does not apply.")
            return cls(dataset, model, regularizers, device)
        architecture = Architecture.from_name(model or ("mlp" if dataset.columns else "cnn"))
        dataset, _ = prepare_dataset(dataset, architecture, None, device)
        if not architecture.is_factory:
            return cls(dataset, architecture, regularizers, device)
        input_shape = get_input_shape(fit_model_preprocessing(dataset, architecture, None, np.arange(len(dataset))))
        fingerprint = architecture.compute_fingerprint(input_shape, len(dataset.classes))
        return cls(dataset, architecture, regularizers, device, fingerprint)

    def __str__(self) -> str:
        name = self.model if isinstance(self.model, str) else self.model.name
        return f"{name} with {self.regularizers.penalty} attached" if self.regularizers.penalty else name

    def get_stack_size(self, train_size: int) -> int:
        """Return the number of runs on `train_size` rows to train as one batched model."""
        if not (self.dataset.columns and isinstance(self.model, Architecture) and self.model.name == "mlp"):
            return 1
        return choose_stack_size(len(self.dataset.columns), create_default_schedule((1,), train_size).batch_size)

    def __call__(self, train_indices: Array, _: Array, query_indices: Array, seed: int) -> Array:
        return self.fit_predict_stack([train_indices], query_indices, [seed])[0]

    def fit_predict_stack(
        self, train_indices_by_run: Sequence[Array], query_indices: Array, seeds: Sequence[int]
    ) -> list[Array]:
        """Train one model per seed, and return each model's predicted labels for `query_indices`.

        `query_indices` must include every run's training indices.
        """
        dataset, predictions_by_run, network_runs = self.dataset, {}, {}
        architecture = self.model if isinstance(self.model, Architecture) else Architecture("mlp")
        # Only a table is preprocessed eagerly, so only a table benefits from selecting the queried rows first.
        features, subset_indices = dataset.features, np.arange(len(dataset))
        if isinstance(features, pd.DataFrame):
            features, subset_indices = features.iloc[query_indices], query_indices
        labels, subset_index = dataset.labels[subset_indices], pd.Index(subset_indices)
        validate_device(self.device)  # This initializes a GPU, so that `use_seed` seeds it too.
        with use_seed(0):
            for run_index, (train_indices, seed) in enumerate(zip(train_indices_by_run, seeds, strict=True)):
                inputs = apply_preprocessing(
                    features, fit_model_preprocessing(dataset, architecture, None, train_indices)
                )
                train_positions = subset_index.get_indexer(train_indices)
                if len(np.unique(labels[train_positions])) == 1:
                    predictions_by_run[run_index] = np.full(len(query_indices), labels[train_positions[0]])
                elif isinstance(self.model, str):
                    estimator = create_reference_candidates(self.model, False, len(train_indices))[0]
                    estimator.set_params(random_state=seed)
                    with warnings.catch_warnings(action="ignore"):  # scikit-learn warns about slow convergence.
                        estimator.fit(inputs[train_positions].numpy(), labels[train_positions])
                    query_inputs = inputs[subset_index.get_indexer(query_indices)]
                    predictions_by_run[run_index] = estimator.predict(query_inputs.numpy())
                else:
                    set_seed(seed)
                    network = architecture.build(inputs.shape[1:], len(dataset.classes)).to(self.device)
                    schedule = create_default_schedule(inputs.shape[1:], len(train_indices), architecture.is_fine_tuned)
                    network_runs[run_index] = SupervisedRun(
                        network,
                        train_positions,
                        schedule,
                        seed,
                        inputs=inputs,
                        targets=labels,
                        regularizers=self.regularizers,
                    )
            fit_networks(list(network_runs.values()))
        for run_index, run in network_runs.items():
            logits = compute_outputs(run.model, run.inputs, subset_index.get_indexer(query_indices))
            predictions_by_run[run_index] = select_top_classes(logits.numpy())
        return [np.array(dataset.classes)[predictions_by_run[run_index]] for run_index in range(len(seeds))]
