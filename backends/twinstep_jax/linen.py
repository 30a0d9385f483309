"""Holds a Flax Linen module and its variables as an NNX module, which is what a twin is."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import errors, linen, nnx

from twinstep.contracts.data import Batch
from twinstep.contracts.draws import stable_hash
from twinstep.contracts.outputs import Knobs
from twinstep.contracts.tensors import Shape
from twinstep.contracts.trees import rebuilt
from twinstep.errors import UsageError, listing
from twinstep.model.modes import MODES, mode_arguments
from twinstep_jax.adapter import Adapter
from twinstep_jax.naming import Canonical, Named, kernel_matrix, renamed

_KINDS = {"params": nnx.Param, "batch_stats": nnx.BatchStat}
_PRODUCTS = (linen.Dense, linen.DenseGeneral, linen.Einsum, linen.Conv, linen.ConvTranspose)
_NORMS = (linen.LayerNorm, linen.GroupNorm, linen.RMSNorm, linen.BatchNorm, linen.InstanceNorm)
_FAMILIES = {"product": (linen.Dense, linen.Conv), "embedding": (linen.Embed,), "norm": _NORMS}
_SWITCHES = {linen.BatchNorm: "use_running_average", linen.Dropout: "deterministic"}

Path = tuple[str, ...]


@dataclass(eq=False)
class _Structure:
    """Holds what `init` showed of a module. NNX takes it for one static value."""

    module: linen.Module
    streams: set[str] = field(default_factory=lambda: {"params", "dropout"})
    families: dict[Path, str] = field(default_factory=dict)
    kernels: dict[Path, tuple[Shape, int]] = field(default_factory=dict)
    """Holds the shape of each product's kernel, and how many of its axes are outputs."""
    tree: Any = None


class _Held(Named):
    """Holds one variable. A twin sets `use_running_average` if it is a frozen statistic."""

    def __init__(self, variable: nnx.Variable[Any], canonical: Canonical, layer: Path) -> None:
        self.variable, self.canonical, self.layer = variable, canonical, layer
        self.use_running_average = False


