"""scikit-learn estimators that train an MLP with a diversity penalty."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    RegressorMixin,
    TransformerMixin,
)
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_array, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor, nn

from unalike.arrays import Array
from unalike.data.preprocessing import MatrixInputs
from unalike.devices import validate_device
from unalike.errors import DivergenceError, InputError
from unalike.models.networks import DEFAULT_HIDDEN_WIDTHS, build_mlp
from unalike.penalties.registry import PenaltyLike, resolve_penalty
from unalike.seeding import use_seed
from unalike.training.penalized_losses import needs_labels
from unalike.training.schedule import Schedule
from unalike.training.supervised import (
    compute_embeddings,
    compute_outputs,
    create_default_schedule,
    fit_networks,
    score_model,
)
from unalike.training.supervised_run import Regularizers, SupervisedRun

__all__ = ["DiverseAutoencoder", "DiverseClassifier", "DiverseRegressor"]

_FLOAT_DTYPES = (np.float64, np.float32)
# Each entry is (type, inclusive minimum, exclusive maximum). `Schedule` rejects a learning rate of 0.
_PARAMETER_RANGES = {
    "n_components": (Integral, 1, math.inf),
    "epochs": (Integral, 1, math.inf),
    "batch_size": (Integral, 1, math.inf),
    "strength": (Real, 0, math.inf),
    "learning_rate": (Real, 0, math.inf),
    "weight_decay": (Real, 0, math.inf),
    "dropout": (Real, 0, 1),
    "validation_fraction": (Real, 0, 1),
}


def _create_scaler() -> Any:
    return StandardScaler().set_output(transform="default")


def _fit_scaler(x: Any) -> Any:
    if not sparse.issparse(x):
        return _create_scaler().fit(x)
    x = x.astype(np.float64)
    x.sum_duplicates()
    # StandardScaler rejects a sparse matrix if with_mean=True, but it also computes `mean_` if with_mean=False.
    return _create_scaler().set_params(with_mean=False).fit(x).set_params(with_mean=True)


class _StandardizedSparseMatrix:
    """A view of a sparse matrix that standardizes one batch of rows at a time, because centering makes them dense."""

    def __init__(self, matrix: Any, scaler: Any, dtype: type) -> None:
        self.matrix, self.scaler, self.shape, self.dtype = matrix, scaler, matrix.shape, np.dtype(dtype)

    def __getitem__(self, row_indices: Array) -> Array:
        batch = self.matrix[row_indices].astype(np.float64).toarray()
        batch -= self.scaler.mean_
        batch /= self.scaler.scale_
        return batch.astype(self.dtype, copy=False)


def _standardize_inputs(x: Any, scaler: Any, dtype: type) -> MatrixInputs:
    values: Any = (
        _StandardizedSparseMatrix(x, scaler, dtype)
        if sparse.issparse(x)
        else scaler.transform(x).astype(dtype, copy=False)
    )
    return MatrixInputs(values)


@dataclass(repr=False, eq=False)
class _NetworkEstimator(BaseEstimator):
    """The base class with the parameters, training and inference of all three estimators."""

    _regularized_layer: ClassVar[str] = "body"

    hidden: Sequence[int] = DEFAULT_HIDDEN_WIDTHS
    _: KW_ONLY
    penalty: PenaltyLike = "wld-blocks"
    strength: float = 0.3
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float = 3e-3
    weight_decay: float = 0.1
    dropout: float = 0.0
    validation_fraction: float = 0.0
    random_state: Any = None
    device: str = "cpu"

    def _build_network(self, input_count: int, output_count: int) -> nn.Module:
        return build_mlp([input_count], output_count, self.dropout, self.hidden)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _validate_parameters(self) -> None:
        for name, value in self.get_params(deep=False).items():
            if name not in _PARAMETER_RANGES or (value is None and name in ("epochs", "batch_size")):
                continue
            number_type, lower_bound, upper_bound = _PARAMETER_RANGES[name]
            if not (isinstance(value, number_type) and lower_bound <= float(value) < upper_bound):
                type_text = "an integer" if number_type is Integral else "a finite number"
                bound_text = f" and less than {upper_bound}" if upper_bound < math.inf else ""
                raise InputError(f"{name} must be {type_text} of at least {lower_bound}{bound_text}, got {value!r}.")
        widths = np.asarray(self.hidden)
        if widths.ndim != 1 or widths.dtype.kind not in "iu" or not len(widths) or widths.min() < 1:
            raise InputError(f"hidden must be a non-empty sequence of positive integers, got {self.hidden!r}.")
        resolve_penalty(self.penalty)
        validate_device(self.device)

    def _train_network(self, x: Any, targets: Array | None, output_count: int) -> Self:
        """Fit `scaler_` and `network_`. If `targets` is None, the targets are the standardized inputs."""
        self._validate_parameters()
        self.scaler_ = _fit_scaler(x)
        inputs = _standardize_inputs(x, self.scaler_, np.float32)
        target_values = inputs.values if targets is None else targets
        seed = int(check_random_state(self.random_state).randint(2**31))
        permutation = np.random.default_rng(seed).permutation(x.shape[0])
        validation_indices, train_indices = np.split(permutation, [int(self.validation_fraction * x.shape[0])])
        default_schedule = create_default_schedule(inputs.shape[1:], len(train_indices))
        epochs, batch_size = self.epochs or default_schedule.epochs, self.batch_size or default_schedule.batch_size
        # A penalty may have trainable state, and `fit` must not modify an estimator's parameters.
        penalty, strength = deepcopy(self.penalty), 0 if self.penalty is None else self.strength
        if target_values.dtype.kind == "f" and self.penalty and needs_labels(resolve_penalty(self.penalty)):
            raise InputError(f"penalty={self.penalty!r} needs class labels, so only DiverseClassifier accepts it.")
        metric = "r2" if target_values.dtype.kind == "f" else "accuracy"
        with use_seed(seed):
            network = self._build_network(x.shape[1], output_count).to(self.device)
            compute_score = partial(score_model, metric, network, inputs, target_values, validation_indices)
            run = SupervisedRun(
                network,
                inputs=inputs,
                targets=target_values,
                row_indices=train_indices,
                schedule=Schedule(epochs, batch_size, self.learning_rate, self.weight_decay),
                regularizers=Regularizers(penalty=penalty, strength=strength),
                seed=seed,
                validate=compute_score if len(validation_indices) else None,
                layer=self._regularized_layer,
            )
            (self.history_,) = fit_networks([run])
        if self.history_.diverged and not self.history_.validation_score:
            raise DivergenceError(f"Training diverged with learning_rate={self.learning_rate}. Lower learning_rate.")
        # In float64, the prediction for a row does not depend on the other rows of its batch.
        self.network_ = network.cpu().double()
        return self

    def _run_network(
        self, X: ArrayLike, compute_values: Callable[..., Tensor] = compute_outputs, submodule_name: str = ""
    ) -> Tensor:
        """Standardize `X`, and return the result of `compute_values` on `network_` or on its named submodule."""
        check_is_fitted(self)
        x = validate_data(self, X, reset=False, accept_sparse="csr", dtype=np.float64)
        inputs = _standardize_inputs(x, self.scaler_, np.float64)
        return compute_values(self.network_.get_submodule(submodule_name), inputs, np.arange(x.shape[0]))


class _SupervisedEstimator(_NetworkEstimator):
    def embed(self, X: ArrayLike) -> Array:
        """Compute the features of the last hidden layer.

        Args:
            X: The (samples, features) inputs.

        Returns:
            The (samples, `hidden[-1]`) embeddings.
        """
        return self._run_network(X, compute_embeddings).numpy()


class DiverseClassifier(ClassifierMixin, _SupervisedEstimator):
    """An MLP classifier with a diversity penalty on its last hidden layer. It standardizes its inputs.

    Args:
        hidden: The widths of the hidden layers.
        penalty: A name in `unalike.penalties.PENALTIES`, a penalty module or a function. None disables the penalty.
        strength: The norm of the penalty gradient as a fraction of the task gradient's norm.
        epochs: The number of epochs. The default is at most 30, and depends on the number of samples.
        batch_size: The batch size. The default is from 16 to 1,024, and depends on the number of samples.
        learning_rate: The peak learning rate of AdamW, before its cosine decay.
        weight_decay: The weight decay of AdamW.
        dropout: The dropout probability before the output layer.
        validation_fraction: The fraction of samples to hold out. If it is positive, the weights of the epoch with the
            best validation score are kept.
        random_state: The seed of the initial weights, the batch order and the validation split.
        device: The device to train on. Predictions always run on the CPU.

    Attributes:
        classes_: The sorted class labels.
        network_: The fitted torch module, whose inputs must be standardized by `scaler_`.
        scaler_: The fitted `StandardScaler` of the inputs.
        history_: The training loss and any validation score of each epoch.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> DiverseClassifier(random_state=0).fit(X, y).score(X, y) > 0.95
        True
    """

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Train the classifier.

        Args:
            X: The dense or sparse (samples, features) inputs.
            y: The class label of each sample.

        Returns:
            The fitted estimator.
        """
        x, labels = validate_data(self, X, y, accept_sparse="csr", dtype=_FLOAT_DTYPES)
        check_classification_targets(labels)
        self.classes_, class_indices = np.unique(labels, return_inverse=True)
        return self._train_network(x, class_indices, len(self.classes_))

    def predict_proba(self, X: ArrayLike) -> Array:
        """Predict class probabilities.

        Args:
            X: The (samples, features) inputs.

        Returns:
            The (samples, classes) probabilities, with columns in the order of `classes_`.
        """
        return self._run_network(X).softmax(1).numpy()

    def predict(self, X: ArrayLike) -> Array:
        """Predict class labels.

        Args:
            X: The (samples, features) inputs.

        Returns:
            The most probable class of each sample.
        """
        class_indices = self._run_network(X).argmax(1).numpy()
        return self.classes_[class_indices]


