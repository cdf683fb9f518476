"""The type of an output, from the user's `kind`, the model's config and class, the last operation and the labels.

The spread of the values is never evidence. An output without evidence has every reading that its range allows.
"""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from unalike.batching.batch import Batch
from unalike.compression.evaluation.label_evidence import LabelType
from unalike.compression.evaluation.output_origins import OutputOrigin
from unalike.errors import InputError

Task = Literal[
    "classification",
    "multi_label",
    "token_classification",
    "language_modeling",
    "question_answering",
    "embedding",
    "reranking",
    "regression",
    "unknown",
]

#: The reading and the default task of each value that `kind=` accepts.
_READING_AND_TASK_BY_KIND: dict[str, tuple[str, Task]] = {
    "scores": ("softmax", "classification"),
    "probabilities": ("softmax", "classification"),
    "multi_label": ("sigmoid", "multi_label"),
    "values": ("values", "regression"),
    "embedding": ("embedding", "embedding"),
}
OUTPUT_KINDS = tuple(_READING_AND_TASK_BY_KIND)

#: The task of the logits of a Transformers model whose class name matches the pattern.
_TASKS_BY_CLASS_PATTERN: dict[str, Task] = {
    "For(CausalLM|MaskedLM|ConditionalGeneration|SpeechSeq2Seq)|LMHead": "language_modeling",
    "For(TokenClassification|AudioFrameClassification|SemanticSegmentation|CTC)": "token_classification",
    r"For(\w*Classification|MultipleChoice|NextSentencePrediction)": "classification",
}
_EMBEDDING_NAME_PATTERN = re.compile(r"(.*[._])?(embeds|embeddings?|last_hidden_state|hidden_states?|pooler_output)")
_TIMESTEP_NAME_PATTERN = re.compile(r"t|time|time_?steps?|sigmas?|noise_levels?")
_HIDDEN_LAYER_OPERATIONS = re.compile(
    r"relu6?|leaky_relu|[gs]?elu|silu|mish|hardswish|tanh|(layer|rms|batch|group)_norm|lstm|gru|rnn_\w+"
)
_VALUE_OPERATIONS = re.compile(r"relu6?|softplus|exp|abs|square|sqrt|tanh|hardtanh")
# A hidden layer's activations are taken for an embedding from this width on. A narrower one may be a regression head.
_MIN_EMBEDDING_WIDTH = 32
_MIN_VOCABULARY_SIZE = 16
_IMAGENET_CLASS_COUNT = 1000


class OutputType(NamedTuple):
    """The fields of `OutputSpec` that evidence determines."""

    kind: str
    task: Task
    readings: tuple[str, ...]
    evidence: str
    is_probability: bool


@dataclass(frozen=True)
class OutputEvidence:
    """One output of `model` on the batch `example`, with its origin and the type of the labels that describe it."""

    name: str
    tensor: Tensor
    origin: OutputOrigin
    label_type: LabelType | None
    model: nn.Module
    example: Batch

    @property
    def column_count(self) -> int:
        return self.tensor.shape[self.origin.axis] if self.tensor.ndim > 1 else 1

    @property
    def is_in_unit_interval(self) -> bool:
        return bool(((self.tensor >= 0) & (self.tensor <= 1 + self._tolerance)).all())

    @property
    def is_sigmoid(self) -> bool:
        """Whether each element is a probability of its own: a sigmoid's output, or a slice of a softmax's."""
        is_probability_operation = self.origin.operation in ("sigmoid", "special_expit", "softmax")
        return is_probability_operation and not self.is_distribution

    @property
    def is_distribution(self) -> bool:
        """Whether each row is non-negative and sums to 1, and the last operation is not a sigmoid."""
        return self.origin.operation != "sigmoid" and self.is_in_unit_interval and self._sums_to_one(self.tensor)

    @property
    def is_log_distribution(self) -> bool:
        return self.origin.operation in ("log_softmax", "log", "sub") and self._sums_to_one(self.tensor.exp())

    @property
    def has_unit_norm(self) -> bool:
        return self.origin.operation in ("normalize", "div", "truediv") and self._sums_to_one(self.tensor.square())

    @property
    def _tolerance(self) -> float:
        return max(1e-4, 4 * torch.finfo(self.tensor.dtype).eps)

    def _sums_to_one(self, values: Tensor) -> bool:
        return self.column_count > 1 and bool(
            ((values.float().sum(self.origin.axis) - 1).abs() < self._tolerance).all()
        )

    def create_type(
        self, kind: str, evidence: str, task: Task | None = None, readings: tuple[str, ...] | None = None
    ) -> OutputType:
        """Return the type `kind`, adapted to whether the model has already converted logits to probabilities."""
        reading, default_task = _READING_AND_TASK_BY_KIND.get(kind, ("", "unknown"))
        is_probability = kind == "probabilities" or (kind not in ("values", "embedding") and self.is_sigmoid)
        if reading == "softmax":
            is_probability = is_probability or (self.origin.has_probability_columns and self.is_distribution)
            if is_probability and self.column_count > 1 and not self.is_distribution:
                return self.create_type("multi_label", evidence)._replace(is_probability=True)
            kind = "probabilities" if is_probability else "scores"
            if self.tensor.numel() > len(self.tensor) * self.column_count:
                default_task = "token_classification"
        return OutputType(kind, task or default_task, readings or (reading,), evidence, is_probability)


