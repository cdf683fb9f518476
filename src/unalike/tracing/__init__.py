"""Tracers that find a model's axis roles, coupled units, residual connections and data flow from a forward pass."""
