"""Builds the network and the loss from their nested `_target_`s."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from twinstep.config.components import instantiated, locate
from twinstep.config.fields import has_signature
from twinstep.config.kinds import derives_from
from twinstep.contracts.data import Facts
from twinstep.errors import UsageError, listing
from twinstep.model.modes import refuse_set_modes, required_modes

_BACKENDS = {"torch": "lightning", "flax": "jax"}

Node = Mapping[str, Any]


def backend_of(network: Node) -> str | None:
    """Returns the backend that a network needs, or None if only building it can tell."""
    kind = locate(network["_target_"])
    if not isinstance(kind, type):
        owner = getattr(kind, "__self__", None)  # as in `from_pretrained`
        kind = owner if isinstance(owner, type) else inspect.signature(kind).return_annotation
    packages = [base.__module__.partition(".")[0] for base in getattr(kind, "__mro__", ())]
    return next((_BACKENDS[each] for each in packages if each in _BACKENDS), None)


def build_network(network: Node, facts: Facts, backend: str, **more: Any) -> Any:
    """Builds the network. Required arguments that the config omits come from `facts` and `more`."""
    if derives_from(kind := locate(network["_target_"]), "flax.linen.module.Module"):
        refuse_set_modes(kind, network, "model.network")
        network = {**network, **required_modes(kind)}
    built = instantiated(_completed(network, {**facts, **more}, "model.network"))
    packages = {base.__module__.partition(".")[0] for base in type(built).__mro__}
    if backend not in (found := [_BACKENDS[each] for each in _BACKENDS if each in packages]):
        bridging = ", or backend.bridge=true" * (found == ["lightning"])
        way_out = (
            f"Use backend={found[0]}{bridging}."
            if found
            else "It should be a torch or Flax module."
        )
        raise UsageError(f"model.network gives a {type(built).__name__}. {way_out}")
    return built


def _completed(node: Any, known: Facts, key: str) -> Any:
    if isinstance(node, list | tuple):
        return [_completed(each, known, f"{key}.{n}") for n, each in enumerate(node)]
    if not isinstance(node, Mapping):
        return node
    filled = {name: _completed(each, known, f"{key}.{name}") for name, each in node.items()}
    if "_target_" not in node or node.get("_partial_"):
        return filled
    for name, parameter in _omitted(node).items():
        if name in known and (parameter.default is parameter.empty or name == "rngs"):
            filled[name] = known[name]
        elif parameter.default is parameter.empty:
            raise UsageError(
                f"{key}.{name} is needed, and is not among the dataset's facts "
                f"({listing(known) or 'it has none'}). Add {key}.{name}=…"
            )
    return filled


def _omitted(node: Node) -> dict[str, inspect.Parameter]:
    """Returns the named arguments of a node's target that the node does not give."""
    if not has_signature(target := locate(node["_target_"])):
        return {}
    # NNX's metaclass hides the signature of a class, but not that of its `__init__`.
    function = functools.partial(target.__init__, None) if inspect.isclass(target) else target
    parameters = inspect.signature(function).parameters.values()
    positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    given = {*node, *positional[: len(node.get("_args_", ()))]}
    named = (
        each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    )
    return {each.name: each for each in named if each.name not in given}


def build_loss(loss: Node, facts: Facts, **replaced: Any) -> Callable[..., Any]:
    """Builds a class or calls a factory. A function that lacks arguments is itself the loss."""
    node = {name: each for name, each in loss.items() if name != "_partial_"} | replaced
    lacking = [p for p in _omitted(node).values() if p.default is p.empty]
    if not isinstance(locate(loss["_target_"]), type) and (lacking[1:] or loss.get("_partial_")):
        node["_partial_"] = True
    if not callable(built := instantiated(_completed(node, facts, "model.loss"))):
        raise UsageError(f"model.loss gives a {type(built).__name__}, which cannot be called.")
    return built
