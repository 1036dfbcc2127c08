"""Judge a model's outputs as its user would."""
