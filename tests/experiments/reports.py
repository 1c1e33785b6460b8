"""Helpers that read a comparison's report."""

import re


def parse_table(text):
    """Return the rows of the Markdown table in `text`, by variant and then by header."""
    lines = [line for line in text.splitlines() if line.startswith("| ")]
    header, _, *rows = ([c.strip() for c in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines)
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}
