"""Checks writes through views, autograd's special cases, and what torch would raise for."""

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional

from bridged import assert_agrees
from twinstep_bridge.lines import Untraceable
from twinstep_bridge.tracing import Call, trace

X = torch.linspace(-1, 1, 12).view(3, 4)


def write_to_slices(x):
    y = x * 2
    y[:, 1::2] *= x[:, :2]
    y[-1] = x[0].sin()
    y[0, 0] += 1
    return y


def write_through_a_chain_of_views(x):
    y = x.clone()
    early = y[1]
    y.t()[1:].unsqueeze(0)[0, :, 1].mul_(3)
    y.view(-1)[2:7].sin_()
    y.diagonal().zero_()
    return y + early


def write_to_a_transposed_result(x):
    y = x.t().cos()
    y[1:3, 0] = x[0, :2]
    y.fill_diagonal_(2)
    return y


def write_to_parts(x):
    y = x.detach().clone()
    first, second = y.chunk(2, 1)
    first += second
    y.unbind()[1].neg_()
    y.unfold(1, 2, 2)[0].add_(1)
    return y * x


def write_under_masks(x):
    y = x.clone()
    y[y > 0.5] = 0
    y[x[:, 0] < 0] = torch.arange(4.0)
    y[:, x[1] > 0] = -1
    y[[0, 2], [1, 1]] += x[0, :2]
    return y


def write_another_type(x):
    counts = torch.zeros(3, 4, dtype=torch.long)
    counts[1:] = x[1:] * 5
    counts //= 2
    y = x.bfloat16()
    y += x
    return y.float() * counts.type_as(x)


def write_without_gradient(x):
    y = x * 2
    with torch.no_grad():
        y[0] = y[1] * 3
        scale = y.sum()
    y.data[2].clamp_(max=1)
    y.detach()[1, :2].zero_()
    return y * y * scale + x[1:2].detach() * x.data


def write_to_a_constant(x):
    total = torch.tensor([1.0, 2.0, 3.0, 4.0])
    total += x[0]
    total[1] = 0
    return total * torch.tensor(2.0).add_(1)


def write_to_out(x):
    found = torch.zeros(2, 3, 4)
    torch.add(x.detach(), 1, out=found[1])
    torch.cumsum(x.detach(), 0, out=found[0])
    return found * x


def change_shape_in_place(x):
    y = x * 2
    y.unsqueeze_(0).transpose_(0, 2).squeeze_()
    return y.add_(x.t())


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x.clone())
        context.mark_dirty(x)
        return x.mul_(3).round_()

    @staticmethod
    def backward(context, slope):
        slope = slope.clone()
        slope[context.saved_tensors[0].abs() > 0.5] = 0
        return slope


def use_a_function_and_a_hook_on_views(x):
    y = x * 1
    StraightThrough.apply(y[1:])
    row = y[0]
    row.register_hook(lambda slope: slope.flip(0))
    return y * row


def differentiate_twice(x):
    (slope,) = torch.autograd.grad((x[:, 1:].tanh() ** 2).sum(), x, create_graph=True)
    return slope.norm(dim=1)


SNIPPETS = [
    write_to_slices,
    write_through_a_chain_of_views,
    write_to_a_transposed_result,
    write_to_parts,
    write_under_masks,
    write_another_type,
    write_without_gradient,
    write_to_a_constant,
    write_to_out,
    change_shape_in_place,
    use_a_function_and_a_hook_on_views,
    differentiate_twice,
]


@pytest.mark.system
@pytest.mark.parametrize("snippet", SNIPPETS)
def test_a_hard_snippet_agrees_with_torch(snippet):
    assert_agrees(snippet, X)


def lowered(function, *tensors):
    """Returns a function's result through the bridge alone, since eager torch would raise."""
    inputs = {str(number): each for number, each in enumerate(tensors)}
    call = Call(torch.nn.Module(), lambda seen: (None, function(*map(seen.get, inputs))))
    arrays = {name: jax.numpy.asarray(each.numpy()) for name, each in inputs.items()}
    return np.asarray(jax.jit(trace(call, inputs))(arrays, jax.random.key(0))[1])


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x, i: x[i], -3, 3),
        (lambda x, i: x[:, i], 3, -5),
        (lambda x, i: x.index_put((i,), x[0]), 2, 3),
        (lambda x, i: x.index_select(0, i), 0, -1),
        (lambda x, i: x.gather(1, i[None]), 3, -1),
        (lambda x, i: x.scatter(1, i[None], 1), 3, 4),
        (lambda x, i: x[:, :1] * x.long().gather(0, i[None]), 2, 3),
        (lambda x, i: x * (5 // i), 1, 0),
        (lambda x, i: x.index_put((x > i,), x[0, :2].repeat(3)), 0, 1),
        (lambda x, i: functional.one_hot(i, 3).float(), 2, 3),
        (lambda x, i: torch._assert_async(i > 0) or x, 1, 0),
        (lambda x, i: x + torch.linalg.inv(torch.eye(1) * i).isinf(), 1, 0),
    ],
)
def test_where_torch_raises_the_result_is_nan(function, good, bad):
    good, bad = torch.tensor([good]), torch.tensor([bad])
    with pytest.raises((RuntimeError, IndexError)):
        function(X, bad)
    assert np.isnan(lowered(function, X, bad)).all()
    np.testing.assert_allclose(lowered(function, X, good), function(X, good))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.long() + 2**31, "the number 2147483648"),
        (lambda x: x.long().masked_fill(x > 0, -(2**63)), "32-bit integers"),
        (lambda x: x.long().clamp(min=2**40), "32-bit integers"),
        (lambda x: torch.arange(0, 2**32, 2**30), "32-bit integers"),
        (lambda x: x.view(torch.int64), "no 64-bit types"),
        (lambda x: x[1].as_strided((4,), (1,), 0), "reach outside"),
        (lambda x: x[:, ::2].as_strided((3,), (1,)), "gaps or overlaps"),
        (lambda x: x.index_put((x[:, 0] > 0, torch.tensor([0])), x[0, 0]), "a mask among"),
    ],
)
def test_what_could_be_wrong_is_refused(function, cause):
    with pytest.raises(Untraceable, match=cause):
        lowered(function, X)
