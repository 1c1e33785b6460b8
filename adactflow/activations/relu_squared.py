"""Squared ReLU, a fixed activation of language models."""

from torch import Tensor, nn

from adactflow.ops.elementwise.decorator import compile_elementwise


class ReLUSquared(nn.Module):
    """The squared ReLU of So et al.: relu(x)^2. It has no parameters.

    Example:
        >>> y = adactflow.ReLUSquared()(torch.randn(32, 8))
    """

    def __init__(self) -> None:
        super().__init__()  # nn.Module's own signature would advertise *args and **kwargs.

    @compile_elementwise
    def forward(self, x: Tensor) -> Tensor:
        positive = x.relu()
        return positive * positive  # CUDA's autocast would compute `square` in float32.
