import math

import pytest

from adactflow import UsageError
from adactflow.checkpoints import ModelConfig
from adactflow.checkpoints.monitoring import MonitoredMetric, infer_mode

NAMES_BY_MODE = {
    "min": ["val_loss", "dice_loss", "iou_error", "val/MSE", "ValLoss", "test_bits_per_byte"],
    "max": ["val_dice", "val/mIoU", "test_BinaryAUROC", "top1_acc", "acc5", "val_macro_f1", "f1-x"],
    None: ["score", "neg_mse", "negativeLoss", "one_minus_dice", "val_1-iou", "val_glossary"],
}


@pytest.mark.parametrize("mode", NAMES_BY_MODE)
def test_infer_mode_reads_the_words_of_the_name(mode):
    names = NAMES_BY_MODE[mode]
    assert {name: infer_mode(name) for name in names} == dict.fromkeys(names, mode)


def test_score_is_lower_for_a_better_metric():
    assert MonitoredMetric("val_auc").compute_score({"val_auc": 0.75}) == -0.75
    assert MonitoredMetric("val_auc", "min").compute_score({"val_auc": 0.75}) == 0.75
    assert MonitoredMetric("val_auc").compute_score({"val_auc": math.nan}) == math.inf
    with pytest.raises(UsageError, match="did you mean val_auc"):
        MonitoredMetric("val_auroc").compute_score({"val_auc": 0.75})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"monitor": "val_score"}, "set model.mode"),
        ({"monitor": "val_auc", "mode": "high"}, "Unknown model.mode"),
        ({"mode": "max"}, "model.monitor names no metric"),
    ],
)
def test_invalid_monitor_settings_raise_usage_error(settings, message):
    with pytest.raises(UsageError, match=message):
        ModelConfig(**settings).validate()
