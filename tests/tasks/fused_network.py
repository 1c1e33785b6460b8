"""A small digit classifier whose activations have every type of fused operand."""

from torch import nn

FUSED_PASSES = {
    "statistics",
    "norm_backward norm",
    *(
        f"{direction} {operands}"
        for direction in ("forward", "backward")
        for operands in ("norm", "norm residual", "gate")
    ),
}


class FusedNetwork(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.stem = nn.Conv2d(1, width, 3, stride=2, padding=1, bias=False)
        self.stem_norm = nn.BatchNorm2d(width)
        self.conv = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width)
        self.stem_activation = nn.ReLU()
        self.activation = nn.ReLU()
        self.gate = nn.Linear(16 * width, 16)
        self.up = nn.Linear(16 * width, 16)
        self.gate_activation = nn.SiLU()
        self.head = nn.Linear(16, 10)

    def forward(self, x):
        x = self.stem_activation(self.stem_norm(self.stem(x)))
        x = self.activation(self.norm(self.conv(x)) + x)
        x = x.flatten(1)
        return self.head(self.gate_activation(self.gate(x)) * self.up(x))
