"""Run the papers' experiments and evaluate their published claims."""
