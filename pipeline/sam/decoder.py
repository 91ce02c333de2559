"""SAM's mask decoder for a whole grid of point prompts. image_tokens.py explains the algebra and the letters."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from segment_anything.modeling import Sam
from segment_anything.modeling.transformer import Attention, TwoWayAttentionBlock
from torch import Tensor

from priorsam.pipeline.basics.devices import send
from priorsam.pipeline.sam.fusing import Fuse, gelu, plain
from priorsam.pipeline.sam.image_tokens import Factors, Projection, Shared, dot_by_head, with_constant

HEADS = 8
# Of a prompt's 7 tokens, the heads read the IoU token and three mask tokens. Token 1 is for single-mask output.
OUTPUT_TOKENS = (0, 2, 3, 4)


@dataclass(frozen=True)
class Batches:
    """Prompts handled at a time. Upscaling needs about five times the memory a prompt that attention does."""

    attend: int
    upscale: int


class GridDecoder:
    """Decodes point prompts against one image embedding."""

    def __init__(self, sam: Sam, embedding: Tensor, dtype: torch.dtype, batches: Batches, fuse: Fuse = plain) -> None:
        self.fuse = fuse
        self.prompt_encoder, self.decoder, self.batches = sam.prompt_encoder, sam.mask_decoder, batches
        self.first, self.second = self.decoder.transformer.layers
        self.side = embedding.shape[-1]
        self.image = embedding[0].flatten(1).T + self.prompt_encoder.no_mask_embed.weight
        self.position = self.prompt_encoder.get_dense_pe()[0].flatten(1).T

        start = Shared(self.image, self.image.new_empty(0, 1, 256), self.image.new_zeros(256), dtype)
        first_spread, second_spread = self.first.cross_attn_image_to_token, self.second.cross_attn_image_to_token
        middle, self.first_norm = start.update(first_spread.out_proj, HEADS, self.first.norm4)
        end, self.second_norm = middle.update(second_spread.out_proj, HEADS, self.second.norm4)

        self.first_queries = _by_head(first_spread.q_proj(self.image + self.position), dtype)
        self.second_gather = _Gather(self.second.cross_attn_token_to_image, middle, self.position)
        self.second_queries = middle.project(second_spread.q_proj.weight, HEADS)
        self.second_query_rest = _by_head(second_spread.q_proj(middle.bias + self.position), dtype)
        self.final_gather = _Gather(self.decoder.transformer.final_attn_token_to_image, end, self.position)
        self.upscaler = _Upscaler(self.decoder.output_upscaling, end, self.side)

    def __call__(self, points: Tensor, min_iou: float) -> Iterator[tuple[Tensor, Tensor]]:
        """Batches of (logits, predicted IoU) for the masks that pass `min_iou`, in the stock order.

        `points` are (x, y) in the encoder's frame. Prompt tokens run all at once up to the first step that needs each
        prompt's own image tokens. Those would take a gigabyte for all prompts, so the rest runs in batches.
        """
        prompts = self._embed(points)
        tokens = self._first_layer(prompts)
        keys, values = _keys_and_values(self.first, tokens, prompts)
        tokens = self.second.norm1(tokens + self.second.self_attn(tokens + prompts, tokens + prompts, tokens))
        for batch in zip(*(part.split(self.batches.attend) for part in (tokens, prompts, keys, values)), strict=True):
            yield from self._masks(*self.fuse(GridDecoder._second_layer)(self, *batch), min_iou)

    def _embed(self, points: Tensor) -> Tensor:
        """Each prompt's 7 tokens: the five outputs, the point, and the padding that stands for no box."""
        encoder, count = self.prompt_encoder, len(points)
        point = encoder.pe_layer.forward_with_coords(points[:, None] + 0.5, encoder.input_image_size)
        outputs = torch.cat([self.decoder.iou_token.weight, self.decoder.mask_tokens.weight]).expand(count, -1, -1)
        padding = encoder.not_a_point_embed.weight.expand(count, -1, -1)
        return torch.cat([outputs, point + encoder.point_embeddings[1].weight, padding], 1)

    def _first_layer(self, prompts: Tensor) -> Tensor:
        """No prompt has changed the image yet, so all prompts' tokens are the queries of one attention."""
        layer, attention = self.first, self.first.cross_attn_token_to_image
        tokens = layer.norm1(layer.self_attn(prompts, prompts, prompts))
        q = attention.q_proj(tokens + prompts).flatten(0, 1)
        k, v = attention.k_proj(self.image + self.position), attention.v_proj(self.image)
        q, k, v = (_split_heads(part).transpose(0, 1)[None].to(self.first_queries.dtype) for part in (q, k, v))
        gathered = F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).reshape(*tokens.shape[:2], -1)
        return _mlp(layer, layer.norm2(tokens + attention.out_proj(gathered.float())))

    def _second_layer(self, tokens: Tensor, prompts: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Factors]:
        """The output tokens and the image tokens, given what the image attends to at the end of the first layer."""
        attention = dot_by_head(keys, self.first_queries).contiguous().softmax(1)
        unscaled = torch.ones_like(attention[:, :1, 0])
        image = Factors(unscaled, attention, with_constant(values)).normalised(self.first_norm)

        tokens = _mlp(self.second, self.second.norm2(tokens + self.second_gather(tokens + prompts, image)))
        keys, values = _keys_and_values(self.second, tokens, prompts)
        scores = image.dot(self.second_queries, keys).add_(dot_by_head(keys, self.second_query_rest))
        image = image.plus(scores.softmax(1), values).normalised(self.second_norm)

        tokens, prompts = (torch.stack([part[:, i] for i in OUTPUT_TOKENS], 1) for part in (tokens, prompts))
        return self.decoder.transformer.norm_final_attn(tokens + self.final_gather(tokens + prompts, image)), image

    def _masks(self, outputs: Tensor, image: Factors, min_iou: float) -> Iterator[tuple[Tensor, Tensor]]:
        """Predicted IoU needs no mask, so only prompts with a mask that passes are upscaled."""
        iou = self.decoder.iou_prediction_head(outputs[:, 0])[:, 1:]
        passes = (iou > min_iou).cpu()
        if not passes.any():
            return
        mlps = self.decoder.output_hypernetworks_mlps
        kernels = torch.stack([mlps[mask](outputs[:, mask]) for mask in (1, 2, 3)], 1)
        for prompts in passes.any(1).nonzero()[:, 0].split(self.batches.upscale):
            masks, prompts = send(passes[prompts].flatten().nonzero()[:, 0], iou.device), send(prompts, iou.device)
            pixels = self.fuse(_Upscaler.__call__)(self.upscaler, image, kernels, prompts)
            yield self.upscaler.arranged(pixels.index_select(0, masks)), iou[prompts].flatten()[masks]


