"""The verdict and the next step that lead the report of `shrink`."""

import json
import math
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from torch import nn

import unalike
from unalike.compression import command
from unalike.compression.result import BeforeAfter


def create_metrics(task, **values):
    return {"metrics": {"output": {"task": task, "rows": 100, **values}}}


@pytest.fixture(scope="module")
def good_result():
    """A real result, with fixed measurements in place of those that depend on the machine's load or the sample."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 3))
    result = unalike.shrink(model, torch.randn(200, 4), flops=0.5, kind="scores")
    metrics = create_metrics("classification", top1_agreement=0.99)
    return replace(result, latency=BeforeAfter(2.0, 1.0), speedup_interval=(1.8, 2.2), change=0.01, **metrics)


CASES = [
    ({}, "ok", "runs 2.0x as fast, and has 99.0% top-1 agreement"),
    (create_metrics("classification", top1_agreement=0.3), "collapsed", "top-1 agreement is only 30.0%"),
    (
        create_metrics(
            "classification",
            top1_agreement=0.95,
            majority_fraction={"before": 0.95, "after": 1.0},
            student_majority_class="ham",
        ),
        "collapsed",
        "predicts the class 'ham' for every held-out row",
    ),
    (create_metrics("language_modeling", perplexity={"before": 20, "after": 60}), "collapsed", "from 20.0 to 60.0"),
    (create_metrics("language_modeling", repetition={"before": 0.1, "after": 0.9}), "collapsed", "repetitive"),
    (create_metrics("language_modeling", repetition={"before": 0.8, "after": 0.9}), "ok", "a change of 0.01"),
    (create_metrics("embedding", cosine=0.99, neighbor_count=10, neighbor_overlap=0.2), "collapsed", "overlap"),
    (create_metrics("reranking", rank_correlation=0.1), "collapsed", "rank correlation"),
    (create_metrics("unknown", top1_agreement=0.3), "ok", "a change of 0.01"),
    ({"change": 0.7, **create_metrics("regression")}, "collapsed", "changed by 0.7"),
    ({"change": math.inf, "interval": (math.inf, math.inf)}, "collapsed", "not finite"),
    (create_metrics("classification", top1_agreement=0.8), "degraded", "80.0%"),
    ({"limit": 0.2, **create_metrics("classification", top1_agreement=0.8)}, "ok", "80.0%"),
    ({"limit": 0.005}, "exceeds_limit", "0.01, above max_change=0.005"),
    ({"limit": 1.0, "score": BeforeAfter(90, 88)}, "exceeds_limit", "score fell by 2"),
    ({"flops": BeforeAfter(100, 99)}, "not_smaller", "99% of the FLOPs"),
    ({"latency": BeforeAfter(1.0, 0.97)}, "not_faster", "no clear speed-up"),
    ({"speedup_interval": (0.8, 5.0)}, "not_faster", "no clear speed-up"),
    (
        create_metrics(
            "token_classification",
            top1_agreement=1.0,
            background_class="O",
            non_background_agreement=None,
            non_background_rows={"before": 0, "after": 0},
        ),
        "unverified",
        "background class 'O' for every held-out row",
    ),
]


@pytest.mark.parametrize(("changes", "expected_status", "expected_phrase"), CASES)
def test_summary_starts_with_the_verdict_and_the_next_step(good_result, changes, expected_status, expected_phrase):
    result = replace(good_result, **changes)
    assert result.status == expected_status
    assert expected_phrase in result.verdict
    assert str(result).splitlines()[:2] == [result.verdict, f"Next step: {result.next_step}"]
    assert ("export" in result.next_step) == (expected_status == "ok")
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["status"] == expected_status


@pytest.mark.parametrize(
    ("changes", "title_suffix"),
    [({}, "is smaller and faster"), ({"change": 0.7}, "collapsed"), ({"flops": BeforeAfter(100, 99)}, "is no smaller")],
)
def test_only_a_good_model_is_followed_by_export(good_result, changes, title_suffix, cli, tmp_path, monkeypatch):
    result = replace(good_result, **changes)
    html = result.to_html()
    assert f"<title>The compressed Sequential {title_suffix}</title>" in html
    assert ("unalike.export" in html) == (not changes)

    monkeypatch.setattr("unalike.loading.api.load_model_with_data", Mock())
    monkeypatch.setattr(command, "shrink_and_save", lambda *_, **__: result)
    (tmp_path / "rows.csv").write_text("a,b\n1,2\n")
    stdout = cli("shrink", "model", "rows.csv")
    assert stdout.startswith(result.verdict)
    assert ("Next: unalike export" in stdout) == (not changes)