class LinenModule(nnx.Module):
    """Applies a Linen `module` to its `variables`, in the mode that `train()` or `eval()` set."""

    def __init__(self, module: linen.Module, rngs: nnx.Rngs, *args: Any, **kwargs: Any) -> None:
        """Initialises the module, whose `__call__` is given `args` and `kwargs`."""
        self.structure, self.deterministic = _Structure(module), False
        self.dtype: Any = None
        """Sets the type of the products that have none of their own."""
        variables = _state(self._init(rngs(), args, kwargs))
        leaves, self.structure.tree = jax.tree.flatten_with_path(variables)
        self.held = nnx.List([self._hold(keys, value) for keys, value in leaves])
        if len({each.canonical.name for each in self.held}) < len(leaves):
            raise UsageError(f"Two variables of {type(module).__name__} have the same path.")
        self.rngs = nnx.Rngs(rngs())

    @property
    def module(self) -> linen.Module:
        return self.structure.module

    @property
    def variables(self) -> dict[str, Any]:
        """Returns the collections, as `module.apply` takes them."""
        values = [each.variable.get_value() for each in self.held]
        return dict(jax.tree.unflatten(self.structure.tree, values))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.apply("__call__", *args, **kwargs)

    def apply(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a method of the module. In training, the variables that it changes are kept."""
        module, mode = _in_mode(self.module, method, training := not self.deterministic)
        variables, rngs = self.variables, self._keys(self.rngs())
        mutable = linen.DenyList(["params"] if training else ["params", "batch_stats"])
        with linen.intercept_methods(self._configure):
            result, changed = module.apply(
                variables, *args, **mode | kwargs, method=method, rngs=rngs, mutable=mutable
            )
        if training:
            moved = dict(jax.tree.leaves_with_path(changed))
            for held, (path, _) in zip(
                self.held, jax.tree.leaves_with_path(variables), strict=True
            ):
                if path in moved:
                    held.variable.set_value(moved[path])
        return result

    def _keys(self, key: jax.Array) -> dict[str, jax.Array]:
        return {n: jax.random.fold_in(key, stable_hash(n) % 2**31) for n in self.structure.streams}

    def _init(self, key: jax.Array, args: Any, kwargs: Any) -> Any:
        module, mode = _in_mode(self.module, "__call__", training=True)
        survey = functools.partial(self._survey, bool(mode) or module is not self.module)
        while True:
            keys = self._keys(key)
            try:
                with linen.intercept_methods(survey):
                    return module.init(keys, *args, **mode | kwargs)
            except errors.InvalidRngError:  # Inside `nn.scan`, a new stream cannot borrow a key.
                if keys.keys() == self.structure.streams:
                    raise

    def _survey(self, has_mode: bool, call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        """Notes each layer's type and the random streams that it asks for, while `init` runs."""
        layer = context.module
        if not has_mode and context.method_name == "__call__":
            _refuse_own_mode(self.module, layer, args, kwargs)
        for family, kinds in _FAMILIES.items():
            if isinstance(layer, kinds):
                self.structure.families[layer.path] = family
        for name in ("make_rng", "has_rng"):
            own = functools.partial(getattr(type(layer), name), layer)
            object.__setattr__(layer, name, functools.partial(self._note_stream, own))
        result = self._configure(call, args, kwargs, context, frozen=False)
        if context.method_name == "__call__" and (outputs := _output_axes(layer)):
            kernel = linen.meta.unbox(layer.get_variable("params", "kernel"))
            self.structure.kernels[layer.path] = np.shape(kernel), outputs
        return result

    def _note_stream(self, ask: Callable[[str], Any], name: str = "params") -> Any:
        self.structure.streams.add(name)
        return ask(name)

    def _configure(
        self, call: Any, args: Any, kwargs: Any, context: Any, frozen: bool = True
    ) -> Any:
        """Adjusts a layer before it is called. It is a copy, which lasts for one `apply`."""
        layer = context.module
        if context.method_name != "__call__":
            return call(*args, **kwargs)
        if isinstance(layer, _PRODUCTS) and layer.dtype is None and self.dtype:
            object.__setattr__(layer, "dtype", self.dtype)
            result = call(*args, **kwargs)
            object.__setattr__(layer, "dtype", None)
            # The module was written for this type, and `nn.scan` refuses a carry that changes it.
            return result.astype(jnp.result_type(layer.param_dtype, *args[:1]))
        if (switch := _switch_of(layer)) and _given(layer, switch, args, kwargs) is None:
            args, kwargs = args[:1], kwargs | {switch: self.deterministic}
        if isinstance(layer, linen.BatchNorm):
            # The step sees the global batch, and has no named axis.
            object.__setattr__(layer, "axis_name", None)
            if frozen and any(h.use_running_average and h.layer == layer.path for h in self.held):
                object.__setattr__(layer, "use_running_average", None)
                args, kwargs = args[:1], kwargs | {"use_running_average": True}
        return call(*args, **kwargs)

    def _hold(self, keys: Any, value: Any) -> _Held:
        collection, *path = jax.tree_util.keystr(keys, simple=True, separator="\n").split("\n")
        layer, value = tuple(path[:-1]), jnp.asarray(value)
        leaf, axes = renamed(self.structure.families.get(layer), path[-1], value.ndim)
        parts = [*layer, *[collection] * (collection not in _KINDS), leaf]
        shape, outputs = self.structure.kernels.get(layer, ((), 0))
        matrix = None
        # `nn.scan` may stack kernels along an axis other than the first.
        if path[-1] == "kernel" and shape and value.shape[-len(shape) :] == shape:
            matrix = kernel_matrix(len(shape) - outputs, outputs, value.ndim, axes)
        canonical = Canonical(".".join(parts).replace("/", "."), axes, matrix)
        return _Held(_KINDS.get(collection, nnx.Variable)(value), canonical, layer)


def _output_axes(layer: linen.Module) -> int:
    """Counts the last axes of a layer's kernel that are its outputs, if all others are inputs."""
    if isinstance(layer, linen.DenseGeneral):
        return 0 if layer.batch_dims else np.size(layer.features)
    if isinstance(layer, linen.ConvTranspose):
        return 0 if layer.transpose_kernel else 1
    return 1 if isinstance(layer, linen.Dense | linen.Conv) else 0


def _state(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out what lasts for one call: perturbations, and the tuples that `sow` collects."""

    def is_sown(collection: Any) -> bool:
        leaves = jax.tree.leaves(collection, lambda each: type(each) is tuple)
        return all(type(each) is tuple for each in leaves)

    return {
        name: each
        for name, each in linen.meta.unbox(dict(variables)).items()
        if name == "params" or not (name == "perturbations" or is_sown(each))
    }


def _in_mode(module: Any, method: str, training: bool) -> tuple[Any, dict[str, bool]]:
    """Returns the module with its fields for the mode set, and the arguments for the mode."""
    function = getattr(type(module), method)
    arguments, parameters = (
        mode_arguments(function, training),
        inspect.signature(function).parameters,
    )
    fields = {
        n: training == means for n, means in MODES.items() if n in module.__dataclass_fields__
    }
    # `merge_param` takes the mode from a field or from an argument, and refuses to get both.
    for name in fields.keys() & arguments.keys():
        if getattr(module, name) is None:
            del fields[name]
        elif parameters[name].default is None:
            del arguments[name]
    return module.clone(**fields) if fields else module, arguments


def _switch_of(layer: linen.Module) -> str | None:
    return next((name for kind, name in _SWITCHES.items() if isinstance(layer, kind)), None)


def _given(layer: linen.Module, switch: str, args: Any, kwargs: Any) -> Any:
    choices = getattr(layer, switch), *args[1:2], kwargs.get(switch)
    return next((each for each in choices if each is not None), None)


def _refuse_own_mode(module: linen.Module, layer: Any, args: Any, kwargs: Any) -> None:
    """Refuses a layer that would stay in one mode, since the module cannot be told the mode."""
    switch = _switch_of(layer)
    if (
        switch
        and _given(layer, switch, args, kwargs) is not None
        and getattr(layer, "rate", None) != 0
    ):
        raise UsageError(
            f"{type(module).__name__} sets `{switch}` of {'.'.join(layer.path)}, but cannot be "
            "told whether it is training. Give it a field, or its __call__ an argument, with one "
            f"of these names: {listing(MODES)}."
        )


class _PlainAdapter(Adapter):
    """Calls a Linen module whose methods take the batch and, if they ask for them, the knobs."""

    def methods(self, module: Any) -> frozenset[str]:
        return super().methods(module.module)

    def call(self, module: Any, method: str, batch: Batch, knobs: Knobs, training: bool) -> Any:
        return module.apply(method, *_arguments(module.module, method, batch, knobs))


def _arguments(module: linen.Module, method: str, batch: Batch, knobs: Knobs) -> tuple[Any, ...]:
    _, _, *others = inspect.signature(getattr(type(module), method)).parameters.values()
    takes_knobs = any(
        each.kind == each.POSITIONAL_OR_KEYWORD
        and (each.name == "knobs" or (each.default is each.empty and each.name not in MODES))
        for each in others[:1]
    )
    return (rebuilt(batch), knobs) if takes_knobs else (rebuilt(batch),)


class _AnyKnobs(Knobs):
    """Stands in for the knobs while `init` runs, when the schedule is not known."""

    def __missing__(self, name: str) -> jax.Array:
        return jnp.ones(())


def plain_twin(
    module: linen.Module, example: Batch, knobs: Mapping[str, float], rngs: nnx.Rngs
) -> tuple[LinenModule, Adapter]:
    """Initialises a module that maps a batch to its outputs, given an example of the columns."""
    columns, values = jax.tree.map(jnp.asarray, (example, dict(knobs)))
    arguments = _arguments(module, "__call__", columns, _AnyKnobs(values))
    return LinenModule(module, rngs, *arguments), _PlainAdapter()
