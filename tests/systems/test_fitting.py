"""Test `fit` and `fit_together`."""

from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import unalike
from unalike import InputError, functional, penalties
from unalike.systems import Classifier, Jitter, Schedule, dense_autoencoder, fit, fit_together, pooled_cnn
from unalike.training import checkpoints

SINGLE_STEP_SCHEDULE = Schedule(1, 64, 1.0, 0.0, "sgd", momentum=0.0, drops=())


def create_classifier():
    return Classifier(nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Dropout(0.0), nn.Linear(8, 3)))


def compute_sgd_update(system, loss):
    gradients = torch.autograd.grad(loss, list(system.parameters()))
    return [parameter - gradient for parameter, gradient in zip(system.parameters(), gradients, strict=True)]


def test_weight_adds_the_penalty_to_the_loss(device):
    system, x, y = (
        create_classifier().to(device),
        torch.randn(30, 5, device=device),
        torch.arange(30, device=device) % 3,
    )
    features = system.network[:2](x)
    expected = compute_sgd_update(system, nn.functional.cross_entropy(system(x), y) + 0.2 * functional.ldm(features, y))
    fit(system, x, y, penalty="ldm", weight=0.2, schedule=SINGLE_STEP_SCHEDULE)
    torch.testing.assert_close(list(system.parameters()), expected)


def test_penalty_without_weight_is_attached_and_then_removed():
    system, x, y = create_classifier(), torch.randn(30, 5), torch.arange(30) % 3
    reference_system = deepcopy(system)
    unalike.attach(reference_system, penalty="decov", strength=0.7)
    fit(system, x, y, penalty="decov", strength=0.7, schedule=SINGLE_STEP_SCHEDULE)
    torch.testing.assert_close(
        list(system.parameters()), compute_sgd_update(reference_system, reference_system.loss(x, y))
    )
    assert unalike.attachments(system) == []


def test_weight_penalty_is_summed_over_all_layers():
    system, x, y = create_classifier(), torch.randn(30, 5), torch.arange(30) % 3
    term = sum(functional.weight_cosine(system.network[i].weight) for i in (0, 3))
    expected = compute_sgd_update(system, system.loss(x, y) + 0.1 * term)
    fit(system, x, y, penalty=penalties.WeightCosine(), weight=0.1, schedule=SINGLE_STEP_SCHEDULE)
    torch.testing.assert_close(list(system.parameters()), expected)


def test_codebook_penalty_decorrelates_the_codewords():
    x, y = torch.rand(32, 1, 8, 8), torch.arange(32) % 2
    baseline_system = pooled_cnn(1, 2, filters=8, codewords=4, trunk=[4])
    penalized_system = deepcopy(baseline_system)
    fit(baseline_system, x, y, schedule=Schedule(20, 16, 0.01))
    fit(penalized_system, x, y, schedule=Schedule(20, 16, 0.01), penalty=penalties.CodebookCorrelation(), weight=1.0)
    assert penalized_system.network.pool.penalty() < 0.2 * baseline_system.network.pool.penalty()


@pytest.mark.parametrize("options", [{}, {"penalty": "wld-logdet"}, {"penalty": "decov", "weight": 0.5}])
def test_stacked_training_matches_separate_training(options):
    x, schedule = torch.rand(40, 6, dtype=torch.float64), Schedule(3, 10)
    stacked_systems = [dense_autoencoder(6, 3, [8]).double() for _ in range(3)]
    separate_systems = deepcopy(stacked_systems)
    fit_together(stacked_systems, x, seeds=[4, 5, 6], schedule=schedule, **options)
    for seed, system, reference_system in zip([4, 5, 6], separate_systems, stacked_systems, strict=True):
        fit(system, x, seed=seed, schedule=schedule, **options)
        torch.testing.assert_close(system.state_dict(), reference_system.state_dict())


def test_interrupted_run_resumes_from_its_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_SAVE_INTERVAL_SECONDS", -1)
    x, y, initial_system = torch.rand(40, 6), torch.arange(40) % 2, dense_autoencoder(6, 3, [8], noise=0.1)
    epoch_log = []

    def run_training(checkpoint, interrupt_epoch=None):
        def count_epoch(_):
            epoch_log.append(None)
            if len(epoch_log) == interrupt_epoch:
                raise KeyboardInterrupt
            return {}

        system, critics = deepcopy(initial_system), penalties.LDMCritics(2, [8])
        options = {"penalty": critics, "weight": 1.0, "track": count_epoch, "checkpoint": checkpoint}
        return fit(system, x, y, schedule=Schedule(5, 10), **options), system.state_dict()

    with pytest.raises(KeyboardInterrupt):
        run_training(str(tmp_path / "new/state.pt"), interrupt_epoch=3)
    history, weights = run_training(str(tmp_path / "new/state.pt"))
    assert len(epoch_log) == 3 + 3
    expected_history, expected_weights = run_training(None)
    assert history == expected_history
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
    x[0, 0] = 7
    with pytest.raises(InputError, match="no checkpoint of this data"):
        run_training(tmp_path / "new/state.pt")


