"""The training loop, with its schedules, losses, metrics and checkpoints."""
