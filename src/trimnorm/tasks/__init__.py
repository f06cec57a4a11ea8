"""What a model is trained to do: its loss, its metrics and its evaluation."""
