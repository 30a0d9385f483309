"""torch's optimizers give the same weights when their updates are made on JAX's devices."""

import copy

import jax
import pytest
import torch
from torch import nn

from twinstep.contracts.backend_config import BackendConfig
from twinstep_bridge.lightning_module.descent import move_updates_to_devices
from twinstep_bridge.lightning_module.mirror import Mirror
from twinstep_jax.layout import Layout

SGD = [
    {},
    {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1},
    {"momentum": 0.8, "nesterov": True, "maximize": True},
]
ADAM = [{}, {"amsgrad": True, "betas": (0.3, 0.5)}, {"weight_decay": 0.2, "maximize": True}]


@pytest.mark.parametrize(("kind", "groups"), [("SGD", SGD), ("Adam", ADAM), ("AdamW", ADAM)])
def test_weights_and_moments_are_torchs(kind, groups):
    torch.manual_seed(0)
    ours = [nn.Parameter(torch.randn(5)) for _ in groups]
    theirs, mirror = copy.deepcopy(ours), Mirror(Layout(jax.devices()[:1], (1, 1)))
    optimizers = [
        getattr(torch.optim, kind)(
            [{"params": [p], **own} for p, own in zip(weights, groups, strict=True)], lr=0.1
        )
        for weights in (ours, theirs)
    ]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.8) for each in optimizers]
    named = {str(n): p for n, p in enumerate(ours)}
    move_updates_to_devices(optimizers[0], named, mirror, BackendConfig())
    first = ours[0].detach().clone()
    for step in range(5):
        for number, (one, other) in enumerate(zip(ours, theirs, strict=True)):
            is_idle = number == 1 and step < 2
            one.grad = other.grad = None if is_idle else torch.randn(5) / (1 + step)
        for each in (*optimizers, *schedulers):
            each.step()
    assert torch.equal(ours[0], first), "nothing has looked, so nothing is copied to the host"
    with mirror:
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(*(each.state_dict()["state"] for each in optimizers))
