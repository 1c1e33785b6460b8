"""The optimizers of the AdAct paper and its baselines, with closed forms for `Bypass`."""
