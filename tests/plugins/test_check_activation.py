import pytest
import torch
from torch import nn

from adactflow import compile_elementwise
from adactflow.testing import check_activation


class ValidActivation(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return x * self.scale


class WrongShape(ValidActivation):
    def forward(self, x):
        return x.flatten(1)


class WrongDtype(ValidActivation):
    def forward(self, x):
        return x.float()


class WrongGradient(ValidActivation):
    def forward(self, x):
        return x * x.detach()


class UnsavedBuffer(ValidActivation):
    def __init__(self, channels):
        super().__init__(channels)
        self.register_buffer("shift", torch.rand(()), persistent=False)

    def forward(self, x):
        return x + self.shift


class DataDependentBranch(ValidActivation):
    def forward(self, x):
        return x if x.sum() > 1e9 else -x


class CompiledInPlace(ValidActivation):
    @compile_elementwise
    def forward(self, x):
        return x.add_(self.scale)


@pytest.mark.parametrize(
    ("factory", "check_name"),
    [
        (WrongShape, "shapes"),
        (WrongDtype, "dtypes"),
        (WrongGradient, "gradients"),
        (UnsavedBuffer, "saving"),
        (DataDependentBranch, "compilation"),
        (CompiledInPlace, "compile_elementwise"),
    ],
)
def test_invalid_activation_raises_error_that_names_failed_check(factory, check_name):
    with pytest.raises(AssertionError, match=f"The {check_name} check failed"):
        check_activation(factory)
