"""The plugin registry, and the optional attributes that a plugin may declare."""
