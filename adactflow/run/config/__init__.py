"""Merge config files, mappings and flags into one typed `RunConfig`."""
