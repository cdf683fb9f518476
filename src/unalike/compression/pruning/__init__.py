"""Structured pruning: unit groups, importance ranking, FLOP allocation and least-squares reconstruction."""
