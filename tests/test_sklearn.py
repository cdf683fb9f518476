"""Tests of the scikit-learn estimators."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_digits, load_iris
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from unalike.sklearn import DiverseAutoencoder, DiverseClassifier, DiverseRegressor

SMALL_MODEL_PARAMETERS = {"hidden": (16,), "epochs": 10, "learning_rate": 0.03}


@parametrize_with_checks(
    [
        DiverseClassifier(**SMALL_MODEL_PARAMETERS),
        DiverseRegressor(**SMALL_MODEL_PARAMETERS),
        DiverseAutoencoder(2, **SMALL_MODEL_PARAMETERS),
    ]
)
def test_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)


def test_estimators_work_in_a_pipeline_and_grid_search():
    x, y = load_iris(return_X_y=True, as_frame=True)
    pipeline = make_pipeline(DiverseAutoencoder(3, random_state=0), DiverseClassifier(random_state=0))
    search = GridSearchCV(pipeline.set_output(transform="pandas"), {"diverseclassifier__penalty": [None, "ldm"]}, cv=2)
    assert search.fit(x, y).best_score_ > 0.85


def test_penalty_decorrelates_the_code():
    x = load_digits().data[:600]
    autoencoders = [
        DiverseAutoencoder(6, penalty=penalty, random_state=0, **SMALL_MODEL_PARAMETERS).fit(x)
        for penalty in (None, "squared-correlation")
    ]
    baseline_correlation, regularized_correlation = (
        np.abs(np.corrcoef(autoencoder.transform(x).T) - np.eye(6)).mean() for autoencoder in autoencoders
    )
    assert regularized_correlation < baseline_correlation / 2
    pca = PCA(1).fit(x)
    errors = [np.square(model.inverse_transform(model.transform(x)) - x).mean() for model in (autoencoders[1], pca)]
    assert errors[0] < errors[1]


def test_validation_score_selects_the_epoch():
    x, y = load_iris(return_X_y=True)
    model = DiverseRegressor(validation_fraction=0.2, random_state=0, **SMALL_MODEL_PARAMETERS).fit(x, 1000 + 50 * y)
    assert model.history_.best_epoch == np.argmax(model.history_.validation_score)
    assert model.score(x, 1000 + 50 * y) > 0.85
    assert model.embed(x).shape == (150, 16)


@pytest.mark.parametrize("sparse_class", [sparse.csr_matrix, sparse.coo_array])
@pytest.mark.parametrize(
    ("estimator_class", "method"),
    [(DiverseClassifier, "predict_proba"), (DiverseRegressor, "predict"), (DiverseAutoencoder, "transform")],
)
def test_sparse_and_dense_inputs_produce_the_same_model(estimator_class, method, sparse_class):
    x = np.random.default_rng(0).poisson(0.4, (40, 6))
    x[:, 4:] = 0, 7
    options = {"hidden": (8,), "epochs": 2, "validation_fraction": 0.2, "random_state": 0}
    expected, actual = (
        getattr(estimator_class(**options).fit(inputs, x[:, 0]), method)(inputs) for inputs in (x, sparse_class(x))
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_sparse_matrix_is_densified_one_batch_at_a_time(monkeypatch):
    row_counts, original_toarray = [], sparse.csr_matrix.toarray
    monkeypatch.setattr(sparse.csr_matrix, "toarray", lambda x: row_counts.append(x.shape[0]) or original_toarray(x))
    DiverseAutoencoder(2, hidden=(4,), epochs=1, batch_size=10).fit(sparse.csr_matrix(np.eye(50)))
    assert max(row_counts) == 10


@pytest.mark.parametrize(
    ("name", "value"),
    [("hidden", ()), ("hidden", (2.5,)), ("dropout", 1), ("strength", np.nan), ("epochs", 0), ("learning_rate", 0)],
)
def test_invalid_parameter_raises_with_its_name(name, value):
    with pytest.raises(ValueError, match=name):
        DiverseClassifier(**{name: value}).fit([[0], [1]], [0, 1])
