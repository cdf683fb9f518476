"""Declare the jobs, claims and baselines of each experiment."""
