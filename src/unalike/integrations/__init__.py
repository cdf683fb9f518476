"""Optional trainer callbacks that log the statistics of attachments and save their state in checkpoints."""
