"""Find the activations of a model by reading its source and tracing a forward pass."""
