"""The stage protocol, the stage reports, and the edits that the state carries."""

from copy import deepcopy

import pytest
import torch
import transformers
from torch import nn

import unalike
from unalike.batching.iteration import iter_batches
from unalike.compression.config import DistillationConfig, PruningConfig
from unalike.compression.distillation.stage import DistillationStage
from unalike.compression.model_copies import create_teacher
from unalike.compression.pipeline import StageReport, create_initial_state, run_pipeline
from unalike.compression.pruning.stage import PruningStage
from unalike.serialization.edits import apply_edits, get_module_sizes


def build_mlp():
    return nn.Sequential(nn.Linear(6, 64), nn.ReLU(), nn.Linear(64, 3))


def create_state(model, data):
    teacher = create_teacher(model.eval())
    return create_initial_state(teacher, iter_batches(data, teacher, 64), lambda *_: None)


class RecordingStage:
    def __init__(self, name, calls):
        self.name, self.calls = name, calls

    def validate(self):
        self.calls.append(f"validate {self.name}")

    def run(self, state):
        self.calls.append(f"run {self.name}")
        return state.append_report(StageReport(self.name, "skipped", reason="it only records calls"))


def test_all_stages_are_validated_before_any_stage_runs():
    calls, initial_state = [], create_state(build_mlp(), torch.randn(64, 6))
    final_state = run_pipeline([RecordingStage("a", calls), RecordingStage("b", calls)], initial_state)
    assert calls == ["validate a", "validate b", "run a", "run b"]
    assert [report.name for report in final_state.reports] == ["a", "b"]
    assert not initial_state.reports


def test_batch_indices_are_unique_across_splits():
    splits = create_state(build_mlp(), torch.randn(300, 6)).splits
    batch_indices = [*splits.train, *splits.validation, *splits.test]
    assert batch_indices == list(range(len(batch_indices)))
    assert splits.train_and_validation.keys() == splits.train.keys() | splits.validation.keys()
    assert splits.sample_count == 300


def test_distillation_does_not_modify_the_models_of_its_input_state():
    state = run_pipeline([PruningStage(PruningConfig(flops=0.3))], create_state(build_mlp(), torch.randn(200, 6)))
    expected = deepcopy([state.teacher.state_dict(), state.student.state_dict()])
    DistillationStage(DistillationConfig(epochs=2)).run(state)
    torch.testing.assert_close([state.teacher.state_dict(), state.student.state_dict()], expected, atol=0, rtol=0)


@pytest.mark.parametrize("uniform", [False, True])
def test_edits_reproduce_the_student_architecture(uniform):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=50, **sizes))
    data = {"input_ids": torch.randint(50, (48, 10))}
    stage = PruningStage(PruningConfig(flops=0.7 if uniform else 0.4, uniform=uniform))
    state = run_pipeline([stage], create_state(model, data))
    replayed_model = deepcopy(state.teacher)
    apply_edits(replayed_model, state.edits)
    assert get_module_sizes(replayed_model) == get_module_sizes(state.student) != get_module_sizes(model)
    assert replayed_model.config.to_dict() == state.student.config.to_dict()
    assert (replayed_model.config.intermediate_size < 64) == uniform
    replayed_model.load_state_dict(state.student.state_dict())
    torch.testing.assert_close(replayed_model(**data).logits, state.student(**data).logits, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("sample_count", "dtype", "distill", "reason"),
    [
        (200, torch.float32, False, "distill=False was passed"),
        (200, torch.float32, True, "the default requires 1,000 output rows to train on, got 150"),
        (2000, torch.bfloat16, True, "the default requires float32 or float64 weights"),
    ],
)
def test_skipped_distillation_reports_the_reason(sample_count, dtype, distill, reason):
    result = unalike.shrink(build_mlp().to(dtype), torch.randn(sample_count, 6), flops=0.5, distill=distill)
    expected_record = {"stage": "distillation", "status": "skipped", "change": None, "reason": reason}
    assert result.to_dict()["stages"][1] == expected_record
    assert f"Distillation was skipped, because {reason}." in result.to_html()


def test_distillation_that_raises_the_loss_is_reverted():
    state = run_pipeline([PruningStage(PruningConfig(flops=0.5))], create_state(build_mlp(), torch.randn(200, 6)))
    final_state = DistillationStage(DistillationConfig(epochs=1, relative_learning_rate=10.0)).run(state)
    assert final_state.student is state.student
    assert final_state.reports[-1].status == "reverted"
    assert final_state.reports[-1].change > state.evaluation.divergence.change
