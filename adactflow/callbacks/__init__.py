"""Callbacks that give any LightningModule learnable activations, under any Trainer."""
