"""The `inspect` job, which measures the redundancy and collapse of each layer of a model."""
