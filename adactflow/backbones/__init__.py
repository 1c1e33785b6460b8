"""The built-in networks. Each is built with fixed activations, which the trainer converts."""
