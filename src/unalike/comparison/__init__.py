"""The `compare` and `compare_runs` jobs, which test whether feature diversity improves a model."""
