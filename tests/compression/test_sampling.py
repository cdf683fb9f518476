"""The calibration sample, its splits, and the rows that fit, select and test a student."""

from itertools import combinations

import numpy as np
import pytest
import torch
from scipy.stats import kstest
from torch import nn
from torch.utils.data import DataLoader, Dataset

import unalike
from unalike.compression.config import DistillationConfig, PruningConfig, ResourceLimits
from unalike.compression.distillation.stage import DistillationStage
from unalike.compression.model_copies import create_teacher
from unalike.compression.pipeline import create_initial_state, run_pipeline
from unalike.compression.pruning import stage as pruning_stage
from unalike.compression.pruning.stage import PruningReport, PruningStage
from unalike.compression.sampling import open_data_stream

SMALL_LIMITS = ResourceLimits(max_sample_count=400, max_stream_sample_count=1000)


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def build_classifier():
    model = nn.Sequential(nn.Linear(6, 96), nn.ReLU(), nn.Linear(96, 3), nn.Softmax(1))
    model[2].weight.data *= 4
    return model.eval()


def create_state(data, limits=None, forward=None, model=None):
    teacher, limits = create_teacher(model or build_classifier()), limits or ResourceLimits()
    stream = open_data_stream(data, teacher, forward, None, limits, seed=0)
    return create_initial_state(teacher, stream, lambda *_: None, limits=limits)


def create_sorted_rows(row_count):
    """Return rows whose first column increases from 0 to 1."""
    return torch.cat([torch.linspace(0, 1, row_count)[:, None], torch.randn(row_count, 5)], 1)


def get_rows(batches):
    return torch.cat([batch.inputs[0][1] for batch in batches.values()])


def get_split_rows(splits):
    return [get_rows(split) for split in (splits.train, splits.validation, splits.test)]


def assert_splits_are_disjoint(splits, min_distance):
    for first_rows, second_rows in combinations(get_split_rows(splits), 2):
        assert torch.cdist(first_rows, second_rows).min() > min_distance


class CountingDataset(Dataset):
    def __init__(self, rows):
        self.rows, self.read_count = rows, 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.read_count += 1
        return self.rows[index]


@pytest.mark.parametrize(
    ("wrap_rows", "forward"),
    [
        pytest.param(lambda rows: rows, None, id="tensor"),
        pytest.param(lambda rows: (rows, torch.zeros(len(rows), dtype=int)), None, id="tuple"),
        pytest.param(lambda rows: list(rows.split(5000)), None, id="large batches"),
        pytest.param(CountingDataset, None, id="dataset"),
        pytest.param(lambda rows: DataLoader(CountingDataset(rows), 1024), None, id="loader"),
        pytest.param(lambda rows: DataLoader(rows, 1024), None, id="loader of a tensor"),
        pytest.param(lambda rows: list(rows.split(5000)), lambda model, rows: model(2 * rows), id="forward"),
    ],
)
def test_every_split_and_the_first_batch_are_uniform_samples_of_sorted_data(wrap_rows, forward):
    state = create_state(wrap_rows(create_sorted_rows(20_000)), SMALL_LIMITS, forward)
    first_batch = next(iter(state.splits.train.values()))
    for rows in (*get_split_rows(state.splits), first_batch.args[0]):
        assert len(rows) >= 25
        assert kstest(rows[:, 0], "uniform").pvalue > 1e-3
    assert state.notes == ("A random 400 of all 20,000 samples were used.",)


def test_only_the_sampled_rows_of_a_dataset_are_loaded():
    dataset = CountingDataset(create_sorted_rows(20_000))
    create_state(DataLoader(dataset, 50), SMALL_LIMITS)
    assert dataset.read_count == 400


def test_only_a_truncated_stream_is_not_called_random():
    (note,) = create_state(iter(lambda: torch.randn(50, 6), None), SMALL_LIMITS).notes
    assert "first 1,000 samples" in note
    assert "random" not in note
    (note,) = create_state(iter(torch.randn(1000, 6).split(50)), SMALL_LIMITS).notes
    assert note == "A random 400 of all 1,000 samples were used."


def test_mixing_batches_keeps_each_label_with_its_row():
    rows = create_sorted_rows(300)
    splits = create_state((rows, (1000 * rows[:, 0]).long())).splits
    for batch in (splits.train | splits.validation | splits.test).values():
        assert torch.equal(batch.labels, (1000 * batch.args[0][:, 0]).long())


