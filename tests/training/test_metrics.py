import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics

from unalike.training.metrics import compute_row_scores

SKLEARN_METRICS = {
    "accuracy": lambda outputs, y: metrics.accuracy_score(y, outputs.argmax(1)),
    "balanced-accuracy": lambda outputs, y: metrics.balanced_accuracy_score(y, outputs.argmax(1)),
    "auc": lambda outputs, y: metrics.roc_auc_score(y, softmax(outputs, 1), multi_class="ovr"),
}


def sample_logits_and_labels(rng, row_count=300):
    y = rng.choice(3, row_count, p=[0.7, 0.2, 0.1])
    return rng.normal(size=(row_count, 3)) + np.eye(3)[y], y


@pytest.mark.parametrize("name", SKLEARN_METRICS)
def test_row_scores_yield_metric_and_standard_error(name):
    rng = np.random.default_rng(0)
    outputs, y = sample_logits_and_labels(rng)
    assert compute_row_scores(name, outputs, y).mean() == pytest.approx(SKLEARN_METRICS[name](outputs, y))
    replicate_scores = np.array([compute_row_scores(name, *sample_logits_and_labels(rng)) for _ in range(400)])
    assert replicate_scores.std(1).mean() / 300**0.5 == pytest.approx(replicate_scores.mean(1).std(), rel=0.1)


def test_r2_matches_sklearn():
    outputs, y = np.random.default_rng(0).normal(size=(2, 50, 1))
    assert compute_row_scores("r2", outputs, y).mean() == pytest.approx(metrics.r2_score(y, outputs))
