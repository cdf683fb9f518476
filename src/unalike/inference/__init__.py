"""Run a trained network with its preprocessing on new data."""
