"""What a model does is traced as torch does it, or is explained with its line."""

import functools
import random
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import distributions, nn
from torch.utils.checkpoint import checkpoint

from bridged import assert_agrees, both_ways
from twinstep import UsageError
from twinstep.contracts.backend_config import BackendConfig
from twinstep_bridge import register, registry
from twinstep_bridge.eager_check import check_against_eager
from twinstep_bridge.tracing import Call, trace
from twinstep_bridge.twin import BridgedTwin

X = torch.linspace(-1, 2, 12).reshape(4, 3)
CALLS = []


def schedule():
    steps = 0

    def is_warm():
        nonlocal steps
        steps += 1  # <
        return steps > 100

    return is_warm


class Holder(nn.Module):
    """Has state of every kind, and runs the function that it is given."""

    def __init__(self, function):
        super().__init__()
        self.linear, self.tied, self.drop = nn.Linear(3, 3), nn.Linear(3, 3), nn.Dropout(0.5)
        self.tied.weight, self.norm = self.linear.weight, nn.BatchNorm1d(3)
        self.register_buffer("total", torch.zeros(3))
        self.register_buffer("unsaved", torch.arange(3.0), persistent=False)
        self.function, self.listed = function, [self.linear.bias]
        self.steps, self.last, self.ready, self.rng = 0, None, False, np.random.default_rng(0)
        self.record, self.schedule = types.SimpleNamespace(steps=0), schedule()
        self.linear.bias.register_hook(lambda gradient: 3 * gradient)

    def forward(self, x, *_):
        return self.function(self, x)


def with_state_and_constants(self, x):
    self.total = 0.9 * self.total + x.detach().mean(0)
    if self.last is None:
        self.last = torch.arange(3).cos()  # a cache
    self.seen = y = self.norm(self.tied(self.linear(x))) * self.last  # kept to be looked at
    if self.unsaved.sum() > 2 and not torch.rand([]) < 0.0:
        y = y * self.unsaved.max().item()
    return y + self.total


def recomputed(self, x):
    def block(x):
        return self.drop(self.norm(self.linear(self.drop(x))))

    return checkpoint(block, checkpoint(block, x, use_reentrant=False), use_reentrant=True)


@functools.cache
def table(size):
    return torch.from_numpy(np.cos(torch.arange(float(size)).numpy())) * 2


def variational(self, x):
    posterior, total = distributions.Normal(self.linear(x), 0.5), torch.tensor(1.0)
    total += distributions.kl_divergence(posterior, distributions.Normal(0.0, 1.0)).mean()
    return posterior.rsample() * table(3).clone().add_(total)


@pytest.mark.parametrize("function", [with_state_and_constants, recomputed, variational])
def test_it_agrees_with_eager_torch(function):
    assert_agrees(module := Holder(function), X, module=module, tolerance=1e-3)
    assert module.last is None and not module.total.any()


def test_recomputation_gives_the_gradient_of_the_forward_passes_dropout():
    def function(x):
        return checkpoint(lambda x: nn.functional.dropout(x) * x, x, use_reentrant=False)

    _, ((y,), slopes, _) = both_ways(function, torch.ones(200))
    assert 50 < (y == 0).sum() < 150 and np.array_equal(y == 0, slopes["input 0"] == 0)


@pytest.mark.system
def test_draws_have_their_distributions_and_follow_the_key():
    def draws(_):
        size, weights = (4000,), torch.tensor([1.0, 0.0, 3.0])
        return None, [
            torch.rand(size),
            torch.rand(size, dtype=torch.bfloat16),
            torch.randn_like(torch.ones(size)),
            torch.randint(2, 7, size),
            torch.empty(size).uniform_(-3, 1),
            torch.empty(size).exponential_(2),
            torch.normal(torch.ones(size), 3.0),
            torch.bernoulli(torch.full(size, 0.2)),
            torch.multinomial(weights, 4000, replacement=True),
            torch.randperm(4000) / 4000,
            distributions.Gamma(3.0, 2.0).sample(size),
            distributions.Beta(0.2, 0.6).sample(size),
        ]

    lowered = jax.jit(trace(Call(nn.Module(), draws), {}).__call__)
    found, others = (np.array(lowered({}, jax.random.key(n))[1], float) for n in (0, 1))
    means = [0.5, 0.5, 0, 4, -1, 0.5, 1, 0.2, 1.5, 0.5, 1.5, 0.25]
    spreads = np.sqrt([1 / 12, 1 / 12, 1, 2, 4 / 3, 0.25, 9, 0.16, 0.75, 1 / 12, 0.75, 5 / 48])
    assert (np.abs(found.mean(1) - means) < 0.06 * spreads).all()
    assert found.std(1) == pytest.approx(spreads, rel=0.06) and found[1].max() < 1
    correlations = np.corrcoef(np.concatenate([found, others])) - np.eye(24)
    assert np.abs(correlations).max() < 0.07


