"""The learnable activations, one per file, with their base classes and calibration."""