def test_batches_stay_intact_if_forward_relates_their_samples():
    splits = create_state(list(torch.randn(8, 10, 6)), forward=lambda model, rows: model(rows.cumsum(0))).splits
    assert {batch.size for batch in (splits.train | splits.validation | splits.test).values()} == {10}


def test_near_duplicates_never_straddle_a_split_even_after_distillation():
    state = create_state(torch.randn(80, 6).repeat(4, 1) + 1e-3 * torch.randn(320, 6))
    assert_splits_are_disjoint(state.splits, 0.1)
    assert "near-duplicates of 80" in state.notes[0]
    stages = [PruningStage(PruningConfig(flops=0.3)), DistillationStage(DistillationConfig(epochs=1))]
    final_splits = run_pipeline(stages, state).splits
    assert_splits_are_disjoint(final_splits, 0.1)
    assert final_splits.sample_count == 320
    # The rows that decide on the distilled weights, and the test rows, were not used for pruning.
    assert set(final_splits.get_group_ids(final_splits.validation | final_splits.test)) == set(
        state.splits.get_group_ids(state.splits.test)
    )


def test_dominant_duplicate_group_is_fitted_and_not_held_out():
    for _ in range(8):
        splits = create_state(torch.cat([torch.randn(40, 6), torch.ones(200, 6)])[torch.randperm(240)]).splits
        assert len(get_rows(splits.train)) > 200


def test_too_few_distinct_samples_raise():
    with pytest.raises(unalike.InputError, match="500 samples are duplicates or near-duplicates of 10"):
        unalike.shrink(build_classifier(), torch.randn(10, 6).repeat(50, 1))


@pytest.mark.parametrize("distill", [False, 2])
def test_test_rows_affect_the_reported_change_and_not_the_student(distill):
    model, rows = build_classifier(), torch.randn(400, 6)
    stages = [PruningStage(PruningConfig()), DistillationStage(DistillationConfig(epochs=distill))]
    expected = run_pipeline(stages, create_state(rows, model=model))
    test_rows, state = get_rows(expected.splits.test), create_state(rows, model=model)
    for batch in state.splits.test.values():
        batch.args[0][(batch.args[0][:, None] == test_rows).all(2).any(1)] *= 5
    actual = run_pipeline(stages, state)
    torch.testing.assert_close(actual.student.state_dict(), expected.student.state_dict(), atol=0, rtol=0)
    assert actual.evaluation.loss > 0.02 > expected.evaluation.loss
    total_variation = (model(test_rows) - expected.student(test_rows)).abs().sum(1).mean() / 2
    assert expected.evaluation.loss == pytest.approx(total_variation.item(), rel=1e-4)
    assert expected.reports[0].change == pytest.approx(expected.evaluation.loss, rel=0.5 if distill else 0)


def test_validation_rows_are_fitted_only_after_they_have_selected_the_size(monkeypatch):
    include_validation_flags, reconstruct_layers = [], pruning_stage.reconstruct_layers

    def record_flag(*arguments):
        include_validation_flags.append(arguments[-1])
        reconstruct_layers(*arguments)

    monkeypatch.setattr(pruning_stage, "reconstruct_layers", record_flag)
    report = PruningStage(PruningConfig()).run(create_state(torch.randn(400, 6))).get_report(PruningReport)
    assert include_validation_flags == [*[False] * len(report.measured_losses), True]
    assert report.measured_losses[report.plan_index] < report.selection_losses[report.plan_index] <= 0.02


@pytest.mark.parametrize(("cross_fitting_flops", "expected_count"), [(2e11, 68), (0, 20)])
def test_few_rows_are_cross_fitted_within_the_cost_limit(cross_fitting_flops, expected_count):
    state = create_state(torch.randn(80, 6), ResourceLimits(cross_fitting_flops=cross_fitting_flops))
    final_state = run_pipeline([PruningStage(PruningConfig(flops=0.5))], state)
    group_ids = final_state.evaluation.divergence.group_ids
    assert len(group_ids) == len(set(group_ids)) == expected_count
    assert not np.isin(group_ids, state.splits.get_group_ids(state.splits.validation)).any()
    assert any("two more fits" in note for note in final_state.notes) == bool(cross_fitting_flops)
