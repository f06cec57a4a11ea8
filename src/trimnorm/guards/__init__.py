"""Guards against bad data: on the inputs of a model, and on the steps of its optimizer."""
