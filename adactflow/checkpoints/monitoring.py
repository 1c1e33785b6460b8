"""The logged metric that selects a run's best checkpoint, and its direction."""

import math
import re
from collections.abc import Mapping
from typing import Literal, SupportsFloat, cast

from adactflow.errors import UsageError, check_choice, make_unknown_choice_error

Mode = Literal["min", "max"]

# Patterns for one word of a metric's name. "min" comes first, since a Dice loss is a loss.
WORD_PATTERN_BY_MODE: dict[Mode, str] = {
    "min": (
        "loss|error|err|r?msl?e|mae|s?mape|nll|distance|deviance|pinball|perplexity|ppl|bits|"
        "wer|cer|fid|hausdorff"
    ),
    "max": (
        r"(accuracy|acc|precision|recall|m?ap|top)\d*|auc|auroc|auprc|dice|m?iou|jaccard|f1|r2|"
        "match|pck|pcp|psnr|ssim|bleu|reward"
    ),
}
# As in neg_mse, one_minus_dice and 1-iou.
NEGATION_PATTERN = r"(?i)(?<![a-z0-9])((neg|negative|minus|inv|inverse)(?![a-z])|1 ?-)"


def infer_mode(metric_name: str) -> Mode | None:
    """Return "max" for a name such as val_dice, "min" for one such as val/MSE, or else None."""
    # "mIoU" is one word and "BinaryAUROC" is two, so both readings are tried.
    separated_name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", " ", metric_name)
    words = re.findall(r"[a-z0-9]+", f"{metric_name} {separated_name}".lower())
    if re.search(NEGATION_PATTERN, separated_name):
        return None
    for mode, pattern in WORD_PATTERN_BY_MODE.items():
        if any(re.fullmatch(pattern, word) for word in words):
            return mode
    return None


class MonitoredMetric:
    """The settings `model.monitor` and `model.mode`. Without a `mode`, the name must imply one."""

    def __init__(self, name: str, mode: str | None = None) -> None:
        mode = mode or infer_mode(name)
        if mode is None:
            raise UsageError(
                f"model.monitor is {name!r}, which may improve in either direction; set "
                "model.mode to min or max."
            )
        check_choice("model.mode", mode, WORD_PATTERN_BY_MODE)
        self.name = name
        self.mode = cast(Mode, mode)

    def compute_score(self, logged_metrics: Mapping[str, SupportsFloat]) -> float:
        """Return the metric with the sign that makes lower better, or infinity if it is NaN."""
        if self.name not in logged_metrics:
            raise make_unknown_choice_error("model.monitor", self.name, logged_metrics)
        value = float(logged_metrics[self.name])
        if math.isnan(value):
            return math.inf
        return value if self.mode == "min" else -value
