"""The default optimizer for tables, which trains the `Committee` ensemble."""
