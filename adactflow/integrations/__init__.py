"""Code that depends on the classes of another library."""
