"""Refuses, by name, the hooks and modes of a `LightningModule` that would not take effect."""

import inspect
from collections.abc import Iterable
from typing import Any

from twinstep.config.kinds import overrides
from twinstep.errors import Unsupported, UsageError

_UPDATES = "Several optimizers need a plain module with optimizer.updates."
_HOOKS = {
    "backward": "Use on_before_backward or on_after_backward.",
    "optimizer_zero_grad": "Gradients are cleared after every step.",
    "configure_gradient_clipping": "Use optimizer.clip, or clip in on_before_optimizer_step.",
    "configure_sharded_model": "Use configure_model.",
}
_REMOVED_IN_2 = (
    *(
        f"{stage}_{end}"
        for stage in ("training", "validation", "test")
        for end in ("epoch_end", "step_end")
    ),
    *("on_epoch_start", "on_epoch_end", "on_batch_start", "on_batch_end", "on_post_move_to_device"),
    *("on_pretrain_routine_start", "on_pretrain_routine_end", "tbptt_split_batch"),
)
_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


def check_class(kind: Any) -> None:
    advice = _HOOKS | dict.fromkeys(_REMOVED_IN_2, "Lightning 2 never calls it either.")
    for hook, instead in advice.items():
        if overrides(kind, hook):
            raise Unsupported(f"{kind.__name__}.{hook}", instead)
    if not overrides(kind, "training_step"):
        raise UsageError(f"{kind.__name__} has no training_step.")
    for step in (each for each in _STEPS if overrides(kind, each)):
        arguments = inspect.signature(getattr(kind, step)).parameters
        for name in {"dataloader_iter", "optimizer_idx", "hiddens"}.intersection(arguments):
            raise Unsupported(f"The argument {name} of {kind.__name__}.{step}")


def check_module(module: Any) -> None:
    name = type(module).__name__
    if not module.automatic_optimization:
        raise Unsupported(f"{name}'s automatic_optimization=False", _UPDATES)
    if module.configure_callbacks():
        raise Unsupported(f"{name}.configure_callbacks", "Lightning's callbacks do not run.")


def refuse_epoch_schedulers(configs: Iterable[Any]) -> None:
    for config in (each for each in configs if each.interval == "epoch"):
        raise UsageError(
            f"{type(config.scheduler).__name__} has the interval 'epoch', which is Lightning's "
            "default, so it would never step: streamed shards and mixtures end no epoch. In "
            "configure_optimizers, give it as {'scheduler': …, 'interval': 'step'}, with its "
            "lengths in steps."
        )


def several_optimizers(count: int) -> Unsupported:
    return Unsupported(f"A configure_optimizers that returns {count} optimizers", _UPDATES)
