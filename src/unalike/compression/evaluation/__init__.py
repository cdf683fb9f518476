"""Output types, and the divergence of a student from its teacher."""
