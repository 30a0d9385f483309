"""Builds a module whose parameters are on the meta device, and so take no memory."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from twinstep_lightning.adapter import Adapter
from twinstep_lightning.pretrained import networks_in

Built = TypeVar("Built", bound=nn.Module | Adapter)


def built_without_values(build: Callable[[], Built]) -> Built:
    """Calls `build`. Buffers are real.

    A constructor that needs its parameters' values, as `from_pretrained` does, gets them, and they
    are dropped afterwards.
    """
    generator = torch.get_rng_state()
    try:
        with register_module_parameter_registration_hook(_to_meta):
            return build()
    except (RuntimeError, ValueError) as error:
        if "meta" not in str(error).lower():
            raise
    torch.set_rng_state(generator)
    built = build()
    _drop_values(built.module if isinstance(built, Adapter) else built)
    return built


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    return None if parameter.is_meta else _emptied(parameter)


def _emptied(parameter: nn.Parameter) -> nn.Parameter:
    return nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def _drop_values(module: nn.Module) -> None:
    for network in networks_in(module):
        network.use_kernels = False  # Each change of mode would look for the meta device's.
    emptied = {each: _emptied(each) for each in module.parameters()}  # Tied ones stay tied.
    for layer in module.modules():
        for name, each in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(layer, name, emptied[each])
