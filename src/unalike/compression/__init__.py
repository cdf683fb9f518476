"""Model compression: a pipeline of structured pruning, reconstruction and distillation."""
