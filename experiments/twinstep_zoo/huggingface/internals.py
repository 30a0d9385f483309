"""Holds every use of transformers' private API: its renaming of weights, and its initialisers.

`from_pretrained` applies both to a whole model in memory. Here they work on one tensor at a time.
"""

import copy
import functools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from twinstep.weights import Lazy, Slices, Tensors

_NO_WEIGHTS = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$")
Sources = list[tuple[str, str, Lazy]]
"""Holds the stored name, the pattern that it matched, and the tensor."""


def as_the_model_has_them(stored: Tensors, model: PreTrainedModel) -> Tensors:
    """Returns stored tensors under the names, and in the shapes, of a model on the meta device.

    Those that the model has no use for keep their names, unless it is known to ignore them.
    """
    own, prefix = model.state_dict(), model.base_model_prefix
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    ignored = [*(model._keys_to_ignore_on_load_unexpected or ()), *_NO_WEIGHTS]
    found: Tensors = {}
    to_convert: dict[str, Sources] = {}
    for name in sorted(stored, key=dot_natural_key):  # Experts are stacked in this order.
        target, pattern = rename_source_key(name, renamings, converters, prefix, own)
        if target not in own and name in own:
            target, pattern = name, None
        if target in own and pattern:
            to_convert.setdefault(target, []).append((name, pattern, stored[name]))
        elif target in own or not any(re.search(each, target) for each in ignored):
            found[target if target in own else name] = stored[name]
    for target, sources in to_convert.items():
        converter = next(each for each in converters if sources[0][1] in each.source_patterns)
        convert = functools.partial(_converted, model, converter, target, sources)
        for name, result in convert(True).items():
            found[name] = Lazy(tuple(result.shape), functools.partial(_block, convert, name))
    return found


def _converted(
    model: PreTrainedModel, converter: WeightConverter, target: str, sources: Sources, empty: bool
) -> dict[str, torch.Tensor]:
    converter = copy.deepcopy(converter)
    for name, pattern, each in sources:
        if empty:
            tensor: Any = torch.empty(each.shape, device="meta")
        else:
            tensor = torch.from_numpy(each.read().astype(np.float32))
        converter.add_tensor(target, name, pattern, tensor)
    results = converter.convert(target, model=model, config=model.config)
    return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}


def _block(convert: Any, name: str, index: Slices) -> np.ndarray:
    return convert(False)[name].numpy()[index]


def initialise(model: PreTrainedModel, layer_name: str) -> None:
    """Runs the architecture's initialiser on a layer, and then on each layer that contains it."""
    for initialiser, layer in reversed(list(_path_to(model, layer_name))):
        initialiser._init_weights(layer)


def _path_to(model: PreTrainedModel, name: str) -> Iterator[tuple[PreTrainedModel, nn.Module]]:
    parts = name.split(".") if name else []
    for depth in range(len(parts) + 1):
        layer = model.get_submodule(".".join(parts[:depth]))
        if isinstance(layer, PreTrainedModel):
            nearest = layer
        yield nearest, layer