def branching(self, x):
    return x if x.sum() > 0 else -x  # <


def reading(self, x):
    return x * x.max().item()  # <


def selecting(self, x):
    return x[x > 0]  # <


def in_numpy(self, x):
    return torch.from_numpy(np.sin(x.detach().numpy()))  # <


def counting(self, x):
    y = self.linear(x)
    self.steps += 1  # <
    return y


def collecting(self, x):
    CALLS.append(1)  # <
    return x


def remembering(self, x):
    y = self.linear(x) + (0 if self.last is None else self.last)
    self.last = y.detach()  # <
    return y


def initialising(self, x):
    if not self.ready:
        self.total.copy_(x.detach().mean(0))  # <
        self.ready = True
    return x - self.total


def tossing(self, x):
    return x.flip(0) if random.random() < 0.5 else x  # <


def mixing(self, x):
    share = self.rng.beta(1, 1)  # <
    return x * share


def seeding(self, x):
    torch.manual_seed(0)
    return x + torch.randn_like(x)  # <


def clamping(self, x):
    self.linear.weight.data.clamp_(-1, 1)  # <
    return self.linear(x)


def replacing(self, x):
    self.total.data = x.mean(0)  # <
    return x


def accumulating(self, x):
    self.unsaved[:2] += 1  # <
    return x


def counting_in_a_tensor(self, x):
    self.unsaved = self.unsaved + 1  # <
    return x * (self.unsaved[0] > 100)


def counting_in_a_record(self, x):
    self.record.steps += 1  # <
    return x


def counting_in_a_closure(self, x):
    return x * self.schedule()


class Reversal(torch.autograd.Function):
    steps = 0

    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        Reversal.steps += 1  # <
        return -gradient * min(1, Reversal.steps // 100)


def reversing(self, x):
    return Reversal.apply(x)


def switching(self, x):
    y = x * self.steps  # <
    self.steps = 1
    return y


def unseeded(self, x):
    return x * np.random.default_rng().random()  # <


def measuring_gradients(self, x):
    def hook(gradient):
        self.total.add_(gradient.sum(0))  # <

    (y := self.linear(x)).register_hook(hook)
    return y


def normalising(self, x):
    return nn.functional.batch_norm(x, self.unsaved, self.unsaved, training=True)  # <


def catching(self, x):
    try:
        return x / x.max().item()  # <
    except Exception:
        return x


def formatting(self, x):
    print(f"{x.sum():.3f}")  # <
    return x


def through_a_list(self, x):
    return x + self.listed[0]  # <


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (branching, "reads a tensor's value"),
        (reading, "reads a tensor's value"),
        (selecting, "shape depends on the data"),
        (in_numpy, "hands a tensor to NumPy"),
        (counting, "carries self.steps"),
        (collecting, "carries CALLS"),
        (remembering, "carries self.last"),
        (initialising, "once it has set self.ready"),
        (tossing, "draws from Python's random"),
        (mixing, "draws from self.rng"),
        (seeding, "seeded torch itself"),
        (clamping, "changes its parameter linear.weight"),
        (replacing, "assigns to a tensor's .data"),
        (accumulating, "neither a parameter nor a saved buffer"),
        (counting_in_a_tensor, "carries self.unsaved"),
        (counting_in_a_record, "carries self.record.steps"),
        (counting_in_a_closure, "carries self.schedule.steps"),
        (reversing, "carries Reversal.steps"),
        (switching, "once it has set self.steps"),
        (unseeded, "a Python value that changes"),
        (measuring_gradients, "changes total in the backward pass"),
        (normalising, "neither a parameter nor a saved buffer"),
        (catching, "reads a tensor's value"),
        (formatting, "reads a tensor's value"),
        (through_a_list, "reaches linear.bias through a list"),
    ],
)
def test_what_a_trace_would_get_wrong_is_explained_with_its_line(function, cause):
    module = Holder(function)
    with pytest.raises(UsageError, match=re.escape(cause)) as caught:
        both_ways(module, X, module=module)
    assert re.search(r"test_tracing.py:\d+: .*# <\n.*backend=lightning", str(caught.value))


