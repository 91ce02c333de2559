"""The mask decoder's image tokens, kept as factors.

Stock SAM holds a 4,096 x 256 tensor of image tokens for each prompt. But a layer changes them only by attending to the
prompt's 7 tokens with 8 heads, an update of rank 56, and then by a layer norm, which is one scale per image token and
a linear map that all prompts share. So at every depth, for prompt p and image token n,

    tokens[p, n] = scale[p, n] * image[n] + sum over t, g of weights[p, t, g, n] * (values[p, t, g] @ rows[g]) + bias

where t counts prompt tokens and g the heads of all layers so far. `Shared` holds what is the same for all prompts,
`Factors` the rest, and every product that the decoder needs is taken from those. A test checks the result
against the stock decoder.

Letters: p prompts, t and u prompt tokens, g and h heads, n image tokens, c channels, e and f a head's channels.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Projection:
    """`Shared` times a matrix whose columns are split into heads."""

    image: Tensor  # (h, e, n)
    rows: Tensor  # (g, f, h, e)


@dataclass(frozen=True)
class Norm:
    """What gives each image token's variance, without the token."""

    image_square: Tensor  # (n,)
    gram: Projection
    eps: float


@dataclass(frozen=True)
class Shared:
    image: Tensor  # (n, c)
    rows: Tensor  # (g, f, c)
    bias: Tensor  # (c,)
    dtype: torch.dtype  # of the products over image tokens

    def project(self, weight: Tensor, heads: int) -> Projection:
        """Apply a linear layer's weight. Callers account for the biases, which often cancel in a softmax."""
        image = weight.to(self.dtype) @ self.image.T.to(self.dtype)
        return Projection(image.unflatten(0, (heads, -1)), (self.rows @ weight.T).unflatten(2, (heads, -1)))

    def update(self, out_proj: nn.Linear, heads: int, norm: nn.LayerNorm) -> tuple["Shared", Norm]:
        """The shared half of `norm(tokens + out_proj(attended values))`."""
        # Each head's attention sums to 1, so constants ride along as one more channel, whose value is always 1.
        constant = ((out_proj.bias + self.bias) / heads).expand(heads, 1, -1)
        new_rows = torch.cat([out_proj.weight.T.unflatten(0, (heads, -1)), constant], 1)
        rows = torch.cat([self.rows, new_rows]) if len(self.rows) else new_rows
        image, rows = (part - part.mean(-1, keepdim=True) for part in (self.image, rows))

        # |a + b|² = |a|² + b·(2a + b), with a the image's part of a token and b the update.
        channels = image.shape[1]
        gram = Shared(2 * image, rows, self.bias, self.dtype).project(rows.flatten(0, 1) / channels, len(rows))
        normed = Shared(image * norm.weight, rows * norm.weight, norm.bias, self.dtype)
        return normed, Norm(image.square().mean(1), gram, norm.eps)


@dataclass(frozen=True)
class Factors:
    scale: Tensor  # (p, 1, n)
    weights: Tensor  # (p, t, g, n)
    values: Tensor  # (p, t, g, f)

    def __getitem__(self, prompts: Tensor) -> "Factors":
        return Factors(self.scale[prompts], self.weights[prompts], self.values[prompts])

    def dot(self, projection: Projection, vectors: Tensor) -> Tensor:
        """Each of the (p, u, h, e) vectors times its head of every projected image token: (p, u, h, n)."""
        with_update = torch.einsum("puhe,ptghe->puhtg", vectors, self._update(projection)).flatten(3).flatten(1, 2)
        products = (with_update.to(self.weights.dtype) @ self._flat_weights).unflatten(1, vectors.shape[1:3])
        return products.addcmul_(dot_by_head(vectors, projection.image), self.scale[:, None])

    def mix(self, projection: Projection, attention: Tensor) -> Tensor:
        """Projected image tokens, summed by a (p, u, h, n) attention that this overwrites: (p, u, h, e)."""
        shares = (attention.flatten(1, 2) @ self._flat_weights.mT).unflatten(1, attention.shape[1:3])
        from_update = torch.einsum("puhr,prhe->puhe", shares.float(), self._update(projection).flatten(1, 2))
        from_image = _heads_first(attention.mul_(self.scale[:, None])) @ projection.image.mT
        return from_update + from_image.transpose(0, 1).reshape(from_update.shape)

    def expand(self, projection: Projection, bias: Tensor) -> Tensor:
        """The tokens themselves, through a projection with one head: (p, n, e)."""
        update = self._update(projection).flatten(3).flatten(1, 2).to(self.weights.dtype)
        return torch.addcmul(bias, self.scale.mT, projection.image[0].T).add_(self._flat_weights.mT @ update)

    def normalised(self, norm: Norm) -> "Factors":
        """The prompts' half of a layer norm. Overwrites the weights."""
        variance = self.dot(norm.gram, self.values).mul_(self.weights).flatten(1, 2).sum(1, keepdim=True)
        rescale = (variance + self.scale.float().square() * norm.image_square + norm.eps).rsqrt().to(self.scale.dtype)
        return Factors(self.scale * rescale, self.weights.mul_(rescale[:, None]), self.values)

    def plus(self, attention: Tensor, values: Tensor) -> "Factors":
        """Add (p, t, h, e) values, spread over the image tokens by a (p, t, h, n) attention."""
        values = torch.cat([self.values, with_constant(values)], 2)
        return Factors(self.scale, torch.cat([self.weights, attention], 2), values)

    @property
    def _flat_weights(self) -> Tensor:
        return self.weights.flatten(1, 2)

    def _update(self, projection: Projection) -> Tensor:
        return torch.einsum("ptgf,gfhe->ptghe", self.values, projection.rows)


def with_constant(values: Tensor) -> Tensor:
    """Append the channel that carries constants. See `Shared.update`."""
    return F.pad(values, (0, 1), value=1.0)


def dot_by_head(vectors: Tensor, image: Tensor) -> Tensor:
    """(p, t, h, e) vectors times an (h, e, n) image that all prompts share: (p, t, h, n), stored heads first."""
    return (_heads_first(vectors.to(image.dtype)) @ image).transpose(0, 1).unflatten(0, vectors.shape[:2])


def _heads_first(x: Tensor) -> Tensor:
    """(p, t, h, ·) as (h, p·t, ·), so that one product for each head serves all prompts."""
    return x.flatten(0, 1).transpose(0, 1)
