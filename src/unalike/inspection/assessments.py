"""The severity, explanation and remedy of each kind of finding, by the role of the layer."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["matters", "depends", "wasteful", "normal"]
#: The label of each severity, from the most severe to the least.
SEVERITY_LABELS: dict[Severity, str] = {
    "matters": "This is a problem",
    "depends": "This may be a problem",
    "wasteful": "This wastes compute",
    "normal": "This is expected",
}


@dataclass(frozen=True)
class Assessment:
    """The interpretation of a finding. `reason` is a clause that follows the label of `severity`."""

    severity: Severity
    reason: str
    remedy: str


NON_FINITE = Assessment(
    "matters",
    "no metric could be computed for the layer.",
    "Check the data for NaN, and check the model's precision and weights.",
)
CONSTANT_OUTPUT = Assessment(
    "matters",
    "the layer passes on no information about the input.",
    "Check the preprocessing, and check that the weights were loaded and that training did not diverge.",
)
LOW_RANK_EMBEDDINGS = Assessment(
    "matters",
    "retrieval and clustering can separate samples only along those directions.",
    "Check that the data is diverse. If it is, train with unalike.attach on the embedding layer.",
)
LOW_RANK_OUTPUT = Assessment(
    "depends",
    "low rank is expected in class logits, but is a defect in embeddings.",
    "If the outputs are embeddings, train with unalike.attach on this layer.",
)
EXPLAINED_BY_CLASSES = Assessment(
    "normal",
    "the between-class variance explains it.",
    "No action is required, unless samples of the same class must be distinguished.",
)
TASK_SPECIFIC_FEATURES = Assessment(
    "normal",
    "layers near the head retain little more information than the task requires.",
    "If you reuse these features for retrieval or another task, use an earlier layer or train with unalike.attach.",
)
RANK_TOO_LOW_FOR_CLASSES = Assessment(
    "matters",
    "the rank is probably too low to separate the classes.",
    "If the data covers all classes and accuracy is low, train with unalike.attach.",
)
OUTLIER_UNITS = Assessment(
    "normal",
    "outlier units dominate the variance, as in many transformers, and mask the other directions.",
    "If you quantize these activations or use them as embeddings, standardize them. Otherwise no action is required.",
)
LOW_RANK_BLOCK_OUTPUT = Assessment(
    "depends",
    "later blocks receive only this output. The cause is either homogeneous data or a block that loses information.",
    "Inspect on more diverse data. If the rank remains low and accuracy is low, train with unalike.attach on this "
    "layer.",
)
EXCESS_WIDTH = Assessment(
    "wasteful",
    "the layer is wider than this data requires, which does not by itself reduce accuracy.",
    "shrink prunes hidden units that the other units predict. If the model underfits, try unalike.attach.",
)
ANISOTROPIC_EMBEDDINGS = Assessment(
    "matters",
    "cosine similarity barely distinguishes the samples.",
    "Subtract the mean embedding before comparing samples, and inspect again.",
)
ANISOTROPIC_OUTPUT = Assessment(
    "depends",
    "class logits are unaffected, but cosine similarity barely distinguishes such embeddings.",
    "If the outputs are embeddings, subtract their mean before comparing samples.",
)
COMMON_OFFSET = Assessment(
    "normal",
    "the samples have a large common offset, which the next layer can subtract.",
    "If you use this layer as an embedding, subtract its mean. Otherwise no action is required.",
)
DEAD_UNITS = Assessment(
    "wasteful",
    "they carry no information on this data, although other data may activate them.",
    "If this data is representative of deployment, shrink prunes such hidden units.",
)
POSSIBLY_SPARSE_UNITS = Assessment(
    "depends",
    "the row count is too low to distinguish dead units from rarely active ones.",
    "Inspect at least several hundred samples.",
)
DUPLICATE_UNITS = Assessment(
    "wasteful",
    "one unit per group is sufficient on this data.",
    "shrink merges such hidden units, and unalike.attach decorrelates them during training.",
)
NEGLIGIBLE_COST = Assessment("normal", "the cost of these units is negligible.", "No action is required.")
REDUNDANT_COLUMNS = Assessment(
    "wasteful",
    "these columns add no information on this data.",
    "Drop them, and keep one column of each group of duplicates.",
)