@torch.library.custom_op("bridge_tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


double.register_fake(torch.empty_like)
double.register_autograd(lambda context, gradient: double(gradient))


@pytest.fixture
def users_table(monkeypatch):
    monkeypatch.setattr(registry, "_USERS", {})


def test_missing_operators_are_listed_at_once_and_can_be_registered(users_table):
    def function(x):
        y = double(x)
        return y + torch.special.airy_ai(x.detach())

    with pytest.raises(UsageError, match="no lowering for 2 ") as caught:
        both_ways(function, X)
    assert re.search(r"bridge_tests.double.default, at \S+: y = double\(x\)", str(caught.value))
    assert re.search(r"airy_ai.default, at \S+: return y", str(caught.value))
    register(torch.ops.bridge_tests.double)(lambda x: x + x)
    assert_agrees(double, X)


@pytest.mark.parametrize(("name", "kind"), [("weight", "parameter"), ("running_var", "buffer")])
def test_a_view_of_a_parameter_or_a_buffer_is_refused(name, kind):
    layer = nn.BatchNorm1d(2)
    layer.first = getattr(layer, name).detach()[:1]
    with pytest.raises(UsageError, match=rf"keeps in self\.first a view of its {kind} {name}"):
        BridgedTwin(lambda: layer, BackendConfig(), seed=0, empty=False)


@pytest.mark.system
def test_a_compiled_layer_with_a_spectral_norm_is_traced():
    layer = torch.compile(nn.utils.spectral_norm(nn.Linear(3, 3)), backend="eager")
    BridgedTwin(lambda: layer, BackendConfig(), seed=0, empty=False)
    assert_agrees(layer, X, module=nn.Sequential(layer))


def test_a_buffer_of_whole_numbers_cannot_take_a_fraction():
    def function(x):
        layer.num_batches_tracked = layer.num_batches_tracked + 0.5
        return x

    with pytest.raises(UsageError, match="changes the type of num_batches_tracked"):
        both_ways(function, X, module=(layer := nn.BatchNorm1d(3)))


def checked(function):
    twin = BridgedTwin(lambda: Holder(function), BackendConfig(), seed=0, empty=False)
    weights = {name: each.read() for name, each in twin.built_values().items()}
    batch = {"x": X.numpy(), "n": np.arange(4) + 70_000, "weight": np.ones(4, np.float32)}
    batch["text"] = np.array(["a", "b", "c", "cat"])
    check_against_eager(twin, twin.mode("__call__", (), ("main",)), weights, batch, {})


def test_text_is_neither_read_nor_returned():
    with pytest.raises(UsageError, match="reads a column of text"):
        checked(lambda self, b: {"loss": b["x"].sum(1) * sum(map(len, b["text"]))})
    with pytest.raises(UsageError, match="output 'name' is text"):
        checked(lambda self, b: {"loss": b["x"].sum(1), "name": "cat"})


def test_the_check_blames_the_trace_only_for_its_own_infinities():
    checked(lambda self, b: {"loss": b["x"][:, 0].log()})
    with (
        pytest.warns(UserWarning, match="float64"),
        pytest.raises(UsageError, match="loss differs"),
    ):
        checked(lambda self, b: {"loss": (b["x"][:, 0].double() * 99).exp().add(1).log().float()})


def test_the_check_finds_an_overflow_and_a_wrong_lowering(users_table):
    def loss(x):
        return {"loss": x.square().sum(1)}

    checked(lambda self, batch: loss(self.drop(self.linear(batch["x"]))))
    with pytest.raises(UsageError, match="output loss differs"):
        checked(lambda self, b: loss(self.linear(b["x"]) * (b["n"] ** 2 % 7)[:, None]))
    register(torch.ops.aten.tanh_backward)(lambda gradient, y: gradient * jnp.ones_like(y))
    with pytest.raises(UsageError, match=r"gradient linear\.weight differs"):
        checked(lambda self, batch: loss(self.linear(batch["x"]).tanh()))
