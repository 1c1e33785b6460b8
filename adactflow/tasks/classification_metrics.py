"""The classification metrics other than the loss."""

import warnings
from collections.abc import Callable

import torch
from sklearn.metrics import balanced_accuracy_score, f1_score
from torch import Tensor
from torchmetrics.functional.classification import binary_auroc, binary_average_precision

# The ranking metrics need the logits of every row in memory, and a sort per class.
MAX_RANKED_CLASS_COUNT = 100


def compute_single_label_metrics(
    targets: Tensor, predictions: Tensor, logits: Tensor | None
) -> dict[str, float]:
    """Score class indices. Each class is ranked against the rest, or only the rarer of two."""
    metrics = {"accuracy": (predictions == targets).double().mean().item()}
    # scikit-learn warns if a small split lacks a class, or has nearly as many classes as rows.
    with warnings.catch_warnings(action="ignore"):
        metrics["balanced_accuracy"] = float(balanced_accuracy_score(targets, predictions))
        metrics["macro_f1"] = float(f1_score(targets, predictions, average="macro"))
    if logits is None or logits.shape[1] > MAX_RANKED_CLASS_COUNT:
        return metrics
    classes = torch.arange(logits.shape[1])
    if len(classes) == 2:
        classes = classes[1:] if 2 * targets.sum() <= len(targets) else classes[:1]
    probabilities = logits.double().softmax(1)[:, classes]
    return metrics | compute_ranking_metrics(probabilities, targets[:, None] == classes)


def compute_multilabel_metrics(targets: Tensor, logits: Tensor) -> dict[str, float]:
    """Score boolean `targets` of shape (rows, labels)."""
    is_correct = (logits > 0) == targets
    # The rows with the value 1 and with the value 0, by label, and how many of them are correct.
    row_counts = torch.stack([targets, ~targets]).sum(1).double()
    correct_counts = torch.stack([is_correct & targets, is_correct & ~targets]).sum(1).double()
    f1_numerators = 2 * correct_counts[0]
    f1_denominators = f1_numerators + (~is_correct).sum(0)
    metrics = {
        "accuracy": is_correct.double().mean(),
        "exact_match": is_correct.all(1).double().mean(),
        "balanced_accuracy": (correct_counts / row_counts).nanmean(0).mean(),
        "macro_f1": (f1_numerators / f1_denominators.clamp_min(1)).mean(),
        "micro_f1": f1_numerators.sum() / f1_denominators.sum().clamp_min(1),
    }
    ranking_metrics = compute_ranking_metrics(logits.double().sigmoid(), targets)
    return {name: value.item() for name, value in metrics.items()} | ranking_metrics


def compute_ranking_metrics(scores: Tensor, is_positive: Tensor) -> dict[str, float]:
    """Average over the columns that have positive and negative rows. `scores` are in [0, 1]."""
    is_defined = is_positive.any(0) & ~is_positive.all(0)
    columns = list(zip(scores.T[is_defined], is_positive.T[is_defined].long(), strict=True))
    if not columns:
        return {}
    metrics: dict[str, Callable[..., Tensor]] = {
        "auc": binary_auroc,
        "average_precision": binary_average_precision,
    }
    return {
        name: torch.stack([metric(*c, validate_args=False) for c in columns]).mean().item()
        for name, metric in metrics.items()
    }
