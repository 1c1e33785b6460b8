"""Replace the activations of a model, fuse the replacements, and save them."""
