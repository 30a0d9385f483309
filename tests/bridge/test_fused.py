"""Attention and recurrent layers enter a trace as whole JAX functions, and agree with torch."""

import threading
from functools import partial
from math import inf

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attend
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

from bridged import assert_agrees, both_ways
from pretended_cudnn import pretend_gpu
from twinstep_bridge.fused import embedded
from twinstep_bridge.lines import Untraceable
from twinstep_bridge.tracing import Call, trace
from twinstep_jax import attention

slow, exhaustive = pytest.mark.system, pytest.mark.learn


@pytest.fixture(autouse=True)
def functions(monkeypatch):
    """Holds the JAX functions that the test has embedded."""
    torch.manual_seed(0)
    monkeypatch.setattr(embedded, "_FUNCTIONS", found := {})
    return found


def joined(*tensors):
    return torch.cat([each.flatten() for each in jax.tree.leaves(tensors)])


def qkv(queries=5, keys=5, heads=(4, 4), dtype=torch.float32):
    shapes = (heads[0], queries), (heads[1], keys), (heads[1], keys)
    return [torch.randn(2, *shape, 8, dtype=dtype) for shape in shapes]


def allowed(*shape):
    """Returns a mask in which the first example's second query, or all its queries, see no key."""
    mask = torch.rand(shape) > 0.4
    mask.view(-1, shape[-1])[min(1, shape[-2] - 1)] = False
    return mask


def additive(mask, low=-inf):
    return torch.zeros(mask.shape).masked_fill(~mask, low)


def lowered(function, *tensors, module=None):
    module, inputs = module or nn.Module(), dict(zip("abcd", tensors, strict=False))
    names = [name for name, each in inputs.items() if each.is_floating_point()]
    call = Call(module, lambda seen: (function(*seen.values()).sum(), None), names)
    return trace(call, inputs)


@pytest.mark.parametrize("queries, keys", [(5, 7), pytest.param(261, 259, marks=slow)])
def test_attention_masks_as_torch_does(queries, keys, functions):
    def every_way(q, k, v, rows, padding):
        masks = rows, padding, additive(rows[0, 0]), additive(padding)
        return joined(attend(q, k, v, is_causal=True), [attend(q, k, v, each) for each in masks])

    masks = allowed(2, 1, queries, keys), allowed(2, 1, 1, keys)
    assert_agrees(every_way, *qkv(queries, keys), *masks)
    assert len(functions) == 2


@slow
def test_a_row_of_the_lowest_float_attends_to_every_key():
    mask = additive(allowed(2, 1, 5, 5), torch.finfo().min)
    theirs, ours = both_ways(partial(attend, attn_mask=mask), *qkv(), gradients=False)
    assert abs(theirs[0][0][0, :, 1]).min() > 0
    assert ours[0][0] == pytest.approx(theirs[0][0], abs=1e-5)


@slow
@pytest.mark.parametrize("length", [5, 260])
def test_a_learnt_bias_gets_its_gradient(length):
    assert_agrees(attend, *qkv(length, length), torch.randn(4, length, length))


@exhaustive
@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-5), ("bfloat16", 3e-2)])
def test_attention_takes_shared_heads_a_scale_and_other_ranks(dtype, tolerance):
    def every_way(q, k, v):
        return joined(
            attend(q, k, v, scale=0.7, enable_gqa=True, is_causal=True),
            attend(q[:, :2], k, v[..., :3]),
            attend(q[:, 0], k[:, 0], v[:, 0], torch.eye(5) == 0),
            attend(q[0], k[0], v[0], enable_gqa=True),
            attend(q[0, 0], k[0, 0], v[0, 0]),
            attend(q, k[:1, :1], v[:1, :1]),
        )

    assert_agrees(every_way, *qkv(heads=(4, 2), dtype=getattr(torch, dtype)), tolerance=tolerance)


@slow
def test_dropout_in_attention_drops_the_elements_that_torch_drops():
    assert_agrees(partial(attend, dropout_p=0.5, is_causal=True), *qkv())


@slow
def test_attention_follows_autocast(functions):
    assert_agrees(torch.autocast("cpu")(lambda *x: attend(*x)), *qkv(), tolerance=3e-2)
    assert functions


def test_a_causal_mask_that_is_written_out_still_reaches_the_kernel_for_gpus(monkeypatch):
    calls, fused = [], attention.attend
    monkeypatch.setattr(attention, "attend", lambda *x, **y: calls.append(y) or fused(*x, **y))
    lowered(lambda *x: attend(*x, torch.ones(5, 5).tril(1).bool()), *qkv())
    assert not calls
    lowered(lambda *x: attend(*x, nn.Transformer.generate_square_subsequent_mask(5)), *qkv())
    assert [each["causal"] for each in calls] == [True]


