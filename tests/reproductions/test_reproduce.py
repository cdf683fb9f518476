"""Test `unalike reproduce`: the experiment catalog, the runner, the datasets and the metrics."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from scipy import linalg, stats
from scipy.fft import dctn

from benchmarks import claims_page
from unalike import InputError
from unalike.penalties import LDMCritics
from unalike.reproductions import runner
from unalike.reproductions.catalog import EXPERIMENTS
from unalike.reproductions.datasets import DatasetSpec, load_splits
from unalike.reproductions.experiment import Design, Experiment, Measurements
from unalike.reproductions.experiments import energy_regression, overhead, wld
from unalike.reproductions.experiments.energy_images import compute_frechet_distance, compute_pairwise_nll
from unalike.reproductions.html_report import build_results
from unalike.reproductions.jobs import ExperimentContext, Job
from unalike.reproductions.methods import Factory
from unalike.reproductions.networks import build_glorot_mlp, build_small_cnn
from unalike.reproductions.runner import run_experiment
from unalike.reproductions.verdicts import evaluate_claims


def test_listing_lines_start_with_the_experiment_names(cli):
    assert [line.split()[0] for line in cli("reproduce").splitlines()] == list(EXPERIMENTS)


@pytest.fixture
def small_resnets(monkeypatch):
    create_model = timm.create_model
    architecture = {"layers": (1, 1, 1, 1), "channels": (8, 8, 8, 8)}
    monkeypatch.setattr(
        timm, "create_model", lambda name, **options: create_model("resnet18", **architecture, **options)
    )


# These experiments would take minutes with full-size ResNets.
RESNET_EXPERIMENTS = {
    "diversity-training",
    "wld-imagenet",
    "wld-transfer",
    "wld-sensitivity",
    "ebm-age",
    "class-bounds",
    "overhead",
}
# The methods that these limits exclude are covered by wld-imagenet and ebm-regression.
MAX_METHOD_COUNTS = {"wld-sensitivity": 5} | dict.fromkeys(
    ["wld-cifar", "wld-label-noise", "wld-transfer", "wld-mlps", "ebm-age", "ebm-generation"], 2
)


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_smoke_scale_writes_scores_without_verdicts(name, cli, request, monkeypatch):
    if name in MAX_METHOD_COUNTS:
        monkeypatch.setattr(runner, "_MAX_SMOKE_METHOD_COUNT", MAX_METHOD_COUNTS[name])
    if name in RESNET_EXPERIMENTS:
        request.getfixturevalue("small_resnets")
    assert "scores are meaningless" in cli("reproduce", name, "--scale", "smoke", "--out", "out")
    results = json.loads(Path("out/results.json").read_text())
    assert (results["experiment"], results["claims"]) == (name, [])
    scores = results["scores"]
    claim_results = evaluate_claims(EXPERIMENTS[name], scores)
    assert any(result.claim.direction and math.isfinite(result.interval_low) for result in claim_results)
    assert all(result.claim.metric in scores[result.claim.setting][result.claim.method] for result in claim_results)
    baselines = [baseline for baseline in EXPERIMENTS[name].baselines if baseline.setting in scores]
    assert baselines
    assert all(math.isfinite(baseline.compute_mean_score(scores[baseline.setting])) for baseline in baselines)
    assert "not evaluated" in Path("out/report.html").read_text()


def test_full_size_resnets_accept_their_input_shape():
    for (job,) in EXPERIMENTS["diversity-training"].paper_design.get_candidates().values():
        shape, class_count = ((3, 224, 224), 1000) if job.dataset.name == "imagenet" else ((3, 32, 32), 10)
        with torch.device("meta"):
            assert job.network(shape, class_count).to("meta")(torch.empty(2, *shape)).shape == (2, class_count)


@pytest.mark.usefixtures("small_resnets")
def test_class_bounds_run_on_frozen_features():
    measurements, _ = run_experiment(EXPERIMENTS["class-bounds"], "cpu", ExperimentContext(is_smoke_test=True))
    assert np.isfinite(measurements.scores["CIFAR-10"]["n = 1000"]["error, %"]).all()


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_paper_design_covers_every_claim_and_job_reprs_are_unique(name):
    experiment = EXPERIMENTS[name]
    assert {claim.setting for claim in experiment.claims} <= set(experiment.paper_design.jobs)
    assert {claim.setting for claim in experiment.claims} == {baseline.setting for baseline in experiment.baselines}
    for design in filter(None, (experiment.cpu_design, experiment.paper_design)):
        job_reprs = [repr(job) for jobs in design.get_candidates().values() for job in jobs]
        assert len(set(job_reprs)) == len(job_reprs)
        assert not any(" at 0x" in job_repr for job_repr in job_reprs)
        assert design.seed_count >= 3


def create_experiment(jobs):
    return Experiment("test", "", "", Design(jobs, ""), [], [], cpu_design=Design(jobs, ""))


class ConstantScoreJob(Job):
    def __init__(self, validation_score, test_score, seed_log):
        self.validation_score, self.test_score, self.seed_log = validation_score, test_score, seed_log

    def __repr__(self):
        return f"ConstantScoreJob({self.validation_score})"

    def run_seed(self, context, seed):
        self.seed_log.append(seed)
        return {"validation": self.validation_score, "score": self.test_score + seed}


def test_tuning_selects_by_validation_score_and_finished_runs_are_reused(tmp_path):
    seed_log = []
    candidates = [ConstantScoreJob(*scores, seed_log) for scores in ((0.1, 90), (0.7, 10), (math.nan, 50))]
    experiment = create_experiment({"s": {"m": candidates}})
    for _ in range(2):
        measurements, _ = run_experiment(experiment, "cpu", ExperimentContext(), 1, tmp_path)
        assert measurements.scores == {"s": {"m": {"score": [11, 12, 13]}}}
    assert seed_log == [0, 0, 0, 1, 2, 3]


def test_smoke_scale_runs_one_job_per_unreported_setting():
    reported_seeds, unreported_seeds, skipped_seeds = [], [], []
    jobs = {
        "s": {"m": ConstantScoreJob(0, 0, reported_seeds)},
        "t": {"m": ConstantScoreJob(1, 0, unreported_seeds), "n": ConstantScoreJob(2, 0, skipped_seeds)},
    }
    measurements, _ = run_experiment(create_experiment(jobs), "smoke", ExperimentContext(is_smoke_test=True))
    assert (reported_seeds, unreported_seeds, skipped_seeds, list(measurements.scores)) == ([1, 2], [1], [], ["s"])


def test_cpu_design_with_another_dataset_raises():
    paper_design, cpu_design = (
        Design({"s": {"m": wld.create_cifar_job(name)}}, "") for name in ("imagenet", "cifar100")
    )
    with pytest.raises(ValueError, match="a dataset that paper_design does not use"):
        Experiment("test", "", "", paper_design, [], [], cpu_design=cpu_design)


def test_cifar_resnet_has_50_layers_and_64_features():
    network = wld.create_cifar_job("cifar10").network((3, 32, 32), 10)
    convolutions = [
        module for module in network.modules() if isinstance(module, torch.nn.Conv2d) and module.kernel_size == (3, 3)
    ]
    assert (len(convolutions) + 1, network[-1].in_features) == (50, 64)


def test_small_cnn_starts_with_a_frozen_cosine_transform():
    network = build_small_cnn((3, 32, 32), 100)
    assert network(torch.rand(2, 3, 32, 32)).shape == (2, 100)
    stem, patch = network[1], torch.rand(3, 4, 4)
    coefficients = dctn(patch.numpy(), norm="ortho")
    assert np.allclose(stem(patch).flatten(), [*coefficients[0].flat, *coefficients[1:, :2, :2].flat], atol=1e-5)
    assert not stem.weight.requires_grad


@pytest.mark.parametrize("name", ["wld-cifar", "wld-label-noise"])
def test_cpu_cifar_designs_smooth_labels_only_in_the_label_smoothing_control(name):
    for (_, method), (job, *_) in EXPERIMENTS[name].cpu_design.get_candidates().items():
        # The synthetic images are too small for the job's CNN.
        mlp_job = replace(job, network=Factory(build_glorot_mlp, hidden_widths=(8,)))
        system, history, _ = mlp_job.train_classifier(ExperimentContext(is_smoke_test=True), 0)
        assert system.label_smoothing == (0.1 if method == "label smoothing" else 0)
        assert not history.diverged


def test_correlation_penalty_sums_the_off_diagonal_correlations():
    codes = torch.randn(50, 4, dtype=torch.float64) @ torch.randn(4, 4, dtype=torch.float64)
    method = EXPERIMENTS["autoencoder-tables"].paper_design.jobs["ISOLET"]["alpha 0.1, correlation"].method
    assert float(method.penalty()(codes)) == pytest.approx(np.corrcoef(codes.T).sum() - 4, abs=1e-4)


class DivergingJob(Job):
    is_stacked = True
    expected_metrics = ("never measured",)

    def run_seeds(self, context, seeds):
        return [{"curve": [1.0]} if seed == 1 else {"score": seed, "curve": [1.0, 2.0]} for seed in seeds]


def test_missing_values_of_a_diverged_seed_are_filled_with_nan():
    measurements, _ = run_experiment(create_experiment({"s": {"m": DivergingJob()}}), "cpu", ExperimentContext())
    expected_scores = {"never measured": [math.nan] * 3, "score": [math.nan, 2, 3]}
    np.testing.assert_equal(measurements.scores["s"]["m"], expected_scores)
    np.testing.assert_equal(measurements.arrays["s"]["m"]["curve"], [[1, math.nan], [1, 2], [1, 2]])


def test_dataset_is_located_by_name_and_rejected_if_too_small(tmp_path):
    def create_images(start, count):
        return np.arange(start, start + count, dtype=np.uint8)[:, None, None, None] + np.zeros((32, 32, 3), np.uint8)

    labels = {"y_train": np.arange(40) % 10, "y_test": np.arange(20) % 10}
    np.savez(tmp_path / "cifar10_subset.npz", x_train=create_images(0, 40), x_test=create_images(100, 20), **labels)
    splits = load_splits(DatasetSpec("cifar10", 30, 10), (tmp_path,))
    assert sorted([*splits.train.x[:, 0, 0, 0], *splits.validation.x[:, 0, 0, 0]]) == list(range(40))
    assert (splits.test.x[:, 0, 0, 0] % 10 == splits.test.y).all()
    assert splits.test.x.min() == 100
    with pytest.raises(InputError, match="requires 41 rows of cifar10"):
        load_splits(DatasetSpec("cifar10", 41), (tmp_path,))


def test_unexpected_class_count_error_lists_the_classes(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).random((12, 500))).add_prefix("x")
    table.assign(label=["ill", "well", "wel"] * 4).to_csv(tmp_path / "madelon.csv", index=False)
    with pytest.raises(InputError, match=r"3 classes, not .* 'ill', 'wel', 'well'"):
        load_splits(DatasetSpec("madelon", 8), (tmp_path,))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["wld-cifr"], "Did you mean 'wld-cifar'"),
        (["wld-cifar", "--scale", "gpu"], "There is no scale 'gpu'"),
        (["wld-imagenet"], "no cpu scale.* requires ImageNet"),
        (["bound-mnist", "--data-dir", "nowhere"], "existing directory, got nowhere"),
        (["ebm-age", "--scale", "paper"], "utkface cannot be downloaded"),
    ],
)
def test_invalid_arguments_exit_with_a_specific_message(cli, arguments, message):
    with pytest.raises(SystemExit, match=message):
        cli("reproduce", *arguments)


def test_dataset_a_follows_its_density():
    x, y = energy_regression.sample_dataset_a()
    grid = np.linspace(-3, 3, 3001)
    cdf_values = (energy_regression.compute_density_a(x[:, 0], grid) * (grid <= y[:, None])).sum(1) * 0.002
    assert stats.kstest(cdf_values, "uniform").pvalue > 0.01


def test_frechet_distance_matches_the_matrix_square_root_formula():
    x, y = torch.randn(200, 4) @ torch.randn(4, 4), torch.randn(300, 4) + 1
    x_covariance, y_covariance = np.cov(x.T), np.cov(y.T)
    trace_term = np.trace(x_covariance + y_covariance - 2 * linalg.sqrtm(x_covariance @ y_covariance))
    expected = (x.mean(0) - y.mean(0)).square().sum() + trace_term
    assert compute_frechet_distance(x, y) == pytest.approx(float(expected), rel=1e-5)


def test_results_page_matches_the_stored_results():
    assert claims_page.PAGE_PATH.read_text(encoding="utf-8") == claims_page.render_page()


def test_serialized_claims_have_the_documented_keys():
    measurements = Measurements(scores=claims_page.load_results("wld-cifar")["scores"])
    claim, *_ = build_results(EXPERIMENTS["wld-cifar"], "cpu", measurements, {})["claims"]
    claim_keys = ["source", "setting", "measure", "method", "baseline", "direction", "published", "at_no_cost_in"]
    assert list(claim) == [*claim_keys, "ours"]
    assert list(claim["ours"]) == ["baseline", "method", "low", "high", "diverged", "verdict"]


def test_non_finite_penalty_is_reported_as_diverged(cli, monkeypatch):
    original_forward = LDMCritics.forward
    monkeypatch.setattr(LDMCritics, "forward", lambda *arguments: original_forward(*arguments) * math.nan)
    monkeypatch.setattr(runner, "_MAX_SMOKE_METHOD_COUNT", 2)
    cli("reproduce", "ldm-representation", "--scale", "smoke", "--out", "out")
    assert "(2 diverged)" in Path("out/report.html").read_text()


def test_pairwise_nll_equals_a_two_class_cross_entropy():
    data_energies, sample_energies = torch.randn(9), torch.randn(7)
    logits = -torch.stack([data_energies[:7], sample_energies], 1)
    expected = torch.nn.functional.cross_entropy(logits, torch.zeros(7, dtype=torch.long))
    assert compute_pairwise_nll(data_energies, sample_energies) == pytest.approx(float(expected))


def test_overhead_is_the_penalty_time_over_the_full_batch_step_time(monkeypatch):
    # These are the durations of one micro-batch's gradient, the optimizer step and the penalty.
    durations = iter([[10.0], [4.0], [2.0]])
    monkeypatch.setattr(overhead, "_time_calls", lambda *_: np.array(next(durations)))
    job = replace(overhead.OVERHEAD_EXPERIMENT.cpu_design.jobs["denoiser"]["plain"], micro_batch_count=2)
    assert job.run_seed(ExperimentContext(is_smoke_test=True), 1)["covariance"] == pytest.approx(100 * 2 / (2 * 10 + 4))
