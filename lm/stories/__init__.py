"""Language modelling: its recipes, training batches, scoring and generation."""
