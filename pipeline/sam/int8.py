"""The encoder's linear layers in 8-bit integers, for x86 CPUs."""

import torch
from scipy.linalg import hadamard
from torch import Tensor, nn

RUN = 64  # Turning each run of this many channels spreads SAM's outliers, and changes no product


class Int8Linear(nn.Module):
    """oneDNN's kernel, with one scale for each output channel and one for each token."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.turn = torch.tensor(hadamard(RUN) / RUN**0.5, dtype=linear.weight.dtype)
        # Without VNNI, pairs of products are summed in 16 bits, so one side has to give up a bit.
        weight, scales = self._levels(linear.weight, 63)
        self.packed = torch.ops.onednn.qlinear_prepack(weight.round_().to(torch.int8), None)
        self.scales, self.zeros = scales[:, 0], torch.zeros(len(scales), dtype=torch.long)
        self.bias, self.out_features = linear.bias, linear.out_features

    def forward(self, x: Tensor) -> Tensor:
        tokens, scales = self._levels(x, 127)
        weight, tokens = (self.packed, self.scales, self.zeros), tokens.add_(128.5).to(torch.uint8)
        y = torch.ops.onednn.qlinear_pointwise(tokens, 1.0, 128, *weight, None, 1.0, 0, x.dtype, "none", [], "")
        return torch.addcmul(self.bias, y, scales.to(x.dtype), out=y).view(*x.shape[:-1], -1)

    def _levels(self, rows: Tensor, top: int) -> tuple[Tensor, Tensor]:
        rows = (rows.reshape(-1, RUN) @ self.turn).view(-1, rows.shape[-1]).float()
        scales = torch.maximum(rows.amax(1, keepdim=True), -rows.amin(1, keepdim=True)).clamp(min=1e-12) / top
        return rows.div_(scales), scales
