import pytest
import torch

from adactflow.errors import UsageError
from adactflow.experiments.scheduling import count_cpu_jobs, select_gpus
from adactflow.run.config.schema import TrainerConfig


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0, 1, 2, 3]),
        ({"devices": 1}, [0]),
        ({"devices": [1, 3]}, [1, 3]),
        ({"devices": 3, "accelerator": "cpu"}, []),
    ],
)
def test_select_gpus_follows_trainer_devices(four_gpus, settings, expected):
    assert select_gpus(TrainerConfig(**settings)) == expected


def test_select_gpus_rejects_unavailable_index(four_gpus):
    with pytest.raises(UsageError, match=r"trainer.devices cannot be \[7\]"):
        select_gpus(TrainerConfig(devices=[7]))


def test_cpu_job_count_is_devices_or_thread_count(two_threads):
    assert count_cpu_jobs(TrainerConfig(devices=3)) == 3
    assert count_cpu_jobs(TrainerConfig()) == 2
