"""Resolve the model and data arguments of a command to a model, its processor and its input batches."""
