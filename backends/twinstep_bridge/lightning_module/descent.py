"""Makes the updates of torch's SGD, Adam and AdamW on the devices, by torch's own formulas.

The optimizer itself stays on the host. It holds the groups, the step counts and the mirrors of the
moments, so schedulers, hooks and checkpoints find it as they would under Lightning.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor, nn

from twinstep import terminal
from twinstep.contracts.backend_config import BackendConfig
from twinstep_bridge import internals
from twinstep_bridge.lightning_module.mirror import Mirror
from twinstep_jax import tuning
from twinstep_jax.twin import Arrays

_KNOWN = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)
_MOMENTUM, _MEAN, _SQUARE, _PEAK = "momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"


class _Rule(NamedTuple):
    """Holds what shapes a parameter's update. Its numbers are arguments."""

    slots: tuple[str, ...]
    maximize: bool
    nesterov: bool = False


def move_updates_to_devices(
    optimizer: Any, parameters: Mapping[str, nn.Parameter], mirror: Mirror, settings: BackendConfig
) -> None:
    """Lets `optimizer.step` update the arrays. An optimizer that is not known runs on the host."""
    if type(optimizer) not in _KNOWN or any(each.is_complex() for each in parameters.values()):
        terminal.warn(
            f"{type(optimizer).__name__} runs on the host, so every step copies the weights and "
            "their gradients. On backend=jax, SGD, Adam and AdamW of real weights are quicker."
        )
        return
    descent = _Descent(parameters, mirror, tuning.compiler_options(settings))
    optimizer.register_step_pre_hook(descent.step)
    optimizer.register_step_post_hook(descent.show_gradients)


class _Descent:
    def __init__(
        self, parameters: Mapping[str, nn.Parameter], mirror: Mirror, options: Any
    ) -> None:
        self._names, self._mirror = {id(p): name for name, p in parameters.items()}, mirror
        self._hidden: list[tuple[Tensor, Tensor]] = []
        self._program = functools.cache(functools.partial(_program, options))

    def step(self, optimizer: Any, *_: Any) -> None:
        """Makes the update, and hides the gradients so that torch's own finds nothing to do."""
        prepare = _for_sgd if isinstance(optimizer, torch.optim.SGD) else _for_adam
        rules, rows, tensors, gradients = [], [], {}, {}
        with internals.unwatched():
            for group in optimizer.param_groups:
                for weight in (each for each in group["params"] if each.grad is not None):
                    name, state = self._names[id(weight)], optimizer.state.get(weight, {})
                    rule, numbers = prepare(group, state)
                    for slot in rule.slots:
                        if state.get(slot) is None:
                            state[slot] = torch.zeros_like(weight, requires_grad=False)
                        tensors[f"optimizer/{slot}/{name}"] = state[slot]
                    if state:
                        optimizer.state[weight] = state
                    tensors[f"model/{name}"], gradients[f"gradient/{name}"] = weight, weight.grad
                    rules.append((name, rule))
                    rows.append(numbers)
                    self._hidden.append((weight, weight.grad))
                    weight.grad = None
            arrays, slopes = self._mirror.arrays(tensors), self._mirror.arrays(gradients)
            program = self._program(tuple(rules), *((n, a.sharding) for n, a in arrays.items()))
            self._mirror.update(tensors, program(arrays, slopes, np.array(rows, np.float32)))

    def show_gradients(self, *_: Any) -> None:
        with internals.unwatched():
            for weight, gradient in self._hidden:
                weight.grad = gradient
        self._hidden.clear()


def _for_sgd(group: Mapping[str, Any], state: dict[str, Any]) -> tuple[_Rule, list[float]]:
    rule = _Rule((_MOMENTUM,) if group["momentum"] else (), group["maximize"], group["nesterov"])
    share = 1.0 if state.get(_MOMENTUM) is None else 1 - group["dampening"]
    return rule, [float(group["lr"]), float(group["weight_decay"]), group["momentum"], share]


def _for_adam(group: Mapping[str, Any], state: dict[str, Any]) -> tuple[_Rule, list[float]]:
    rule = _Rule((_MEAN, _SQUARE, *[_PEAK] * group["amsgrad"]), group["maximize"])
    state["step"] = torch.tensor(step := float(state.get("step", 0)) + 1)
    lr, decay, first, second = map(float, (group["lr"], group["weight_decay"], *group["betas"]))
    decay, kept = (0.0, 1 - lr * decay) if group["decoupled_weight_decay"] else (decay, 1.0)
    size, correction = lr / (1 - first**step), (1 - second**step) ** 0.5
    return rule, [size, decay, kept, 1 - first, second, 1 - second, correction, group["eps"]]


def _program(options: Any, rules: tuple[tuple[str, _Rule], ...], *shardings: Any) -> Any:
    def update(arrays: Arrays, gradients: Arrays, numbers: jax.Array) -> Arrays:
        new: Arrays = {}
        for number, (name, rule) in enumerate(rules):
            keys = [f"model/{name}", *(f"optimizer/{slot}/{name}" for slot in rule.slots)]
            own = [arrays[key] for key in keys]
            found = _updated(rule, own, gradients[f"gradient/{name}"], numbers[number])
            new |= {k: each.astype(arrays[k].dtype) for k, each in zip(keys, found, strict=True)}
        return new

    return jax.jit(
        update, donate_argnums=0, out_shardings=dict(shardings), compiler_options=options
    )


# Under a jit of its own, a rule is traced once for each shape and not for each parameter.
@functools.partial(jax.jit, static_argnums=0)
def _updated(rule: _Rule, own: list[jax.Array], gradient: jax.Array, numbers: Any) -> list[Any]:
    (weight, *slots), (size, decay, *rest) = own, numbers
    gradient = (-gradient if rule.maximize else gradient) + decay * weight
    if not slots:
        return [weight - size * gradient]
    if _MOMENTUM in rule.slots:
        momentum, share = rest
        buffer = slots[0] * momentum + share * gradient
        return [weight - size * (gradient + momentum * buffer if rule.nesterov else buffer), buffer]
    kept, to_mean, of_square, to_square, correction, eps = rest
    mean = slots[0] + to_mean * (gradient - slots[0])
    squares = [slots[1] * of_square + to_square * gradient * gradient]
    squares += [jnp.maximum(peak, squares[0]) for peak in slots[2:]]
    change = mean / (jnp.sqrt(squares[-1]) / correction + eps)
    return [weight * kept - size * change, mean, *squares]
