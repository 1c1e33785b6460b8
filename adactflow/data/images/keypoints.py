"""Recognize keypoint targets by the names and the values of their columns."""

import re
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from adactflow.data.targets import normalize_column_name

COORDINATE_NAME_PATTERN = re.compile(r"(?:(.*?)[\W_]*([xy])|([xy])[\W_]*(.*))", re.IGNORECASE)
OPPOSITE_SIDES = {"l": "r", "r": "l", "left": "right", "right": "left"}
MIN_INSIDE_IMAGE_FRACTION = 0.8


def parse_joint_names(column_names: Sequence[str]) -> list[str]:
    """Return the joints if all columns are pairs like `nose_x, nose_y` or `x1, y1`, or else []."""
    coordinates = _parse_coordinate_names(column_names)
    joints = [joint for joint, _ in coordinates[::2]]
    is_paired = coordinates == [(joint, axis) for joint in joints for axis in "xy"]
    if not is_paired or len(coordinates) != len(column_names):
        return []
    return ["_".join(normalize_column_name(joint).replace("#", "").split()) for joint in joints]


def find_coordinate_order(column_names: Sequence[str]) -> list[int] | None:
    """Return an order of the columns in which each x is followed by its y, if one exists."""
    coordinates = _parse_coordinate_names(column_names)
    if len(coordinates) != len(column_names):
        return None
    joints = [joint for joint, _ in coordinates]
    sort_keys = [(joints.index(joint), axis) for joint, axis in coordinates]
    order = sorted(range(len(sort_keys)), key=sort_keys.__getitem__)
    return order if parse_joint_names([column_names[index] for index in order]) else None


def find_flip_indices(joints: Sequence[str]) -> list[int] | None:
    """Return each joint's index after a horizontal flip, or None if the names have no sides."""
    flipped = ["_".join(OPPOSITE_SIDES.get(w, w) for w in joint.split("_")) for joint in joints]
    if flipped == list(joints) or set(flipped) != set(joints):
        return None
    return [joints.index(joint) for joint in flipped]


def are_pixel_coordinates(points: NDArray[Any], image_sizes: NDArray[Any]) -> bool:
    """Return whether most `points` lie inside their images, and are not fractions from 0 to 1."""
    fractions = points.reshape(len(points), -1, 2) / image_sizes[:, None, ::-1]
    inside_fraction = ((fractions >= 0) & (fractions <= 1)).mean()
    return inside_fraction > MIN_INSIDE_IMAGE_FRACTION and fractions.max() * image_sizes.min() > 2


def _parse_coordinate_names(column_names: Sequence[str]) -> list[tuple[str, str]]:
    """Return (joint, axis) for each name that starts or ends with an axis."""
    matches = filter(None, map(COORDINATE_NAME_PATTERN.fullmatch, column_names))
    return [(match[1] or match[4] or "", (match[2] or match[3]).lower()) for match in matches]
