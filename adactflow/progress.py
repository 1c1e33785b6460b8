"""Console messages, and a progress line for terminals, notebooks and log files."""

import contextlib
import contextvars
import logging
import sys
import time
from collections.abc import Iterator
from typing import Self

from tqdm import tqdm

INITIAL_DELAY_SECONDS = 1.0
REDRAW_INTERVAL_SECONDS = 0.2  # Between updates that overwrite the line.
APPEND_INTERVAL_SECONDS = 5.0  # Between updates that print a new line.

_prefix: contextvars.ContextVar[str | None] = contextvars.ContextVar("prefix", default="")


def print_message(text: str, end: str = "\n") -> None:
    """Print and flush `text`, escaping the characters that stdout cannot encode."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)


@contextlib.contextmanager
def use_progress_prefix(prefix: str | None) -> Iterator[None]:
    """Start progress lines with `prefix`. None hides them, in nested blocks too."""
    token = _prefix.set(None if _prefix.get() is None else prefix)
    try:
        yield
    finally:
        _prefix.reset(token)


def format_remaining_time(elapsed_seconds: float, completed_fraction: float) -> str:
    """Return the estimated remaining time as minutes:seconds."""
    if completed_fraction > 0:
        return tqdm.format_interval(elapsed_seconds * (1 - completed_fraction) / completed_fraction)
    return "?"


class ProgressLine:
    """A rate-limited status line. It prints nothing if the work ends before the first update."""

    def __init__(self) -> None:
        self.prefix = _prefix.get()
        self.start_time = time.monotonic()
        self._is_redrawn = not self.prefix and (sys.stdout.isatty() or "ipykernel" in sys.modules)
        self._printed_width = 0
        delay = APPEND_INTERVAL_SECONDS if self.prefix else INITIAL_DELAY_SECONDS
        self._next_update_time = self.start_time + delay

    @property
    def is_due(self) -> bool:
        return self.prefix is not None and time.monotonic() >= self._next_update_time

    def update(self, label: str, fraction: float) -> None:
        """Show the completed `fraction` and the remaining time, if an update is due."""
        if self.is_due:
            time_left = format_remaining_time(time.monotonic() - self.start_time, fraction)
            self.show(f"{label}: {fraction:.0%}, {time_left} left")

    def show(self, text: str) -> None:
        interval = REDRAW_INTERVAL_SECONDS if self._is_redrawn else APPEND_INTERVAL_SECONDS
        self._next_update_time = time.monotonic() + interval
        if self.prefix is None:
            return
        if self._is_redrawn:
            print_message(f"\r{text:<{self._printed_width}}", end="")
            self._printed_width = len(text)
        else:
            print_message(self.prefix + text)

    def close(self) -> None:
        """Erase the line if it is redrawn in place."""
        if self._printed_width:
            print_message(f"\r{'':<{self._printed_width}}\r", end="")
            self._printed_width = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextlib.contextmanager
def set_lightning_log_level(level: int) -> Iterator[None]:
    """Set the level of Lightning's loggers, and restore it on exit."""
    with contextlib.ExitStack() as on_exit:
        for logger in map(logging.getLogger, ("lightning.fabric", "lightning.pytorch")):
            on_exit.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        yield
