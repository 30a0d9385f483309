"""Fingerprints classes and functions of `__main__`, along with the globals that they use.

A pickle would not do: it holds file names, line numbers and addresses, which differ when the same
cell runs again.
"""

import copyreg
import dis
import hashlib
import inspect
import pickle
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

_ATOMS = (type(None), bool, int, float, complex, str, type(Ellipsis))
_INCIDENTAL = {
    *("__dict__", "__weakref__", "__doc__", "__firstlineno__", "__slotnames__"),
    *("_abc_impl", "__annotations__", "__dataclass_fields__", "__dataclass_params__"),
}
"""Names the members of a class that only repeat others, or that Python fills as it runs."""


class CodeDigest:
    def __init__(self, root: object) -> None:
        self.files: set[str] = set()
        """Names the files and cells that the code is in."""
        self.annotated: dict[str, Any] = {}
        """Holds the members of `__main__` that annotations name in text, which pickling misses."""
        self._known: dict[int, tuple[object, bytes]] = {}
        self.hexadecimal = self._of(root).hex()[:16]

    def _of(self, value: Any) -> bytes:
        if type(value) in _ATOMS:
            return hashlib.sha256(ascii(value).encode()).digest()
        if isinstance(value, bytes | bytearray | pickle.PickleBuffer):
            return hashlib.sha256(memoryview(value).tobytes("A")).digest()
        if id(value) not in self._known:
            self._known[id(value)] = value, b"under way"  # A method may refer to its class.
            parts = [type(value).__qualname__, *self._parts(value)]
            self._known[id(value)] = value, hashlib.sha256(b"".join(map(self._of, parts))).digest()
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> list[Any]:
        if type(value) in (list, tuple):
            return list(value)
        if type(value) in (dict, types.MappingProxyType):
            return list(value.items())
        if isinstance(value, set | frozenset):
            return sorted(map(self._of, value))
        if isinstance(value, types.ModuleType):
            return [value.__name__]
        if isinstance(value, type | types.FunctionType):
            if _is_imported(value):
                return [value.__module__, value.__qualname__]
            return self._class(value) if isinstance(value, type) else self._function(value)
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if wrapped := inspect.getattr_static(value, "__wrapped__", None):
            return [getattr(value, "__wrapped__", wrapped)]
        if hasattr(type(value), "untyped_storage"):  # torch pickles a tensor with its address.
            tensor = value.detach().cpu().to_dense()
            is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
            return [str(tensor.dtype), (tensor.float() if is_narrow else tensor).numpy()]
        return _reduced(value)

    def _class(self, kind: type) -> list[Any]:
        members = {name: each for name, each in vars(kind).items() if name not in _INCIDENTAL}
        self._note(vars(kind).get("__annotations__", {}))
        return [kind.__qualname__, kind.__bases__, sorted(members.items())]

    def _function(self, function: types.FunctionType) -> list[Any]:
        self.files.add(function.__code__.co_filename)
        self._note(function.__annotations__)
        names = sorted(set(_globals_read(function.__code__)) & function.__globals__.keys())
        is_users = function.__globals__.get("__name__") == "__main__"
        used = {name: function.__globals__[name] for name in names if is_users}
        enclosed = [_contents(cell) for cell in function.__closure__ or ()]
        defaults = function.__defaults__, function.__kwdefaults__
        return [function.__code__, defaults, enclosed, used]

    def _note(self, annotations: Mapping[str, Any]) -> None:
        namespace = vars(sys.modules["__main__"])
        texts = " ".join(each for each in annotations.values() if isinstance(each, str))
        for name in sorted(set(re.findall(r"\w+", texts)) & namespace.keys()):
            self.annotated[name] = namespace[name]
            self._of(namespace[name])


def _is_imported(value: type | types.FunctionType) -> bool:
    is_local = "<" in value.__qualname__  # A library's decorator may wrap the user's function.
    home = value.__globals__ if isinstance(value, types.FunctionType) else {}
    return "__main__" not in (value.__module__, home.get("__name__")) and not is_local


def _globals_read(code: types.CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
        elif isinstance(instruction.argval, types.CodeType):
            yield from _globals_read(instruction.argval)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _reduced(value: Any) -> list[Any]:
    """Returns what pickle would rebuild an object from."""
    reducer = copyreg.dispatch_table.get(type(value))
    try:
        parts = reducer(value) if reducer else value.__reduce_ex__(5)
    except (TypeError, pickle.PicklingError):
        return []  # If cloudpickle cannot send it either, that is reported then.
    if isinstance(parts, str):
        return [parts]
    return [list(each) if isinstance(each, Iterator) else each for each in parts]
