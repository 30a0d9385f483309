"""Lists the parts of frameworks that a stored config may name: those that only compute.

Each is known by where it is defined and by what it is. What loads weights, opens files or starts a
program is left out, such as torch's datapipes and torchmetrics' metrics that need a network.
"""

from typing import Any

from twinstep.config.kinds import derives_from, is_network

PACKAGES = (
    *("torch.nn", "torch.optim", "torch.utils.data", "torchmetrics"),
    *("flax.linen", "flax.nnx", "jax.nn", "optax"),
)
"""Lists the packages that may be imported to see what a target is."""

_METRICS = (
    *("aggregation", "classification", "clustering", "collections", "nominal", "regression"),
    *("retrieval", "segmentation", "wrappers", "image.psnr", "image.ssim"),
    *("text.bleu", "text.cer", "text.perplexity", "text.wer"),
)
_LAYERS = (
    *("torch.nn.modules", "flax.linen", "flax.nnx.nn", "flax.nnx.helpers"),
    *(f"torchmetrics.{each}" for each in _METRICS),
)
_OPTIMIZING = ("torch.optim.optimizer.Optimizer", "torch.optim.lr_scheduler.LRScheduler")
_DATA = tuple(f"torch.utils.data.{m}" for m in ("dataloader", "dataset", "distributed", "sampler"))
_FUNCTIONS = (
    *("torch.nn.functional", "torch._C._nn", "torch.utils.data.dataset"),
    *("torch.utils.data._utils.collate", "torch.nn.utils.rnn"),
    *("optax.losses", "jax._src.nn", "jax.nn"),
)


def is_harmless(found: Any) -> bool:
    name = getattr(found, "__name__", "_")
    home = f"{getattr(found, '__module__', None)}."

    def is_from(*modules: str) -> bool:
        return home.startswith(tuple(f"{each}." for each in modules))

    if name.startswith("_"):
        return False
    if not isinstance(found, type):
        is_method = "." in getattr(found, "__qualname__", name)
        return is_from(*_FUNCTIONS) and not (is_method and is_from(*_DATA))
    if is_network(found):
        return is_from(*_LAYERS)
    if derives_from(found, *_OPTIMIZING):
        return is_from("torch.optim")
    return is_from(*_DATA, "flax.nnx.rnglib")
