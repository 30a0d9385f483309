"""Command lines for the tiniest Infinity, on wide and square pictures."""

import functools

from commands import CHECKOUT
from pictures import noise, write

SHAPE = "model.tokenizer={bits:4,base_channels:4,encoder_mult:[1,1],decoder_mult:[1,1],groups:2}"
_SHORT = "schedule={steps:10,batch_size:4}", "log.every=1", "eval.samples=6"
TOKENIZER = "+experiment=infinity_tokenizer", SHAPE, "dataset.image_size=8", *_SHORT


@functools.cache
def pictures():
    """Written once and then left alone, since other test processes may be reading them."""
    root = CHECKOUT / "build/test-cache/infinity-pictures"
    for n in range(24):
        if not (root / f"{n}.txt").exists():
            write(root, {f"{n}.png": noise(n, 12, 24 if n % 2 else 12), f"{n}.txt": f"noise {n}"})
    return root


def tiny(tokenizer, *overrides):
    return (
        "+experiment=infinity",
        SHAPE,
        f"model.tokenizer_from={tokenizer}",
        "model={width:16,depth:2,heads:2,text_dim:16,text_length:6,ratios:[0.5,1.0]}",
        "model.sampling={count:2,prompts:[noise]}",
        "dataset=captioned",
        f"dataset.root={pictures()}",
        "dataset={image_size:8,val_fraction:0.25}",
        # With a large ε, Adam does not blow up rounding errors in gradients that are truly zero.
        "optimizer={ema:0.9,eps:1e-4}",
        *_SHORT,
        *overrides,
    )
