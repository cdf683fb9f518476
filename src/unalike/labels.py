"""Constants for class labels."""

#: The label of a row that has no class. It equals the default `ignore_index` of torch's cross-entropy.
IGNORE_INDEX = -100
