"""Exception types for invalid input, and helpers that validate arguments and format messages."""

import difflib
from collections.abc import Collection, Sequence

MAX_LISTED_ITEMS = 15


class UsageError(ValueError):
    """Invalid input. The command line prints only the message, which gives the cause and a fix."""


class Diverged(UsageError):
    """Training produced a non-finite value, or its loss exploded."""


class ConversionWarning(UserWarning):
    """A conversion is incomplete. The message lists the skipped activations and the reasons."""


class Interrupted(KeyboardInterrupt):
    """The user or a scheduler stopped a run. The message explains how to resume it."""


def make_unknown_choice_error(argument: str, value: object, choices: Collection[str]) -> UsageError:
    """Return the error for a `value` that is not in `choices`, suggesting the closest matches."""
    # If `choices` is too long to list, suggest the closest matches however dissimilar they are.
    cutoff = 0.6 if len(choices) <= MAX_LISTED_ITEMS else 0
    matches = difflib.get_close_matches(str(value), choices, n=3, cutoff=cutoff)
    if matches:
        return UsageError(f"Unknown {argument} {value!r}; did you mean {' or '.join(matches)}?")
    hint = f"choose from {', '.join(sorted(choices))}" if choices else "there are none"
    return UsageError(f"Unknown {argument} {value!r}; {hint}.")


def check_choice(argument: str, value: object, choices: Collection[str]) -> None:
    """Raise a `UsageError` that names `argument` unless `value` is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise make_unknown_choice_error(argument, value, choices)


def check_count(argument: str, value: object, minimum: int = 1) -> None:
    """Raise a `UsageError` that names `argument` unless `value` is an integer >= `minimum`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < minimum:
        raise UsageError(f"{argument} must be an integer of at least {minimum}, got {value!r}.")


def format_list(items: Sequence[str]) -> str:
    """Join the distinct `items` with commas, truncating after `MAX_LISTED_ITEMS`."""
    distinct_items = list(dict.fromkeys(items))
    text = ", ".join(distinct_items[:MAX_LISTED_ITEMS])
    omitted_count = len(distinct_items) - MAX_LISTED_ITEMS
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text
