"""The FLOP target, the unpruned layers, the head counts, the latency interval and the progress lines."""

import re
import time
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn

import unalike
from unalike.batching.batch import Batch
from unalike.compression import profiling, progress


@pytest.fixture(autouse=True)
def set_seed_and_shorten_timing(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(profiling, "_MIN_TIMING_SECONDS", 0.0)
    monkeypatch.setattr(profiling, "_MAX_TIMING_SECONDS", 0.0)


class RecurrentClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(8, 16, batch_first=True)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.frozen = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 16))
        self.head = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
        self.unused = nn.Linear(16, 16)

    def forward(self, x):
        x = self.gru(x)[0]
        x = self.attention(x, x, x)[0].mean(1)
        return self.head(self.frozen(x).detach().cumsum(1))


def build_llama(**sizes):
    transformers = pytest.importorskip("transformers")
    defaults = {"hidden_size": 36, "intermediate_size": 16, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=2, **defaults | sizes)
    return transformers.LlamaForCausalLM(config).eval(), {"input_ids": torch.randint(32, (64, 8))}


def test_stated_minimum_is_reachable_and_unpruned_layers_have_their_fractions():
    model, x = RecurrentClassifier(), torch.randn(64, 5, 8)
    gru_macs, attention_macs = 5 * 3 * 16 * (8 + 16), 5 * (4 * 16 * 16 + 2 * 5 * 16)
    total_macs = gru_macs + attention_macs + 2 * 16 * 64 + 20 * 64
    with pytest.raises(unalike.InputError, match=r"'attention' is not pruned.*recurrent.*With multiple=1") as error:
        unalike.shrink(model, x, flops=0.5)
    minimum = float(re.search(r"the minimum is ([\d.]+),", str(error.value))[1])
    result = unalike.shrink(model, x, flops=minimum, distill=False)
    assert result.flops_kept == pytest.approx(1 - 20 * 56 / total_macs)
    assert 0 <= minimum - result.flops_kept < 0.001
    fractions = result.left_alone_costs.flops_fraction
    assert fractions[["gru", "attention"]].tolist() == pytest.approx(
        [gru_macs / total_macs, attention_macs / total_macs]
    )
    assert set(result.left_alone) == set(fractions.index) == {"gru", "attention", "frozen.0", "frozen.2", "unused"}
    assert "no gradient" in result.left_alone["frozen.0"]
    assert "did not run" in result.left_alone["unused"]


def test_flops_target_is_not_overshot():
    model = nn.Sequential(nn.Linear(8, 512), nn.ReLU(), nn.Linear(512, 4))
    assert unalike.shrink(model, torch.randn(64, 8), flops=0.9, distill=False).model[0].out_features == 456


def test_grouped_query_model_reports_query_heads_and_generates_with_a_static_cache(tmp_path):
    model, data = build_llama(tie_word_embeddings=True)
    result = unalike.shrink(model, data, flops=0.6, distill=False)
    heads = result.table[result.table.kind == "heads"]
    assert heads.before.tolist() == [9, 9]
    assert heads.after.tolist() == [layer.self_attn.q_proj.out_features // 4 for layer in result.model.model.layers]
    assert heads.after.min() < 9
    assert "residual width" in result.left_alone["model.layers.0.mlp.down_proj"]
    assert "tied" in result.left_alone["lm_head"]
    result.save(tmp_path / "small")
    prompt, options = data["input_ids"][:1], {"max_new_tokens": 3, "do_sample": False}
    expected = result.model.generate(prompt, **options)
    for student in (deepcopy(result.model), unalike.load(tmp_path / "small").network):
        actual = student.generate(prompt, cache_implementation="static", prefill_chunk_size=4, **options)
        assert torch.equal(actual, expected)


def test_uniform_head_count_is_valid_for_the_config():
    model, data = build_llama(hidden_size=32, num_attention_heads=8, num_key_value_heads=4, intermediate_size=8)
    config = unalike.shrink(model, data, flops=0.75, uniform=True, distill=False).model.config
    assert type(config).from_dict(config.to_dict()).num_attention_heads == 4  # 6 heads do not divide the hidden size.


def test_uniform_pruning_skips_a_config_field_without_gradients():
    model, data = build_llama()
    model.model.layers[0].mlp.register_forward_hook(lambda _module, _args, output: output.detach())
    result = unalike.shrink(model, data, flops=0.9, uniform=True, distill=False)
    assert result.model.config.intermediate_size == 16
    assert result.flops_kept <= 0.9
    assert "the config ties its width" in result.left_alone["model.layers.1.mlp.up_proj"]


@pytest.mark.parametrize(("student_seconds", "max_run_count"), [(0.005, 110), (2.0, 3)])
def test_speedup_interval_covers_the_true_ratio_in_bounded_time(monkeypatch, student_seconds, max_run_count):
    rng, clock = np.random.default_rng(0), [0.0]

    def advance_clock(model, _):
        clock[0] += student_seconds * model.out_features * rng.lognormal(0, 0.2)

    monkeypatch.undo()
    monkeypatch.setattr(profiling, "perf_counter", lambda: clock[0])
    teacher, student, batch = nn.Linear(1, 2), nn.Linear(1, 1), Batch((None,), forward=advance_clock)
    comparisons = [profiling.compare_latencies(teacher, student, batch) for _ in range(100)]
    assert np.mean([lower <= 2 <= upper for lower, upper in (item.speedup_interval for item in comparisons)]) >= 0.88
    assert max(item.run_count for item in comparisons) <= max_run_count
    assert all(item.quartiles[1][0] < item.medians[1] < item.quartiles[1][1] for item in comparisons)


def test_piped_progress_is_printed_only_after_the_delay(monkeypatch, capsys):
    with progress.show_progress(True) as report_progress:
        report_progress("Ranking", 1, 4)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(progress, "_FIRST_LINE_SECONDS", 0.1)
    output, deadline = "", time.monotonic() + 10
    with progress.show_progress(True) as report_progress:
        report_progress("Ranking", 1, 4)
        while "\n" not in output and time.monotonic() < deadline:
            time.sleep(0.02)
            output += capsys.readouterr().err
    assert re.fullmatch(r"\[0:00:\d\d\] Ranking 1/4\n", output)
