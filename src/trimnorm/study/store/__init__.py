"""A study's folder: what is in it, and how it is written."""
