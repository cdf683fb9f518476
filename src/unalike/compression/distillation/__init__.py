"""Knowledge distillation of the teacher into the pruned student."""