class DiverseRegressor(RegressorMixin, _SupervisedEstimator):
    """An MLP regressor with a diversity penalty on its last hidden layer. It standardizes its inputs and targets.

    Args:
        hidden: The widths of the hidden layers.
        penalty: A name in `unalike.penalties.PENALTIES`, a penalty module or a function that does not need labels.
            None disables the penalty.
        strength: The norm of the penalty gradient as a fraction of the task gradient's norm.
        epochs: The number of epochs. The default is at most 30, and depends on the number of samples.
        batch_size: The batch size. The default is from 16 to 1,024, and depends on the number of samples.
        learning_rate: The peak learning rate of AdamW, before its cosine decay.
        weight_decay: The weight decay of AdamW.
        dropout: The dropout probability before the output layer.
        validation_fraction: The fraction of samples to hold out. If it is positive, the weights of the epoch with the
            best validation score are kept.
        random_state: The seed of the initial weights, the batch order and the validation split.
        device: The device to train on. Predictions always run on the CPU.

    Attributes:
        network_: The fitted torch module, which maps standardized inputs to standardized targets.
        scaler_: The fitted `StandardScaler` of the inputs.
        target_scaler_: The fitted `StandardScaler` of the targets.
        history_: The training loss and any validation score of each epoch.
    """

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Train the regressor.

        Args:
            X: The dense or sparse (samples, features) inputs.
            y: The targets, of shape (samples,) or (samples, targets).

        Returns:
            The fitted estimator.
        """
        x, targets = validate_data(
            self, X, y, accept_sparse="csr", dtype=_FLOAT_DTYPES, multi_output=True, y_numeric=True
        )
        self._target_shape = targets.shape[1:]
        targets = check_array(targets.reshape(x.shape[0], -1), dtype=np.float64)
        self.target_scaler_ = _create_scaler().fit(targets)
        return self._train_network(x, self.target_scaler_.transform(targets), targets.shape[1])

    def predict(self, X: ArrayLike) -> Array:
        """Predict the targets.

        Args:
            X: The (samples, features) inputs.

        Returns:
            The predictions, with the units and the number of dimensions of the training targets.
        """
        standardized_predictions = self._run_network(X).numpy()
        return self.target_scaler_.inverse_transform(standardized_predictions).reshape(-1, *self._target_shape)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


@dataclass(repr=False, eq=False)
class DiverseAutoencoder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _NetworkEstimator):
    """An MLP autoencoder with a diversity penalty on its linear code. It standardizes its inputs.

    Args:
        n_components: The number of units in the code.
        hidden: The widths of the encoder's hidden layers. The decoder uses them in reverse order.
        penalty: A name in `unalike.penalties.PENALTIES`, a penalty module or a function that does not need labels.
            None disables the penalty.
        strength: The norm of the penalty gradient as a fraction of the task gradient's norm.
        epochs: The number of epochs. The default is at most 30, and depends on the number of samples.
        batch_size: The batch size. The default is from 16 to 1,024, and depends on the number of samples.
        learning_rate: The peak learning rate of AdamW, before its cosine decay.
        weight_decay: The weight decay of AdamW.
        dropout: The dropout probability after the encoder's last hidden layer.
        validation_fraction: The fraction of samples to hold out. If it is positive, the weights of the epoch with the
            best validation score are kept.
        random_state: The seed of the initial weights, the batch order and the validation split.
        device: The device to train on. Inference always runs on the CPU.

    Attributes:
        network_: The fitted torch module, with the submodules `encoder` and `decoder`.
        scaler_: The fitted `StandardScaler` of the inputs.
        history_: The training loss and any validation score of each epoch.
    """

    _regularized_layer = "encoder"

    n_components: int = 10
    _: KW_ONLY
    hidden: Sequence[int] = DEFAULT_HIDDEN_WIDTHS
    penalty: PenaltyLike = "squared-correlation"

    def _build_network(self, input_count: int, output_count: int) -> nn.Module:
        encoder = build_mlp([input_count], self.n_components, self.dropout, self.hidden)
        decoder = build_mlp([self.n_components], output_count, hidden_widths=self.hidden[::-1])
        return nn.Sequential(OrderedDict(encoder=encoder, decoder=decoder))

    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        """Train the autoencoder to reconstruct its inputs.

        Args:
            X: The dense or sparse (samples, features) inputs.
            y: Ignored. It exists for compatibility with `Pipeline`.

        Returns:
            The fitted estimator.
        """
        x = validate_data(self, X, accept_sparse="csr", dtype=_FLOAT_DTYPES)
        self._train_network(x, None, x.shape[1])
        self._n_features_out = self.n_components
        return self

    def transform(self, X: ArrayLike) -> Array:
        """Encode the inputs.

        Args:
            X: The (samples, features) inputs.

        Returns:
            The (samples, `n_components`) codes.
        """
        return self._run_network(X, submodule_name="encoder").numpy()

    def inverse_transform(self, X: ArrayLike) -> Array:
        """Decode codes into reconstructed inputs.

        Args:
            X: The (samples, `n_components`) codes.

        Returns:
            The (samples, features) reconstructions, in the units of the training inputs.
        """
        check_is_fitted(self)
        codes = check_array(X, dtype=np.float64)
        if codes.shape[1] != self._n_features_out:
            raise InputError(f"X must have n_components={self._n_features_out} columns, got {codes.shape[1]}.")
        decoder = self.network_.get_submodule("decoder")
        standardized_outputs = compute_outputs(decoder, MatrixInputs(codes), np.arange(len(codes)))
        return self.scaler_.inverse_transform(standardized_outputs.numpy())
