"""Runs of a LightningModule that a user wrote."""
