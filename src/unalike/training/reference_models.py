"""The scikit-learn reference models that networks are compared with: a linear model and gradient boosting."""

from typing import Any

from sklearn import ensemble, linear_model

REFERENCE_MODEL_NAMES = ("linear", "boosting")


def create_reference_candidates(name: str, is_regression: bool, row_count: int) -> list[Any]:
    """Return three unfitted estimators of the reference model `name`. The first has the default hyperparameters."""
    if name == "linear":
        if is_regression:
            return [linear_model.Ridge(alpha) for alpha in (1.0, 100.0, 10_000.0)]
        return [linear_model.LogisticRegression(C=c, max_iter=300) for c in (1.0, 0.01, 100.0)]
    model_class = ensemble.HistGradientBoostingRegressor if is_regression else ensemble.HistGradientBoostingClassifier
    # Built-in early stopping fails on a class with one row. Without L2 regularization, rare classes cause divergence.
    common_options = {
        "early_stopping": False,
        "l2_regularization": 1.0,
        "min_samples_leaf": min(20, max(2, row_count // 20)),
        "random_state": 0,
    }
    return [model_class(max_leaf_nodes=leaf_count, max_features=0.5, **common_options) for leaf_count in (31, 4, 12)]