@slow
def test_a_gpu_gets_cudnns_kernel_in_both_passes(monkeypatch):
    pretend_gpu(monkeypatch.setattr)
    function = lowered(partial(attend, is_causal=True), *qkv(64, 64, dtype=torch.bfloat16))
    arrays = dict.fromkeys("abc", jnp.zeros((2, 4, 64, 8), jnp.bfloat16))
    step = jax.jit(jax.grad(lambda arrays: function(arrays, jax.random.key(0))[0]))
    program = step.trace(arrays).lower(lowering_platforms=("cuda",)).as_text()
    assert "__cudnn$fmhaSoftmax(" in program and "__cudnn$fmhaSoftmaxBackward(" in program


@slow
def test_long_attention_keeps_no_scores():
    function = lowered(partial(attend, is_causal=True), *qkv(2048, 2048))
    arrays = dict.fromkeys("abc", jnp.zeros((2, 4, 2048, 8)))
    step = jax.jit(jax.grad(lambda arrays: function(arrays, jax.random.key(0))[0]))
    all_scores = 2 * 4 * 2048 * 2048 * 4
    assert step.lower(arrays).compile().memory_analysis().temp_size_in_bytes < all_scores / 2


@slow
@pytest.mark.parametrize("training", [True, False])
def test_torchs_own_layers_reach_the_fused_attention(training, functions):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True).train(training)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    call = lambda x, padding: layer(x, src_key_padding_mask=padding)  # noqa: E731
    assert_agrees(call, torch.randn(2, 5, 8), padding, module=layer, gradients=training)
    assert functions


def test_torch_keeps_its_own_kernels_in_other_threads_and_afterwards():
    inputs, found = qkv(), []
    expected = attend(*inputs)

    def function(*tensors):
        (thread := threading.Thread(target=lambda: found.append(attend(*inputs)))).start()
        thread.join()
        return attend(*tensors)

    lowered(function, *inputs)
    assert torch.equal(found[0], expected) and torch.equal(attend(*inputs), expected)


def test_wrong_shapes_get_torchs_own_error():
    with pytest.raises(RuntimeError, match=r"broadcast|size"):
        lowered(attend, *qkv(heads=(4, 3)))


RECURRENT = {
    "lstm": partial(nn.LSTM, batch_first=True),
    "deep lstm": partial(nn.LSTM, num_layers=2, bidirectional=True, dropout=0.4, batch_first=True),
    "projected lstm": partial(nn.LSTM, num_layers=2, proj_size=2, bias=False),
    "gru": partial(nn.GRU, num_layers=2, bidirectional=True, dropout=0.4),
    "tanh": partial(nn.RNN, bias=False, batch_first=True),
    "relu": partial(nn.RNN, nonlinearity="relu", bidirectional=True),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("kind", [pytest.param(e, marks=[slow] * (e != "lstm")) for e in RECURRENT])
def test_a_recurrent_layer_agrees_with_torch(kind, functions):
    layer, x = RECURRENT[kind](3, 4), torch.randn(5, 6, 3)
    start = [torch.randn_like(each) for each in jax.tree.leaves(layer(x)[1])]

    def call(x, *start):
        return joined(layer(x, start if len(start) == 2 else start[0]), layer(x[0]))

    assert_agrees(call, x, *start, module=layer)
    assert functions


@exhaustive
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_follows_autocast(kind):
    layer = kind(3, 4, num_layers=2)
    call = torch.autocast("cpu")(lambda x: joined(layer(x)))
    assert_agrees(call, torch.randn(5, 2, 3), module=layer, tolerance=3e-2)


@exhaustive
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_a_cell_agrees_with_torch(kind):
    cell = kind(3, 4)
    assert_agrees(lambda x: joined(cell(x[1], cell(x[0]))), torch.randn(2, 5, 3), module=cell)


def test_a_longer_sequence_has_no_longer_trace():
    layer = nn.GRU(3, 4)
    short, long = (
        lowered(lambda x: layer(x)[0], torch.empty(length, 2, 3), module=layer)._graph.graph.nodes
        for length in (2, 500)
    )
    assert len(short) == len(long)


@exhaustive
@pytest.mark.parametrize("reentrant", [False, True])
def test_embedded_functions_can_be_recomputed(reentrant):
    layer = nn.GRU(8, 8, num_layers=2, dropout=0.5)

    def block(x):
        return attend(x, x, layer(x)[0], is_causal=True)

    call = partial(checkpoint, block, use_reentrant=reentrant)
    assert_agrees(call, torch.randn(5, 3, 8), module=layer)


@slow
def test_a_penalty_on_the_gradient_passes_through_a_scan():
    layer = nn.GRU(3, 4)

    def penalty(x):
        return torch.autograd.grad(layer(x)[0].sum(), x, create_graph=True)[0].square()

    assert_agrees(penalty, torch.randn(5, 2, 3), module=layer)


def test_packed_sequences_are_explained():
    with pytest.raises(Untraceable, match=r"(?s)packs sequences.*test_fused.py.*padded batch"):
        lowered(lambda *x: pack_padded_sequence(*x).data, torch.empty(4, 2), torch.tensor([4, 2]))


def test_a_sparse_gradient_is_explained():
    with pytest.raises(Untraceable, match="Set sparse=False"):
        lowered(partial(nn.functional.embedding, sparse=True), torch.arange(2), torch.empty(2, 3))
