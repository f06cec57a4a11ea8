"""From a model with stock batch norms to the one that an arm trains."""
