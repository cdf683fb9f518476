"""The metrics, plots and error messages of `inspect`."""

from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import unalike
from tests import references
from tests.regularization.helpers import SmallClassifier, count_hooks, create_batch
from unalike import functional


def inject_dead_and_duplicate_units(layer):
    with torch.no_grad():
        layer.weight[2], layer.bias[2] = 0, 0.7
        layer.bias[9] = -100
        for duplicate_index, scale in ((5, 1), (11, 3)):
            layer.weight[duplicate_index], layer.bias[duplicate_index] = scale * layer.weight[0], scale * layer.bias[0]
    return nn.Sequential(layer, nn.ReLU(inplace=True))


@pytest.mark.parametrize("is_feature_map", [False, True])
def test_injected_dead_and_duplicate_units_are_detected_exactly(is_feature_map, device):
    model = inject_dead_and_duplicate_units(nn.Conv2d(6, 12, 1) if is_feature_map else nn.Linear(6, 12)).to(device)
    inspection = unalike.inspect(model, torch.randn((40, 6, 9, 9) if is_feature_map else (400, 6)))
    assert (inspection.layers["0"].dead, inspection.layers["1"].dead) == ([2], [2, 9])
    assert inspection.layers["1"].duplicates == [[0, 5, 11]]
    assert inspection.table.loc["1", ["units", "dead_units", "duplicate_units"]].tolist() == [12, 2, 2]
    assert "2 of its 12 units are constant" in inspection.findings["1"]


@pytest.mark.parametrize("inplace", [False, True])
def test_units_after_a_functional_activation_are_measured(inplace):
    class FunctionalReluClassifier(SmallClassifier):
        def forward(self, x):
            return self.head(nn.functional.relu(self.first(x), inplace))

    model = FunctionalReluClassifier()
    inject_dead_and_duplicate_units(model.first)
    inspection = unalike.inspect(model, pd.DataFrame(torch.randn(200, 6).numpy()))
    assert list(inspection.layers) == ["first", "head (input)", "head"]
    assert inspection.layers["head (input)"].dead == [2, 9]


