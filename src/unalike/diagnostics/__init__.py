"""Redundancy metrics, computed from the moments of a layer's activations."""
