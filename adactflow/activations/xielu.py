"""xIELU: a quadratic for positive inputs, and the integral of ELU for the others."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adactflow.activations.fixed_functions import is_transformers_xielu
from adactflow.activations.state import ConstructorArgsMixin
from adactflow.errors import UsageError
from adactflow.ops.elementwise.decorator import compile_elementwise


class XIELU(ConstructorArgsMixin):
    """The xIELU of Huang and Schlag, with one pair of parameters for all the channels.

    It is `alpha_p * x^2 + beta * x` for x > 0, and `alpha_n * (exp(x) - 1 - x) + beta * x`
    otherwise. The parameters hold the inverse softplus of `alpha_p` and of `alpha_n - beta`.

    Args:
        alpha_p: The initial coefficient for positive inputs. It must be positive.
        alpha_n: The initial coefficient for the other inputs. It must exceed `beta`.
        beta: The fixed slope at 0.

    Example:
        >>> y = adactflow.XIELU()(torch.randn(32, 8))
    """

    free_arguments = ("alpha_p", "alpha_n")  # They are only initial values.

    def __init__(self, alpha_p: float = 0.8, alpha_n: float = 0.8, beta: float = 0.5) -> None:
        super().__init__()
        if not 0 < alpha_p < math.inf:
            raise UsageError(f"alpha_p must be positive and finite, got {alpha_p!r}.")
        if not -math.inf < beta < alpha_n < math.inf:
            raise UsageError(f"alpha_n must be finite and exceed beta={beta!r}, got {alpha_n!r}.")
        self.beta = beta
        # FSDP cannot shard a parameter without dimensions.
        self.raw_alpha_p = nn.Parameter(torch.tensor([_invert_softplus(alpha_p)]))
        self.raw_alpha_n = nn.Parameter(torch.tensor([_invert_softplus(alpha_n - beta)]))

    @staticmethod
    def arguments_to_match(function: Any, arguments: dict[str, Any]) -> dict[str, Any]:
        """Extend `arguments` so that `convert` keeps the coefficients of transformers' xIELU."""
        if arguments or not is_transformers_xielu(function):
            return arguments
        # When a converted model is loaded, the replaced module has uninitialized tensors.
        raw_values = torch.cat([function.alpha_p, function.alpha_n]).double().nan_to_num()
        alpha_p, alpha_n_excess = F.softplus(raw_values.clamp(-30, 1e6)).tolist()
        beta = function._beta_scalar
        return {"alpha_p": alpha_p, "alpha_n": beta + alpha_n_excess, "beta": beta}

    @property
    def alpha_p(self) -> Tensor:
        """The coefficient for positive inputs, as a scalar."""
        return F.softplus(self.raw_alpha_p).squeeze(0)

    @property
    def alpha_n(self) -> Tensor:
        """The coefficient for the other inputs, as a scalar."""
        return self.beta + F.softplus(self.raw_alpha_n).squeeze(0)

    @compile_elementwise
    def forward(self, x: Tensor) -> Tensor:
        z = x.to(torch.promote_types(x.dtype, torch.float32))
        positive, negative = z.relu(), z.clamp(max=0)
        y = self.alpha_p * (positive * positive) + self.alpha_n * (negative.expm1() - negative)
        return (y + self.beta * z).to(x.dtype)

    def extra_repr(self) -> str:
        return f"beta={self.beta}"


def _invert_softplus(value: float) -> float:
    return value + math.log(-math.expm1(-value))
