"""Errors of the shared table code, whose hints depend on the interface that was called."""

import contextlib
from collections.abc import Iterator
from typing import Literal

from adactflow.errors import UsageError

TableOption = Literal["columns", "decimal", "sheet"]

HINT_TEMPLATES: dict[TableOption, str] = {
    "columns": "Alternatively, set the column's type in `{}`, such as 'category' or 'drop'.",
    "decimal": "Alternatively, set `{}` to '.' or ','.",
    "sheet": "Select one with `{}`.",
}


class TableError(UsageError):
    """Invalid table contents. Setting `option`, where the interface has it, avoids the error."""

    def __init__(self, message: str, option: TableOption | None = None) -> None:
        super().__init__(message)
        self.option = option


@contextlib.contextmanager
def suggest_options(*options: TableOption, prefix: str = "") -> Iterator[None]:
    """Append a hint to a `TableError` that one of `options` avoids.

    Args:
        *options: The options that the calling interface has.
        prefix: The text before an option's name in that interface, such as "data.".
    """
    try:
        yield
    except TableError as error:
        if error.option is None or error.option not in options:
            raise
        hint = HINT_TEMPLATES[error.option].format(prefix + error.option)
        raise UsageError(f"{error} {hint}") from error.__cause__