class _Gather:
    """Attention from a prompt's tokens to its image tokens."""

    def __init__(self, attention: Attention, shared: Shared, position: Tensor) -> None:
        self.attention = attention
        self.keys = shared.project(attention.k_proj.weight, HEADS)
        self.values = shared.project(attention.v_proj.weight, HEADS)
        # The keys' bias is the same for every image token, so it cancels in the softmax.
        self.key_position = _by_head(F.linear(position, attention.k_proj.weight), shared.dtype)
        self.value_bias = attention.v_proj(shared.bias)

    def __call__(self, tokens: Tensor, image: Factors) -> Tensor:
        queries = _scaled(_split_heads(self.attention.q_proj(tokens)))
        scores = image.dot(self.keys, queries).add_(dot_by_head(queries, self.key_position))
        return self.attention.out_proj(image.mix(self.values, scores.softmax(3)).flatten(2) + self.value_bias)


class _Upscaler:
    """A 2x2 transposed convolution of stride 2 is a linear layer with four outputs a pixel, and there are two."""

    def __init__(self, stock: Iterable[Any], shared: Shared, side: int) -> None:
        first, norm, _, second, _ = stock
        first_weight, second_weight = (conv.weight.permute(2, 3, 1, 0).flatten(0, 2) for conv in (first, second))
        projection = shared.project(first_weight, 1)
        # Stored channels last, as `expand` reads it.
        self.first = Projection(projection.image.mT.contiguous().mT, projection.rows)
        self.first_bias = (first_weight @ shared.bias + first.bias.repeat(4)).to(shared.dtype)
        self.norm = (norm.weight.shape, norm.weight.to(shared.dtype), norm.bias.to(shared.dtype), norm.eps)
        self.second = (second_weight.to(shared.dtype), second.bias.repeat(4).to(shared.dtype))
        self.shape = (4 * side, 4 * side)
        # Pixels come out as (y, x, dy, dx, ddy, ddx). Gathering them is five times as fast as a permuted copy.
        pixels = torch.arange(16 * side**2, device=first_weight.device).view(side, side, 2, 2, 2, 2)
        self.reading_order = pixels.permute(0, 2, 4, 1, 3, 5).flatten()

    def __call__(self, image: Factors, kernels: Tensor, prompts: Tensor) -> Tensor:
        """The logits of three masks for each of `prompts`, with their pixels out of order."""
        x = image[prompts].expand(self.first, self.first_bias).unflatten(2, (4, -1))
        x = gelu(F.linear(gelu(F.layer_norm(x, *self.norm)), *self.second))
        pixels, kernels = x.view(len(x), -1, kernels.shape[2]), kernels[prompts].to(x.dtype)
        if (
            torch.compiler.is_compiling()
        ):  # as sums, the products join the GELU's kernel, and its result is never stored
            return torch.stack(
                [(pixels.float() * kernel[:, None]).sum(2).to(x.dtype) for kernel in kernels.unbind(1)], 1
            ).flatten(0, 1)
        # On a CPU, a batched product would first copy its transposed side, which takes six times as long.
        return F.linear(kernels[0], pixels[0]) if len(x) == 1 else (kernels @ pixels.mT).flatten(0, 1)

    def arranged(self, logits: Tensor) -> Tensor:
        return logits.gather(1, self.reading_order.expand_as(logits)).unflatten(1, self.shape)


def _mlp(layer: TwoWayAttentionBlock, tokens: Tensor) -> Tensor:
    return layer.norm3(tokens + layer.mlp(tokens))


def _keys_and_values(layer: TwoWayAttentionBlock, tokens: Tensor, prompts: Tensor) -> tuple[Tensor, Tensor]:
    """What the image tokens attend to at the end of a layer."""
    attention = layer.cross_attn_image_to_token
    return _scaled(_split_heads(attention.k_proj(tokens + prompts))), _split_heads(attention.v_proj(tokens))


def _split_heads(x: Tensor) -> Tensor:
    return x.unflatten(-1, (HEADS, -1))


def _scaled(x: Tensor) -> Tensor:
    return x * x.shape[-1] ** -0.5


def _by_head(image: Tensor, dtype: torch.dtype) -> Tensor:
    """(n, c) as (h, e, n)."""
    return image.T.unflatten(0, (HEADS, -1)).contiguous().to(dtype)