def test_fit_accepts_mixed_dtypes_a_row_mask_and_a_label_column():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 4))).assign(flag=np.arange(60) % 2 == 1)
    system, y = create_classifier(), table[["flag"]].astype(int)
    fit(system, table, y["flag"], rows=np.arange(60) < 50, schedule=Schedule(30, 10, 0.05))
    assert system.accuracy(table, y) == 1


def test_frozen_trunk_in_eval_mode_keeps_its_running_statistics():
    trunk = nn.BatchNorm1d(5).requires_grad_(False).eval()
    fit(Classifier(nn.Sequential(trunk, nn.Linear(5, 2))), torch.rand(20, 5), torch.arange(20) % 2)
    assert trunk.running_mean.eq(0).all()


def test_stacking_systems_with_different_settings_raises():
    systems = [Classifier(nn.Sequential(nn.Flatten(), nn.Linear(4, 2)), augment=Jitter(shift)) for shift in (0, 1)]
    with pytest.raises(InputError, match="only in their weights"):
        fit_together(systems, torch.rand(9, 1, 2, 2), torch.arange(9) % 2)
    with pytest.raises(InputError, match="only in their weights"):
        fit_together([dense_autoencoder(3, 1, noise=noise) for noise in (0.0, 0.5)], torch.rand(9, 3))


def test_uint8_inputs_are_divided_by_255():
    pixels, uint8_system = np.random.default_rng(0).integers(256, size=(20, 6), dtype=np.uint8), dense_autoencoder(6, 2)
    float_system = deepcopy(uint8_system)
    assert fit(uint8_system, pixels).train_loss == pytest.approx(fit(float_system, pixels / 255).train_loss, rel=1e-3)


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (torch.full((9, 5), torch.nan), torch.zeros(9).long(), {}, "row 0 has NaN"),
        (torch.rand(9, 5), torch.zeros(8).long(), {}, "9 rows, but y has 8"),
        (torch.rand(9, 4), torch.zeros(9).long(), {}, r"does not accept rows of shape \(4,\)"),
        (torch.rand(9, 5), None, {}, "requires targets"),
        (torch.rand(9, 5), torch.arange(9), {}, "from 0 to 2"),
        (torch.rand(9, 5), list("abcdefghi"), {}, "rows of numbers"),
        (torch.rand(9, 5), torch.zeros(9).long(), {"weight": 0.1}, "requires penalty="),
        (
            torch.rand(9, 5),
            torch.zeros(9).long(),
            {"rows": [0, 1], "batches": np.zeros((1, 1, 2), int)},
            "cannot be combined with rows=",
        ),
        (torch.rand(9, 5), torch.zeros(9).long(), {"batches": np.full((1, 1, 2), 9)}, "batches must index rows"),
        (torch.rand(9, 5), torch.zeros(9).long(), {"rows": np.zeros(9, bool)}, "at least one"),
        (
            torch.rand(9, 5),
            torch.zeros(9).long(),
            {"penalty": penalties.CodebookCorrelation(), "weight": 1},
            "has none",
        ),
    ],
)
def test_invalid_arguments_raise_a_specific_error(x, y, options, message):
    with pytest.raises(InputError, match=message):
        fit(create_classifier(), x, y, **options)


def test_jitter_shifts_by_integer_offsets_and_flips():
    image = torch.zeros(200, 1, 9, 12)
    image[:, 0, 4, 2] = 1
    augmented_images = Jitter(shift=1)(image)
    assert augmented_images.flatten(1).amax(1).min() > 0.999
    peak_positions = {divmod(int(index), 12) for index in augmented_images.flatten(1).argmax(1)}
    assert peak_positions == {(row, column) for row in (3, 4, 5) for column in (1, 2, 3, 8, 9, 10)}


def test_label_smoothing_mixes_in_the_uniform_target():
    network, x, y = nn.Linear(4, 3), torch.randn(8, 4), torch.arange(8) % 3
    negative_log_probabilities = -network(x).log_softmax(1)
    expected = 0.8 * negative_log_probabilities[range(8), y].mean() + 0.2 * negative_log_probabilities.mean()
    assert torch.allclose(Classifier(network, label_smoothing=0.2).loss(x, y), expected)
    with pytest.raises(InputError, match="label_smoothing must be"):
        Classifier(network, label_smoothing=10)