def test_time_first_layer_is_measured_when_batch_size_equals_sequence_length():
    class TimeFirstGru(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(2, 4)

        def forward(self, x):
            return self.rnn(x.transpose(0, 1))

    model, data = TimeFirstGru(), (torch.randn(60, 20, 2), torch.arange(60) % 2)
    pd.testing.assert_frame_equal(
        *(unalike.inspect(model, data, batch_size=batch_size).table for batch_size in (20, 30)), atol=1e-5
    )


def test_unit_active_at_one_position_is_not_dead():
    x = torch.zeros(4, 3, 30, 30)
    x[2, 1, 7, 21] = 1
    assert unalike.inspect(nn.Sequential(nn.ReLU()), x, positions=1).layers["0"].dead == [0, 2]


def test_metrics_match_their_definitions():
    features = (torch.randn(300, 7) @ torch.randn(7, 7) + 50).double()
    y = torch.arange(300) % 3
    features[:, 0] += y
    row = unalike.inspect(nn.Sequential(nn.ReLU()).double(), (features.float(), y)).table.loc["0"]
    singular_value_fractions = torch.linalg.svdvals(features) / torch.linalg.svdvals(features).sum()
    scaled_features = features / features.square().mean().sqrt()
    within_class_sum = sum(
        (features[y == class_index] - features[y == class_index].mean(0)).square().sum() for class_index in range(3)
    )
    spreads = (features[:, :, None] - features[:, None]).square().sum((1, 2))
    expected = {
        "effective_rank": (-(singular_value_fractions * singular_value_fractions.log()).sum()).exp(),
        "correlation": references.get_off_diagonal(features.T.corrcoef()).abs().mean(),
        "wld_similarity": references.wld_direct(scaled_features) / 42,
        "total_correlation": references.total_correlation(scaled_features),
        "diversity": spreads.mean() / 84,
        "d_min_sq": spreads.min() / 84,
        "theta_sq": spreads.sort().values[14] / 2,
        "rf": functional.rf_statistic(features, y),
        "within_class": within_class_sum / (features - features.mean(0)).square().sum(),
    }
    assert row[list(expected)].tolist() == pytest.approx([value.item() for value in expected.values()], rel=1e-4)
    assert row["ldm"] == pytest.approx(functional.ldm_probe(features, y).item(), abs=0.1)


def test_table_is_independent_of_batch_size_and_data_container():
    model = nn.Sequential(nn.Conv2d(2, 5, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(5, 3))
    x, y = torch.randn(150, 2, 9, 9), torch.arange(150) % 3
    expected = unalike.inspect(model, (x, y), max_rows=100).table
    assert expected.index.tolist() == ["0", "1", "2", "4"]
    for data, batch_size in [
        ((x, y), 1),
        ((x.numpy(), np.array([*"abc"])[y]), 149),
        (TensorDataset(x, y), 7),
        (DataLoader(TensorDataset(x, y), 33), 2),
    ]:
        pd.testing.assert_frame_equal(
            unalike.inspect(model, data, batch_size=batch_size, max_rows=100).table, expected, rtol=1e-4, atol=1e-6
        )


def test_padding_positions_are_excluded():
    class TokenClassifier(SmallClassifier):
        def forward(self, x, attention_mask):
            return super().forward(x)

    model, x = TokenClassifier(), torch.randn(20, 30, 6)
    mask = (torch.arange(30) < 20).expand(20, -1)
    tables = [
        unalike.inspect(model, {"x": x[:, :length], "attention_mask": mask[:, :length]}).table for length in (20, 30)
    ]
    pd.testing.assert_frame_equal(*tables, rtol=1e-5)


def test_inspect_preserves_model_state_and_rng_state():
    class CallCountingSequential(nn.Sequential):
        def forward(self, x):
            self.call_count += 1
            return super().forward(x)

    model = CallCountingSequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Dropout().eval())
    model.register_buffer("call_count", torch.zeros(()))
    initial_state_dict, rng_state = deepcopy(model.state_dict()), torch.get_rng_state()
    unalike.inspect(model, DataLoader(TensorDataset(*create_batch()), 5))
    assert [module.training for module in model.modules()] == [True, True, True, False]
    assert all(torch.equal(initial_state_dict[name], value) for name, value in model.state_dict().items())
    assert torch.equal(rng_state, torch.get_rng_state())
    assert count_hooks(model) == 0


def test_findings_report_collapse_and_nan():
    model = nn.Sequential(nn.Linear(2, 64), nn.Linear(64, 2))
    model[1].bias.data[0] = torch.nan
    findings = unalike.inspect(model, torch.randn(200, 2)).findings
    assert "collapsed" in findings["0"]
    assert "NaN" in findings["1"]


def test_shared_module_has_one_row_per_call():
    activation = nn.Tanh()
    table = unalike.inspect(nn.Sequential(activation, nn.Linear(6, 2), activation), create_batch()[0], activation).table
    assert table["units"].to_dict() == {"0": 6, "0#2": 2}


def test_tracker_plots_and_html_reports_handle_markup_in_layer_names(tmp_path):
    model = nn.Sequential()
    model.add_module("<b>$x^$", inject_dead_and_duplicate_units(nn.Linear(6, 12)))
    tracker = unalike.Tracker(model, create_batch())
    initial_inspection = tracker.record()
    model[0][0].weight.data.zero_()
    final_inspection = tracker.record(10)
    assert tracker.table["dead_units"].tolist() == [1, 2, 12, 12]
    assert len(tracker.plot().axes) == 3
    assert len(initial_inspection.plot_similarity("wld").axes[0].images) == 1
    assert len(initial_inspection.plot_spectra().axes[0].lines) == 2
    assert len(initial_inspection.plot_embedding().axes[0].collections[0].get_offsets()) == 24
    comparison = unalike.SideBySide({"before": initial_inspection, "after": final_inspection})
    assert comparison.table["dead_units"].tolist() == [1, 12, 2, 12]
    for result in (initial_inspection, comparison):
        result.to_html(tmp_path / "page.html")
        for html in ((tmp_path / "page.html").read_text(), result._repr_html_()):
            assert "&lt;b&gt;" in html
            assert "<b>" not in html


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((create_batch(), "frist"), "Did you mean 'first'"),
        (([],), "at least 2 samples"),
        (("x.csv",), "data must be"),
        ((create_batch(), "unused"), "never called"),
    ],
)
def test_invalid_model_arguments_raise_input_error(arguments, message):
    model = SmallClassifier()
    model.unused = nn.ReLU()
    with pytest.raises(unalike.InputError, match=message):
        unalike.inspect(model, *arguments)
