"""Follows the values of traced tensors that depend on no input, so that code can read them."""

from typing import Any

import torch
from torch import Tensor

from twinstep_bridge import internals
from twinstep_bridge.lines import untraceable
from twinstep_bridge.randomness import DRAW

aten = torch.ops.aten
_MOST_VALUES, _MOST_TO_SPELL = 2**24, 256
_OF_UNIFORM_AND_ZERO = {
    aten.lt.Scalar: False,
    aten.le.Scalar: False,
    aten.gt.Scalar: True,
    aten.ge.Scalar: True,
}


class KnownValues:
    """Makes each operator a second time, on real values, if all its arguments have them."""

    def __init__(self) -> None:
        # Each entry holds its fake tensor, so that no other takes its id.
        self._values: dict[int, tuple[Tensor, Tensor]] = {}
        self._uniform: dict[int, Tensor] = {}
        self._outside: set[int] = set()

    def __contains__(self, tensor: Tensor) -> bool:
        return not internals.is_fake(tensor) or id(tensor) in self._values

    def has_all(self, tree: Any) -> bool:
        return all(each in self for each in internals.tensors_in(tree))

    def computed(self, func: Any, args: Any, kwargs: Any) -> Any:
        with internals.plain_tensors():
            args, kwargs = internals.map_tensors(self._value, (args, kwargs))
            return func(*args, **kwargs)

    def spelt(self, tensor: Tensor) -> str | None:
        """Returns something comparable for the present value, if it is known and small."""
        if tensor not in self or tensor.numel() > _MOST_TO_SPELL:
            return None
        with internals.plain_tensors():
            value = self._value(tensor)
            return None if value.is_meta else repr(value.to_dense().tolist())

    def make_real(self) -> None:
        """Ends a trace. A constant that the model has cached, anywhere, can then be used again."""
        for fake, real in self._values.values():
            internals.make_real(fake, real)

    def note(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        results, written = internals.tensors_in(result), written_by(func, args, kwargs)
        given = (e for e in internals.tensors_in((args, kwargs)) if e.layout == torch.strided)
        self._outside |= {internals.storage_id(e) for e in given if not internals.is_fake(e)}
        for each in (each for each in written if each in self):
            if internals.storage_id(self._value(each)) in self._outside:
                raise untraceable(
                    "changes in place a tensor that is neither a parameter nor a saved buffer",
                    "Register it with register_buffer, and leave it persistent.",
                )
        is_alias = func is aten.detach.default and id(args[0]) in self._uniform
        if is_alias or (func is DRAW and not args[2]):
            self._uniform[id(result)] = result
        elif func in _OF_UNIFORM_AND_ZERO and id(args[0]) in self._uniform and args[1] <= 0:
            # This is how LayerDrop skips no layer when its rate is 0.
            self._keep(
                results, self.computed(torch.full, (result.shape, _OF_UNIFORM_AND_ZERO[func]), {})
            )
        elif self._is_constant(func, args, kwargs, results):
            is_new = func is aten.lift_fresh.default
            values = self.computed(aten.clone.default if is_new else func, args, kwargs)
            if "empty" in func.overloadpacket.__name__:  # It would hold other numbers each time.
                self.computed(aten.zero_.default, (values,), {})
            self._keep(results, values)
        elif written:
            self._forget(written)

    def _is_constant(self, func: Any, args: Any, kwargs: Any, results: list[Tensor]) -> bool:
        if func.namespace != "aten" or torch.Tag.nondeterministic_seeded in func.tags:
            return False
        is_small = func.is_view or sum(each.numel() for each in results) <= _MOST_VALUES
        return bool(results) and is_small and self.has_all((args, kwargs))

    def _value(self, tensor: Tensor) -> Tensor:
        return self._values[id(tensor)][1] if internals.is_fake(tensor) else tensor

    def _keep(self, results: list[Tensor], values: Any) -> None:
        for fake, real in zip(results, internals.tensors_in(values), strict=True):
            self._values[id(fake)] = fake, real

    def _forget(self, written: list[Tensor]) -> None:
        self._uniform.clear()
        if gone := {internals.storage_id(self._value(each)) for each in written if each in self}:
            self._values = {
                key: pair
                for key, pair in self._values.items()
                if internals.storage_id(pair[1]) not in gone
            }


def written_by(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """Returns the arguments that an operator changes in place."""
    if func is aten.native_batch_norm.default and args[5]:
        return internals.tensors_in(args[3:5])  # Its schema omits the running statistics.
    if not (schema := internals.schema(func)).is_mutable:
        return []
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    written = (each for each in schema.arguments if each.alias_info and each.alias_info.is_write)
    return internals.tensors_in([given.get(each.name) for each in written])
