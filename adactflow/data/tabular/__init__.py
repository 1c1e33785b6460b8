"""Tabular data, from files and data frames to feature matrices. `pipeline` joins the steps."""
