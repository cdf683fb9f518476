"""Metrics that compare a student with its teacher in the terms of the model's task."""
