"""From a study file to its trials."""
