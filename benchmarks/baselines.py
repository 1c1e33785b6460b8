"""Other implementations of a learnable piecewise linear activation, for NCHW tensors."""

import torch
from torch import Tensor, nn

SPAN = 4.0  # the hinges cover [-SPAN, SPAN]
# Above this count, the implementations whose time is linear in the hinges take minutes.
MAX_HINGES_FOR_LINEAR_COST = 23


class LookupActivation(nn.Module):
    """Computes each input's segment among evenly spaced hinges, and interpolates in a table."""

    def __init__(self, channel_count: int, hinge_count: int) -> None:
        super().__init__()
        relu_values = torch.linspace(-SPAN, SPAN, hinge_count).relu()
        self.knot_values = nn.Parameter(relu_values.repeat(channel_count, 1))

    def forward(self, x: Tensor) -> Tensor:
        channel_count, hinge_count = self.knot_values.shape
        position = (x.float() + SPAN) * ((hinge_count - 1) / (2 * SPAN))
        segment = position.detach().floor().clamp(0, hinge_count - 2)
        channel_offsets = hinge_count * torch.arange(channel_count, device=x.device)
        index = segment.long() + channel_offsets[:, None, None]
        values = self.knot_values.flatten()
        return torch.lerp(values[index], values[index + 1], position - segment).to(x.dtype)


class RampActivation(nn.Module):
    """Sums one clamped ramp for each segment."""

    def __init__(self, channel_count: int, hinge_count: int) -> None:
        super().__init__()
        self.slopes = nn.Parameter(torch.rand(hinge_count - 1, channel_count, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        segment_width = 2 * SPAN / len(self.slopes)
        y = torch.zeros_like(x, dtype=torch.float32)
        for segment, slope in enumerate(self.slopes):
            y = y + slope * (x.float() + SPAN - segment * segment_width).clamp(0, segment_width)
        return y.to(x.dtype)


def build_baselines(channel_count: int, hinge_count: int) -> dict[str, nn.Module]:
    """Return the baselines by name. Their libraries are in the `benchmark` extra."""
    from deepsplines.ds_modules import DeepBSpline
    from torchpwl import PWL

    odd_hinge_count = hinge_count | 1  # DeepSplines requires an odd size
    lookup = LookupActivation(channel_count, hinge_count)
    baselines = {
        "compiled look-up": torch.compile(lookup, dynamic=False),
        "DeepSplines": DeepBSpline(
            "conv", channel_count, size=odd_hinge_count, range_=SPAN, init="relu"
        ),
    }
    if hinge_count <= MAX_HINGES_FOR_LINEAR_COST:
        ramps = RampActivation(channel_count, hinge_count)
        baselines["compiled ramps"] = torch.compile(ramps, dynamic=False)
        baselines["torchpwl"] = PWL(channel_count, hinge_count)
    return baselines
