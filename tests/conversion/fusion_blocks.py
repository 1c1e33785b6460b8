"""Blocks that call a norm or a gate next to an activation. Only some of them can be fused."""

import contextlib

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 6


class BaseBlock(nn.Module):
    """The layers of most blocks below. The norm's weights are negative, zero and positive."""

    fused_operands = ()  # for each fused kernel that a forward pass must run

    def __init__(self):
        super().__init__()
        self.fc1 = nn.Linear(WIDTH, WIDTH)
        self.fc2 = nn.Linear(WIDTH, WIDTH)
        self.norm = nn.BatchNorm1d(WIDTH)
        self.act = nn.ReLU()
        self.identity = nn.Identity()
        with torch.no_grad():
            self.norm.weight.copy_(torch.linspace(-2, 3, WIDTH))
            self.norm.bias.normal_()
            # A bias before a norm has zero gradient, so its computed one is only rounding error.
            self.fc1.bias.requires_grad_(False).add_(20)


class NestedCalls(BaseBlock):
    fused_operands = ("norm",)

    def forward(self, x):
        return self.fc2(F.relu(self.norm(self.fc1(x))))


class SlopeInAttribute(BaseBlock):
    fused_operands = ("norm",)
    slope = 0.2

    def forward(self, x):
        return self.fc2(F.leaky_relu(self.norm(self.fc1(x)), self.slope))


class PreActivation(BaseBlock):
    fused_operands = ("norm",)

    def forward(self, x):
        out = self.norm(x)
        out = self.identity(out)
        out = self.act(out)
        return x + self.fc2(out)


class Residual(BaseBlock):
    fused_operands = ("norm residual",)

    def forward(self, x):
        out = self.fc1(x)
        out = self.norm(out)
        identity = x
        if self.fc2 is not None:
            identity = self.fc2(x)
        out += identity
        return self.act(out)


class LinearNorm(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.layer = block.fc1
        self.norm = block.norm

    def forward(self, x):
        return self.norm(self.layer(x))


class NormInChildModule(nn.Module):
    fused_operands = ("norm residual",)

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(LinearNorm(BaseBlock()))
        self.act = nn.ReLU()

    def forward(self, x):
        return self.act(x + self.body(x))


class LayerLoop(nn.Module):
    fused_operands = ("norm",)

    def __init__(self):
        super().__init__()
        block = BaseBlock()
        self.layers = nn.ModuleList([block.norm, block.act, block.fc2])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class Gated(BaseBlock):
    fused_operands = ("gate",)

    def forward(self, x):
        return self.identity(F.silu(self.fc2(x)) * self.fc1(x))


class GatedHalves(BaseBlock):
    fused_operands = ("gate",)

    def forward(self, x):
        up, gate = self.fc2(x).chunk(2, -1)
        return up * self.act(gate)


class ReusedNormOutput(BaseBlock):
    def forward(self, x):
        out = self.norm(self.fc1(x))
        y = self.act(out)
        self.norm_output = out
        return y + out


class MutatedNormOutput(BaseBlock):
    def forward(self, x):
        out = self.norm(self.fc1(x))
        out.mul_(2)
        out *= 3
        out[:, 0] = 1
        return self.act(out)


class MutatedNormInput(BaseBlock):
    def forward(self, x):
        hidden = self.fc1(x)
        out = self.norm(hidden)
        if not torch.is_grad_enabled():
            hidden.zero_()
        return self.act(out)


class MutatedResidual(BaseBlock):
    def forward(self, x):
        skip = self.fc2(x)
        out = self.act(self.norm(self.fc1(x)) + skip)
        skip += out
        return skip


class NormAddedToAliasedResidual(BaseBlock):
    def forward(self, x):
        skip = alias = self.fc2(x)
        skip += self.norm(self.fc1(x))
        return self.act(skip) + alias


class BroadcastResidual(BaseBlock):
    def forward(self, x):
        return self.act(self.norm(self.fc1(x)) + x.mean(0))


class NormOutputReadWithoutGrad(BaseBlock):
    def forward(self, x):
        out = self.norm(self.fc1(x))
        with torch.no_grad():
            scale = out.abs().mean()
        return self.act(out) / scale


class NormComputedWithoutGrad(BaseBlock):
    def forward(self, x):
        previous_mode = torch.is_grad_enabled()
        torch.set_grad_enabled(False)
        out = self.norm(self.fc1(x))
        torch.set_grad_enabled(previous_mode)
        return self.act(out + self.fc2(x))


class GateComputedWithoutGrad(BaseBlock):
    def forward(self, x):
        stack = contextlib.ExitStack()
        stack.enter_context(torch.no_grad())
        gate = self.act(self.fc2(x))
        stack.close()
        return gate * self.fc1(x)


class ActivationAfterGradModeChange(BaseBlock):
    def forward(self, x):
        previous_mode = torch.is_grad_enabled()
        torch.set_grad_enabled(False)
        frozen = self.norm(self.fc1(x))
        torch.set_grad_enabled(previous_mode)
        trained = self.norm(self.fc2(self.act(frozen)))
        torch.set_grad_enabled(False)
        scale = trained.abs().mean()
        torch.set_grad_enabled(previous_mode)
        return self.act(trained) / scale


class NormOutputInComprehension(BaseBlock):
    def forward(self, x):
        out = self.norm(self.fc1(x))
        rows = [out[index] for index in range(2)]
        return self.act(out) + sum(rows)


class SharedNormWithUnusedOutput(BaseBlock):
    """Running statistics depend on the order of the calls, even if a result is unused."""

    fused_operands = ("norm",)

    def forward(self, x):
        out = self.norm(self.fc1(x))
        unused = self.norm(self.fc2(x))
        if x.ndim == 3:
            return unused
        return self.act(out) + self.norm(x)


class TransposedNormOutput(BaseBlock):
    def forward(self, x):
        return self.fc2(self.act(self.norm(self.fc1(x)).T).T)


BLOCK_CLASSES = [*BaseBlock.__subclasses__(), NormInChildModule, LayerLoop]
