"""Migrations that open files stored by older releases."""
