"""Watches a model as it is traced: notes each operator's line, and refuses what cannot be."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from twinstep_bridge import internals
from twinstep_bridge.known import KnownValues, written_by
from twinstep_bridge.lines import Line, Untraceable, current_line, untraceable
from twinstep_bridge.randomness import DRAW

_READS_VALUE = (
    "reads a tensor's value in Python, in a branch, an assertion or .item()",
    "Choose between results with torch.where, and return metrics as tensors.",
)
_SHAPE_FROM_VALUES = (
    "makes a tensor whose shape depends on the data, with {}",
    "Keep the shape and multiply by a mask, as in (losses * mask).sum() / mask.sum().",
)


class Operation(NamedTuple):
    operator: Any
    arguments: Any
    result: Any
    line: Line | None
    constants: str
    """Spells the arguments that the trace fixes."""
    written: list[Tensor]


class Watcher(internals.TorchDispatchMode):
    def __init__(self, originals: Mapping[int, str]) -> None:
        """Takes, by id, the names of the module's real tensors, for which fake ones stand in."""
        super().__init__()
        self.known, self._originals = KnownValues(), originals
        self._lines: dict[int, Line | None] = {}
        self.operations: list[Operation] = []
        """Lists the operators that met a value that is not known."""
        self.writes: dict[int, Line | None] = {}
        """Holds the line that last changed each storage."""
        self.refusal: Untraceable | None = None
        """Holds what was raised into the model, which may have caught it."""

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return func(*args)
        try:
            return self._watched(func, args, kwargs)
        except Untraceable as refusal:
            self.refusal = refusal
            raise

    def _watched(self, func: Any, args: Any, kwargs: Any) -> Any:
        self._refuse_originals((args, kwargs))
        constants, written = self._constants(func, args, kwargs), written_by(func, args, kwargs)
        try:
            result = self._apply(func, args, kwargs)
        except internals.NEEDS_VALUE:
            raise untraceable(*_READS_VALUE) from None
        except internals.NEEDS_VALUE_FOR_SHAPE:
            what, way_out = _SHAPE_FROM_VALUES
            raise untraceable(what.format(_spelt(func)), way_out) from None
        except internals.HAS_NO_SHAPE_RULE:
            raise untraceable(
                f"calls {func}, whose result's shape torch cannot tell without running it",
                "For an operator of your own, see torch.library.register_fake.",
            ) from None
        backward = internals.backward_number()
        line = current_line() or self._lines.get(backward or -1)
        self._lines.setdefault(internals.forward_number(), line)
        recomputed = backward is not None and torch.is_grad_enabled()
        annotate({"line": line, "operator": func, "recomputed": recomputed})
        self.writes |= {internals.storage_id(e): line for e in written}
        self.known.note(func, args, kwargs, result)
        if not self.known.has_all((args, kwargs, result)):
            self.operations.append(
                Operation(func, (args, kwargs), result, line, constants, written)
            )
            _warn_of_double(func, args, result, line)
        return result

    def _constants(self, func: Any, args: Any, kwargs: Any) -> str:
        if func is DRAW or self.known.has_all((args, kwargs)):
            return ""
        return repr(internals.map_tensors(self.known.spelt, (args, kwargs)))

    def _apply(self, func: Any, args: Any, kwargs: Any) -> Any:
        if torch.Tag.data_dependent_output in func.tags and self.known.has_all((args, kwargs)):
            return self.known.computed(func, args, kwargs)
        return func(*args, **kwargs)

    def _refuse_originals(self, arguments: Any) -> None:
        for each in internals.tensors_in(arguments):
            if name := self._originals.get(id(each)):
                raise untraceable(
                    f"reaches {name} through a list, a closure or another object",
                    "Read it as an attribute of its module each time.",
                )


class FunctionWatcher(TorchFunctionMode):
    """Refuses the calls that never reach an operator."""

    def __init__(self, known: KnownValues, inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self._known = known
        # A column of text reaches a trace as rows without content.
        self._texts = [each for each in inputs if each.shape[1:] == (0,)]

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("numpy", "__array__", "__dlpack__") and internals.is_fake(args[0]):
            if args[0] not in self._known:
                raise untraceable("hands a tensor to NumPy", "Compute it with torch's operators.")
            return self._known.computed(func, args, kwargs or {})
        takes_rows = name in ("unbind", "tolist") or (
            name == "__getitem__" and type(args[1]) is int
        )
        if takes_rows and any(args[0] is each for each in self._texts):
            raise untraceable("reads a column of text", "Turn it into numbers in the dataset.")
        if name == "__format__" and args[0].ndim == 0 and args[1]:
            return format(args[0].item(), args[1])
        if name == "__set__" and func.__self__.__name__ == "data":
            raise untraceable(
                "assigns to a tensor's .data", "For a buffer, write buffer.copy_(value.detach())."
            )
        result = func(*args, **(kwargs or {}))
        if func is torch.nn.functional.one_hot:
            # Traced, it gives a row of zeros for a class that is out of range, and does not raise.
            internals.assert_later(result.any(-1).all())
        return result


def annotate(notes: Mapping[str, Any]) -> None:
    """Adds notes to the nodes that were recorded since the last call."""
    node: fx.Node
    for node in reversed(internals.graph_in_progress().nodes):
        if "notes" in node.meta:
            return
        node.meta["notes"] = notes


def _spelt(func: Any) -> str:
    name = func.overloadpacket.__name__
    return "a mask as an index" if name == "index" else name.lstrip("_")


def _warn_of_double(func: Any, args: Any, result: Any, line: Line | None) -> None:
    is_double = isinstance(result, Tensor) and result.dtype == torch.float64
    if is_double and all(each.dtype != torch.float64 for each in internals.tensors_in(args)):
        warnings.warn(f"backend=jax computes float64 in float32, at {line}", stacklevel=1)
