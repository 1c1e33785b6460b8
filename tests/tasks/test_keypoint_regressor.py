import numpy as np
import pytest
import torch
from torch import nn

from adactflow.data.metadata import compute_description
from adactflow.tasks.regressor import KeypointRegressor, compute_pose_scores


def test_pose_scores_match_values_computed_by_hand():
    names = [f"{joint}_{axis}" for joint in ("l_shoulder", "r_hip", "r_knee") for axis in "xy"]
    # The torso is 100 pixels long, and the thigh 20.
    targets = torch.tensor([[0, 0, 0, 0.5, 0, 0.6, 100, 200]] * 2)
    errors = torch.tensor([[0.21, 0, 0.09, 0, 0, 0], [0, 0, 0.11, 0, 0, 0]])
    scores = compute_pose_scores(names, targets[:, :6] + errors, targets)
    means = {name: values.mean().item() for name, values in scores.items()}
    assert means == pytest.approx({"distance": 41 / 6, "pck": 5 / 6, "pcp": 0.5})


def test_loss_is_mean_standardized_distance():
    targets = np.array([[0.25] * 4 + [100, 200], [0.75] * 4 + [100, 200]])
    fields = {"target_names": ["x1", "y1", "x2", "y2"], "keypoints": True}
    description = compute_description(np.zeros((2, 1, 8, 8)), targets, None, **fields)
    task = KeypointRegressor(nn.Identity(), description=description)
    targets = torch.tensor(targets)
    outputs = (task.prepare_targets(targets).float() + torch.tensor([3, 4, 0, 0])).requires_grad_()
    loss = task.compute_loss(outputs, targets)
    loss.backward()
    assert loss.item() == pytest.approx(2.5)
    torch.testing.assert_close(outputs.grad, torch.tensor([[0.15, 0.2, 0, 0]] * 2))
