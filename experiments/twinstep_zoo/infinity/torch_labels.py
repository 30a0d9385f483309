"""Scores and samples the output head's classes in torch.

Logits are (batch, token, head, class). There is a two-class head for each bit or, with index
labels, one head for all of a token's bits.
"""

import torch
from torch import Tensor


def as_classes(bits: Tensor, heads: int) -> Tensor:
    """Packs each head's bits into a class index, with the first bit as the most significant."""
    bits = bits.unflatten(-1, (heads, -1)).long()
    return (bits << _places(bits.shape[-1], bits)).sum(-1)


def as_bits(classes: Tensor, count: int) -> Tensor:
    places = _places(count // classes.shape[-1], classes)
    return ((classes[..., None] >> places) & 1).flatten(-2).bool()


def _places(count: int, like: Tensor) -> Tensor:
    return torch.arange(count - 1, -1, -1, device=like.device)


def cross_entropies(logits: Tensor, bits: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each token's cross-entropy against its label and against a uniform target.

    Both are averaged over heads.
    """
    # With the two classes as the last axis, the CPU's kernel would be several times slower.
    scores = logits.transpose(2, 3).log_softmax(2)
    chosen = scores.gather(2, as_classes(bits, logits.shape[2])[:, :, None])
    return -chosen.mean((2, 3)), -scores.mean((2, 3))


def drawn(logits: Tensor, uniform: Tensor, top_p: float) -> Tensor:
    """Samples a class for each head by nucleus sampling, from the random numbers in `uniform`.

    The rarest classes, whose probabilities sum to at most 1 − `top_p`, are never drawn.
    """
    chances = logits.softmax(-1)
    rising = chances.sort(-1).values
    removed = (rising.cumsum(-1)[..., :-1] <= 1 - top_p).sum(-1, keepdim=True)
    chances = chances * (chances >= rising.gather(-1, removed))
    at_least = chances.flip(-1).cumsum(-1)
    return (uniform[..., None] * at_least[..., -1:] < at_least[..., :-1]).sum(-1)
