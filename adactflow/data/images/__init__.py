"""Find, decode and augment image files."""
