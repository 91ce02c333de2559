"""SAM's image encoder, run on the stock module's weights. A test holds it to the stock forward pass."""

import torch
import torch.nn.functional as F
from segment_anything.modeling import ImageEncoderViT
from segment_anything.modeling.image_encoder import Attention, Block
from torch import Tensor, nn

from priorsam.pipeline.basics.devices import choose_precision
from priorsam.pipeline.sam.fusing import Fuse, plain
from priorsam.pipeline.sam.int8 import Int8Linear

# A CPU adds runs shorter than this one element at a time. A product with zeros and ones is six times as fast.
VECTOR = 32


class OneDnnLinear(nn.Module):
    """For x86 CPUs with native bf16. In float32 too, oneDNN is a tenth faster on a Zen 4 than `nn.Linear`'s MKL."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias, self.out_features = linear.weight.data, linear.bias, linear.out_features
        # Laid out for the kernel once, not in every call. A float32 weight is left on the file's shared pages.
        if self.weight.dtype == torch.bfloat16:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, 1024)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")


class Encoder:
    """Matrix products run in `dtype`. The residual stream and the norms stay in float32.

    `budget` caps the elements of a temporary: small enough for a CPU's cache, or large enough for one GPU call.
    """

    def __init__(
        self,
        vit: ImageEncoderViT,
        device: torch.device,
        dtype: torch.dtype,
        budget: int,
        fuse: Fuse = plain,
        int8: bool = False,
    ) -> None:
        self.vit, self.dtype, self.budget = vit, dtype, budget
        self.fuse = fuse if device.type == "cuda" else plain  # a CPU spends its time in the products
        onednn = device.type == "cpu" and choose_precision("auto", device) == "bf16"
        # Without AMX, the fused kernel is no faster in bf16 than in float32.
        unfused = onednn and dtype == torch.bfloat16 and not torch.cpu.get_capabilities().get("amx_tile")
        self.attention = _plain_attention if unfused else F.scaled_dot_product_attention
        for name in [name for name, module in vit.blocks.named_modules() if isinstance(module, nn.Linear)]:
            linear = vit.blocks.get_submodule(name).to(dtype)  # one at a time, so that each is freed as it is replaced
            vit.blocks.set_submodule(name, Int8Linear(linear) if int8 else OneDnnLinear(linear) if onednn else linear)

    def __call__(self, image: Tensor) -> Tensor:
        """(1, 3, 1024, 1024) normalised pixels to a (1, 256, 64, 64) embedding."""
        x = (self.vit.patch_embed(image) + self.vit.pos_embed)[0].contiguous()
        for block in self.vit.blocks:
            x = self.fuse(Encoder._block)(self, block, x)
        return self.vit.neck(x[None].permute(0, 3, 1, 2))

    def _block(self, block: Block, x: Tensor) -> Tensor:
        x = x + self._attend(block, block.norm1(x).to(self.dtype))
        for tokens in x.flatten(0, 1).split(max(1, self.budget // block.mlp.lin1.out_features)):
            tokens += block.mlp(block.norm2(tokens).to(self.dtype))
        return x

    def _attend(self, block: Block, x: Tensor) -> Tensor:
        attn, side = block.attn, len(x)
        window = block.window_size or side
        across = -(-side // window)
        padded = across * window

        # Windows pad the grid with zeros, and the qkv of zero is the bias, so only real tokens are multiplied.
        qkv = attn.qkv(x)
        if padded > side:
            real, qkv = qkv, qkv.new_empty(padded, padded, qkv.shape[-1])
            qkv[:side, :side] = real
            qkv[side:] = qkv[:side, side:] = attn.qkv.bias

        qkv = qkv.view(across, window, across, window, 3, attn.num_heads, -1).permute(4, 0, 2, 5, 1, 3, 6)
        q, k, v = qkv.flatten(1, 3).contiguous()  # each (windows * heads, y, x, channels)
        out = self._attend_in_windows(attn, q, k, v)
        out = out.view(across, across, attn.num_heads, window, window, -1).permute(0, 3, 1, 4, 2, 5)
        return attn.proj(out.reshape(padded, padded, -1)[:side, :side].contiguous())

    def _attend_in_windows(self, attn: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The relative-position bias is as large as the scores, so it is built piece by piece."""
        window = q.shape[1]
        by_row, by_column = _relative_terms(attn, q)
        if q.is_cuda:
            return _folded_attention(q, k, v, by_row, by_column)
        q, k, v = (part.flatten(1, 2)[None] for part in (q, k, v))
        out = torch.empty_like(q)
        groups, queries = max(1, self.budget // window**4), max(1, self.budget // window**2)
        for group in range(0, q.shape[1], groups):
            for query in range(0, window**2, queries):
                g, t = slice(group, group + groups), slice(query, query + queries)
                out[:, g, t] = self.attention(q[:, g, t], k[:, g], v[:, g], _outer_sum(by_row[g, t], by_column[g, t]))
        return out


def _relative_terms(attn: Attention, q: Tensor) -> tuple[Tensor, Tensor]:
    """Each query times the vectors of its offsets to the window's rows, and to its columns: two of (g, y·x, k).

    One product covers all offsets. A query's own are a run of them, which starts one earlier in the next row or column.
    """
    groups, side = q.shape[:2]
    tables = torch.cat([F.pad(table.flip(0), (0, 0, 0, -len(table) % 8)) for table in (attn.rel_pos_h, attn.rel_pos_w)])
    products, width = F.linear(q, tables.to(q.dtype)), len(tables)
    shape, group, row = (groups, side, side, side), side * side * width, side * width
    by_row = products.as_strided(shape, (group, row - 1, width, 1), side - 1)
    by_column = products.as_strided(shape, (group, row, width - 1, 1), width // 2 + side - 1)
    return by_row.flatten(1, 2), by_column.flatten(1, 2)


def _folded_attention(q: Tensor, k: Tensor, v: Tensor, by_row: Tensor, by_column: Tensor) -> Tensor:
    """With no bias at all: a query carries its terms as further channels, and a key its row and column, one-hot."""
    window = q.shape[1]
    one = torch.eye(window, dtype=q.dtype, device=q.device)
    places = torch.cat(torch.broadcast_tensors(one[:, None], one[None]), 2).flatten(0, 1)
    q, k, v = (part.flatten(1, 2) for part in (q, k, v))
    pad = q.new_zeros(*q.shape[:2], -(q.shape[2] + 2 * window) % 16)
    q = torch.cat([q * q.shape[2] ** -0.5, by_row, by_column, pad], 2)
    k = torch.cat([k, places.expand(len(k), -1, -1), pad], 2)
    return F.scaled_dot_product_attention(q[None], k[None], v[None], scale=1.0)


def _outer_sum(rows: Tensor, columns: Tensor) -> Tensor:
    """Every row's term plus every column's: two of (g, t, k) to (1, g, t, k·k)."""
    side = rows.shape[2]
    if side >= VECTOR or torch.compiler.is_compiling():
        return (rows[:, :, :, None] + columns[:, :, None]).flatten(2)[None]
    one = torch.eye(side, dtype=rows.dtype, device=rows.device)
    spread = torch.cat(torch.broadcast_tensors(one[:, :, None], one[:, None])).flatten(1)
    return torch.cat([rows, columns], 2)[None] @ spread


def _plain_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """For a batch of one. Overwrites the bias."""
    return bias[0].baddbmm_(q[0], k[0].mT, alpha=q.shape[-1] ** -0.5).softmax(2)[None] @ v
