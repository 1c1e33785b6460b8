"""The shipped configs, installed as `adactflow.configs` so that `--config NAME` finds them."""
