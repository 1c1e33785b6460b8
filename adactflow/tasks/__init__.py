"""LightningModules that train any network under any Trainer."""
