"""The prior adapter and the scaled subsampling projection (SSP).

The paper's parameters, computed in a folded form that tests/model/network/test_network.py holds to the plain one:

- A pixel's input (in an object or not, on a boundary or not) has four states. So the 1x1 convolution and its ReLU are
  a table of four rows, and the 3x3 convolution after them is a convolution of a one-hot image.
- Averaging commutes with SSP's 1x1 convolution, so that runs wherever there is least to project.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CHANNELS = 256
STATES = 4


class Adapter(nn.Module):
    """Adapter and projection, with outputs at `strides`."""

    def __init__(self, strides: Sequence[int], channels: int) -> None:
        super().__init__()
        self.strides = strides
        self.embed = nn.Conv2d(2, channels, 1)
        self.mix = nn.Conv2d(channels, channels, 3, padding=1)
        self.project = nn.Conv2d(channels, channels, 1)

    def forward(self, in_object: Tensor, on_boundary: Tensor) -> list[Tensor]:
        """From two (batch, height, width) boolean planes."""
        states = in_object.long() + 2 * on_boundary.long()
        # A GPU convolves faster than it can stop to find the distinct patterns, and a traced graph needs fixed shapes.
        by_pattern = states.device.type == "cpu" and not torch.compiler.is_compiling()
        levels = [(self._pool_patterns if by_pattern else self._pool_convolution)(states)]
        for finer, coarser in pairwise(self.strides):
            levels.append(F.avg_pool2d(levels[-1], coarser // finer))
        return levels

    def _kernel(self) -> Tensor:
        """(channels, states, 3, 3)."""
        states = torch.arange(STATES, device=self.mix.weight.device)
        planes = torch.stack([states % 2, states // 2]).to(self.mix.weight.dtype)
        table = F.relu(self.embed(planes[None, :, :, None]))[0, :, :, 0]
        return torch.einsum("oiyx,is->osyx", self.mix.weight, table)

    def _pool_convolution(self, states: Tensor) -> Tensor:
        one_hot = (states[..., None] == torch.arange(STATES, device=states.device)).permute(0, 3, 1, 2)
        mixed = F.conv2d(one_hot.to(self.mix.weight.dtype), self._kernel(), self.mix.bias, padding=1)
        return self.project(F.avg_pool2d(F.relu(mixed), self.strides[0]))

    def _pool_patterns(self, states: Tensor) -> Tensor:
        """The same, with no full-resolution map: a batch has only a few thousand distinct 3x3 neighbourhoods."""
        (batch, height, width), stride, base = states.shape, self.strides[0], STATES + 1  # one more state for padding
        padded = F.pad(states.int(), (1, 1, 1, 1), value=STATES)
        rows = padded[:, :, :-2] + base * padded[:, :, 1:-1] + base**2 * padded[:, :, 2:]
        codes = rows[:, :-2] + base**3 * rows[:, 1:-1] + base**6 * rows[:, 2:]
        codes = (
            codes.view(batch, height // stride, stride, width // stride, stride).transpose(2, 3).reshape(-1, stride**2)
        )

        patterns = torch.zeros(base**9, dtype=torch.bool).index_fill_(0, codes.flatten().long(), True).nonzero()[:, 0]
        numbers = torch.empty(base**9, dtype=torch.long).index_copy_(0, patterns, torch.arange(len(patterns)))
        digits = patterns[:, None] // base ** torch.arange(9) % base
        one_hot = (digits[:, None] == torch.arange(STATES)[:, None]).flatten(1).to(self.mix.weight.dtype)
        responses = F.relu(F.linear(one_hot, self._kernel().flatten(1), self.mix.bias))
        responses = F.linear(responses, self.project.weight.flatten(1), self.project.bias).to(one_hot.dtype)
        pooled = F.embedding_bag(numbers[codes], responses / stride**2, mode="sum")
        return pooled.view(batch, height // stride, width // stride, -1).permute(0, 3, 1, 2)


class PriorBranch(nn.Module):
    """A map for each stride, from one shared adapter or, as in the paper's ablation, from one for each scale."""

    def __init__(self, strides: Sequence[int], shared: bool, channels: int = CHANNELS) -> None:
        super().__init__()
        groups = [strides] if shared else [[stride] for stride in strides]
        self.adapters = nn.ModuleList(Adapter(group, channels) for group in groups)

    def forward(self, sgo: Tensor, sgb: Tensor) -> list[Tensor]:
        return [level for adapter in self.adapters for level in adapter(sgo > 0, sgb > 0)]
