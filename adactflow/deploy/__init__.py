"""Use a checkpoint: predict, explain, and export programs that run without this package."""
