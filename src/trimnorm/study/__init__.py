"""A study file to trials to results."""
