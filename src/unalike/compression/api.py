"""`shrink`, which validates its arguments, builds the stages and runs the compression pipeline."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from unalike.batching.eval_mode import use_eval_mode
from unalike.compression.config import DEFAULT_LIMITS, DistillationConfig, PruningConfig
from unalike.compression.distillation.stage import DistillationStage
from unalike.compression.evaluation.task_metrics.names import NameResolver
from unalike.compression.model_copies import create_teacher, finalize_student
from unalike.compression.pipeline import Stage, create_initial_state, run_pipeline
from unalike.compression.progress import show_progress
from unalike.compression.pruning.stage import PruningStage
from unalike.compression.report import Shrunk
from unalike.compression.sampling import open_data_stream
from unalike.compression.saving import create_save_context
from unalike.compression.summary import summarize_compression
from unalike.tracing.hook_points import unwrap_model


def _build_stages(
    flops: float | None, max_change: float | None, multiple: int, distill: bool | int, score: object, uniform: bool
) -> list[Stage]:
    pruning_config = PruningConfig(
        flops=flops, max_change=max_change, has_user_score=score is not None, multiple=multiple, uniform=uniform
    )
    return [PruningStage(pruning_config), DistillationStage(DistillationConfig(epochs=distill))]


def validate_arguments(
    flops: float | None, max_change: float | None, multiple: int, distill: bool | int, score: object
) -> None:
    """Raise `InputError` for invalid arguments of `shrink`. This requires neither the model nor the data."""
    for stage in _build_stages(flops, max_change, multiple, distill, score, uniform=False):
        stage.validate()


def shrink(
    model: nn.Module,
    data: Any,
    *,
    flops: float | None = None,
    max_change: float | None = None,
    score: Callable[[nn.Module], float] | None = None,
    distill: bool | int = True,
    uniform: bool = False,
    multiple: int = 8,
    kind: str | None = None,
    output: Callable[[Any], Any] | None = None,
    forward: Callable[[Any, Any], Any] | None = None,
    labels: Callable[[Any], Any] | None = None,
    tokenizer: Any = None,
    class_names: Sequence[str] | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Shrunk:
    """Compress a model by pruning the units, channels and attention heads that are redundant on calibration data.

    A unit is pruned if the remaining units of its layer predict it. The later layers are then reconstructed by least
    squares, and the pruned model is optionally distilled from the original. No labels are required. The change in the
    model's output is measured on held-out samples that were used neither for fitting nor for selection.

    Args:
        model: The model to compress. It is not modified.
        data: A few hundred calibration samples from the deployment distribution, in any form that `inspect` accepts.
        flops: The maximum fraction of the model's total FLOPs to keep.
        max_change: The maximum change in the output, as an alternative to `flops`. The default is 0.02. For class
            scores, the change is the mean total variation distance between the two softmax distributions. For
            independent labels, it is the mean difference in probability. For values, it is the fraction of variance
            unexplained. The output and the column that changed most count.
        score: A function `score(model)` that returns your own metric, where higher is better. `max_change` then
            limits the decrease in that metric.
        distill: Whether to train the pruned model on the original's outputs. The trained weights are kept only if
            they lower the change. True trains for up to 2 epochs if there are at least 1,000 samples or tokens to fit.
            An integer sets the epoch count.
        uniform: Whether to allow only widths that a Transformers config can express, so that `from_pretrained` loads
            the saved model.
        multiple: The number of which pruned widths are multiples, since aligned widths run faster. Head counts are
            not rounded.
        kind: The output type: "scores" (logits), "probabilities", "multi_label", "values" or "embedding". By default
            it is inferred from the model and the labels. Without evidence, `max_change` holds for all types.
        output: A function `output(result)` that selects the tensors to preserve from the model's return value. The
            default is every tensor except losses, caches and hidden states.
        forward: A function `forward(model, batch)` that runs the model, for batches that do not match its signature.
        labels: A function `labels(batch)` that returns the labels. They identify the output type and give the accuracy.
        tokenizer: An object whose `decode(token_ids)` returns text, for a language model's tokens and generations in
            the report. The default is the model's `tokenizer` attribute. A Transformers tokenizer is also saved.
        class_names: The name of each class or column of the output, in order. They appear in the report and map string
            labels to classes. The default is the model's `config.id2label`, or timm's label names.
        seed: The seed of the calibration splits and of all other random draws.
        progress: Whether to show progress: a bar in a terminal or a notebook, and otherwise lines on standard error.

    Returns:
        A `Shrunk` whose `model` is the compressed module. Printing it shows the verdict, the next step and the
        measurements.

    Example:
        >>> _ = torch.manual_seed(0)
        >>> model = nn.Sequential(nn.Linear(4, 512), nn.ReLU(), nn.Linear(512, 3))
        >>> result = shrink(model, torch.randn(1000, 4))
        >>> result.model[0].out_features < 100, result.change <= 0.02
        (True, True)
    """
    validate_arguments(flops, max_change, multiple, distill, score)
    stages = _build_stages(flops, max_change, multiple, distill, score, uniform)
    model = unwrap_model(model)
    with (
        torch.inference_mode(False),
        use_eval_mode(teacher := create_teacher(model)),
        show_progress(progress) as report_progress,
    ):
        state = create_initial_state(
            teacher,
            open_data_stream(data, teacher, forward, labels, DEFAULT_LIMITS, seed),
            report_progress,
            select_output=output,
            output_kind=kind,
            score=score,
            seed=seed,
            limits=DEFAULT_LIMITS,
        )
        names = NameResolver(model, tokenizer, () if class_names is None else list(class_names))
        names.validate(state.evaluator.output_reader.specs)
        result = summarize_compression(run_pipeline(stages, state), names)
    finalize_student(result.model, model)
    result.save_context = create_save_context(model, state.example, output, tokenizer)
    return result