def _infer_from_last_operation(output: OutputEvidence) -> OutputType | None:
    """Return the type if the output is a distribution or a unit vector by construction."""
    task: Task | None = "language_modeling" if _predicts_input_vocabulary(output) else None
    if output.origin.has_probability_columns and output.is_distribution:
        return output.create_type("probabilities", "it is the output of a softmax", task)
    if output.is_log_distribution:
        return output.create_type("scores", "it is the output of a log-softmax", task)
    return output.create_type("embedding", "it is normalized to unit length") if output.has_unit_norm else None


def _is_head_output(output: OutputEvidence) -> bool:
    return output.origin.module is not None and output.origin.key in ("logits", "output", "output_0")


def _infer_from_config(output: OutputEvidence) -> OutputType | None:
    problem_type = getattr(getattr(output.origin.module, "config", None), "problem_type", None)
    kinds = {"regression": "values", "multi_label_classification": "multi_label"}
    if problem_type in kinds and _is_head_output(output) and "For" in type(output.origin.module).__name__:
        return output.create_type(kinds[problem_type], f"the config's problem_type is {problem_type!r}")
    return None


def _infer_from_labels(output: OutputEvidence) -> OutputType | None:
    if output.label_type == "classes":
        class_type = _infer_from_model_class(output) or _infer_from_structure(output)
        task = class_type.task if class_type and class_type.task in ("language_modeling", "reranking") else None
        return output.create_type("scores", "the labels are its classes", task)
    if output.label_type == "multi_hot":
        return output.create_type("multi_label", "the labels have a 0 or a 1 for each column")
    return output.create_type("values", "the labels are real values") if output.label_type else None


def _infer_from_model_class(output: OutputEvidence) -> OutputType | None:
    module, key = output.origin.module, output.origin.key
    if module is None:
        return None
    class_names = " ".join(base.__name__ for base in type(module).__mro__)
    evidence = f"the model is a {type(module).__name__}"
    if key in ("start_logits", "end_logits"):
        return output.create_type("scores", evidence, "question_answering")
    if key.startswith("logits_per_"):
        return output.create_type("multi_label" if "Siglip" in class_names else "scores", evidence)
    if type(module).__module__.startswith("diffusers."):
        return output.create_type("values", evidence)
    if _EMBEDDING_NAME_PATTERN.fullmatch(key):
        return output.create_type("embedding", evidence)
    if not _is_head_output(output):
        return None
    if not hasattr(module, "config"):
        if getattr(module, "num_classes", None) == 0:
            return output.create_type("embedding", f"{evidence} without a classifier")
        # A head of another width was replaced by the user, for any task.
        class_count = getattr(module, "pretrained_cfg", {}).get("num_classes", _IMAGENET_CLASS_COUNT)
        is_classifier = output.tensor.ndim == 2 and output.column_count == class_count > 1
        return output.create_type("scores", evidence) if is_classifier and output.origin.operation != "relu" else None
    if output.column_count == 1:
        task: Task = "reranking" if "ForSequenceClassification" in class_names else "unknown"
        return output.create_type("unknown", f"{evidence} with one score", task, ("sigmoid", "values"))
    tasks = (task for pattern, task in _TASKS_BY_CLASS_PATTERN.items() if re.search(pattern, class_names))
    return next((output.create_type("scores", evidence, task) for task in tasks), None)


