"""Infrastructure for long-running jobs: output directories, atomic writes, resumable tasks and tuning."""
