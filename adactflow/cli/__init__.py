"""The `adactflow` command."""