def _predicts_input_vocabulary(output: OutputEvidence) -> bool:
    """Return whether the output has one row for each input token and one column for each row of an embedding table."""
    return (
        output.tensor.ndim == 3
        and output.origin.axis == -1
        and output.column_count >= _MIN_VOCABULARY_SIZE
        and any(
            isinstance(array, Tensor) and not array.is_floating_point() and array.shape == output.tensor.shape[:2]
            for _, array in output.example.inputs
        )
        and any(
            isinstance(module, nn.Embedding) and module.num_embeddings == output.column_count != module.embedding_dim
            for module in output.model.modules()
        )
    )


def _infer_image_type(output: OutputEvidence) -> OutputType | None:
    """Return "values" for a diffusion model's prediction and for an RGB image."""
    tensor, inputs = output.tensor, output.example.inputs
    has_input_shape = any(getattr(array, "shape", None) == tensor.shape for _, array in inputs)
    if has_input_shape and any(_TIMESTEP_NAME_PATTERN.fullmatch(name) for name, _ in inputs):
        return output.create_type("values", "it has the shape of the input, and the model accepts a timestep")
    if tensor.ndim < 4 or output.origin.axis == -1 or output.column_count != 3 or "logits" in output.name:
        return None
    # Three channels straight from a convolution can also be a segmentation into three classes.
    readings = ("values", "softmax") if output.origin.operation == "convolution" else None
    return output.create_type("values", "it has the shape of an RGB image", readings=readings)


def _infer_from_structure(output: OutputEvidence) -> OutputType | None:
    operation = output.origin.operation
    if _EMBEDDING_NAME_PATTERN.fullmatch(output.name):
        return output.create_type("embedding", f"it is named {output.name!r}")
    if operation == "linear" and _predicts_input_vocabulary(output):
        return output.create_type("scores", "it has one column for each token of the vocabulary", "language_modeling")
    if image_type := _infer_image_type(output):
        return image_type
    if output.is_sigmoid:  # A sigmoid also bounds regression outputs, such as box coordinates.
        kind = "multi_label" if output.column_count > 1 and output.tensor.ndim == 2 else "unknown"
        return output.create_type(kind, f"it is taken from a {operation}", readings=("sigmoid", "values"))
    if _HIDDEN_LAYER_OPERATIONS.fullmatch(operation) and output.column_count >= _MIN_EMBEDDING_WIDTH:
        return output.create_type("embedding", f"it is the output of a hidden layer's {operation}")
    if _VALUE_OPERATIONS.fullmatch(operation):
        return output.create_type("values", f"its last operation is {operation}")
    if operation == "cat" and output.origin.has_probability_columns:
        return output.create_type("values", "it joins probabilities and other values", "unknown")
    return None


def _apply_user_kind(output: OutputEvidence, kind: str, inferred_type: OutputType) -> OutputType:
    """Return the type `kind`, with the inferred task if the inferred type has the same reading."""
    if kind == "probabilities" and not output.is_in_unit_interval:
        raise InputError(
            f"kind='probabilities' requires values from 0 to 1, but the output {output.name!r} ranges from "
            f"{float(output.tensor.min()):.3g} to {float(output.tensor.max()):.3g}. Pass kind='scores' for logits."
        )
    user_type = output.create_type(kind, "its type was specified")
    keeps_task = inferred_type.readings == user_type.readings or inferred_type.task == "reranking"
    return user_type._replace(task=inferred_type.task) if keeps_task and inferred_type.task != "unknown" else user_type


def infer_output_type(output: OutputEvidence, kind: str | None) -> OutputType:
    """Return the type of `output` from the strongest evidence, which is the user's `kind` unless that is None."""
    inferred_type = (
        _infer_from_last_operation(output)
        or _infer_from_config(output)
        or _infer_from_labels(output)
        or _infer_from_model_class(output)
        or _infer_from_structure(output)
    )
    if inferred_type is None:
        readings = ("softmax", "sigmoid", "values") if output.column_count > 1 else ("sigmoid", "values")
        inferred_type = output.create_type("unknown", "neither the model nor the labels show its type", None, readings)
    return inferred_type if kind is None else _apply_user_kind(output, kind, inferred_type)
