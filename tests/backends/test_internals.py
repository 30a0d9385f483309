"""Each use of a framework's private API gives what the public, slower way gives."""

import subprocess
import sys

import pytest
import torch
from torch import distributed, nn
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

from twinstep_lightning import internals


def drawn(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in ((3, 2), (5,))]


def stepped_by(kind, **options):
    weights = [nn.Parameter(each) for each in drawn(0)]
    for weight, gradient in zip(weights, drawn(1), strict=True):
        weight.grad = gradient
    kind(weights, **options).step()
    return weights


def test_jax_says_whether_it_has_chosen_devices_without_choosing_them():
    program = (
        "import jax; from twinstep_jax.internals import devices_are_chosen as chosen; "
        "print(chosen(), chosen(), bool(jax.devices()), chosen())"
    )
    said = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert said.split() == ["False", "False", "True", "True"]


def test_the_fused_kernels_match_torchs_optimizers():
    weights, zeros = drawn(0), lambda: [torch.zeros_like(each) for each in drawn(0)]
    lists = [weights, drawn(1), zeros(), zeros(), [torch.ones(()), torch.ones(())]]
    internals.fused_adamw(lists, lr=0.1, beta1=0.9, beta2=0.999, weight_decay=0.3, eps=1e-8)
    torch.testing.assert_close(weights, stepped_by(torch.optim.AdamW, lr=0.1, weight_decay=0.3))

    weights, options = drawn(0), {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.3}
    internals.fused_sgd(weights, drawn(1), zeros(), **options)
    torch.testing.assert_close(weights, stepped_by(torch.optim.SGD, **options))


def test_operations_on_lists_match_those_on_single_tensors():
    tensors = drawn(0)
    internals.copy_each(tensors, drawn(1))
    internals.scale_each(tensors, torch.tensor(3.0))
    internals.lerp_each(tensors, drawn(2), 0.25)
    expected = [torch.lerp(3 * a, b, 0.25) for a, b in zip(drawn(1), drawn(2), strict=True)]
    torch.testing.assert_close(tensors, expected)
    norms = torch.stack([each.norm() for each in expected])
    torch.testing.assert_close(internals.norm_of_each(tensors), norms)


@pytest.fixture
def mesh():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


def test_a_local_shard_shares_memory_and_can_be_made_whole_again(mesh):
    whole = distribute_tensor(torch.ones(4, 2), mesh, [Shard(0)])
    internals.local(whole).mul_(2)
    again = internals.sharded_like(whole, internals.local(whole) + 1)
    assert again.placements == whole.placements
    assert (whole.full_tensor().sum(), again.full_tensor().sum()) == (16, 24)


def test_every_kind_of_batch_norm_is_recognised():
    layers = nn.BatchNorm1d(2), nn.BatchNorm3d(2), nn.SyncBatchNorm(2), nn.InstanceNorm1d(2)
    assert [internals.is_batch_norm(each) for each in layers] == [True, True, True, False]


def test_compiled_graphs_are_counted_once_each():
    before, doubled = internals.compiled_graphs(), torch.compile(lambda x: 2 * x, backend="eager")
    doubled(torch.ones(2)), doubled(torch.ones(2))
    assert internals.compiled_graphs() == before + 1


def test_a_module_with_fake_tensors_runs_and_its_views_share_a_storage():
    layer = nn.BatchNorm1d(2)
    with internals.fake_mode() as mode:
        internals.replace_tensors(layer, mode.from_tensor)
        outputs = layer(torch.ones(3, 2))
        tensors = outputs, outputs[1:], outputs + 1
    assert all(map(internals.is_fake, (outputs, layer.weight, layer.running_mean)))
    whole, view, other = (internals.storage_id(each.untyped_storage()) for each in tensors)
    assert whole == view != other


def test_a_watcher_sees_attention_forwards_and_backwards():
    seen = {}

    class Watcher(internals.OperatorWatcher):
        def saw(self, operator, args, kwargs, result, tensors):
            seen[operator] = tensors[0].shape

    heads = torch.ones(1, 2, 3, 4, requires_grad=True)
    with Watcher():
        nn.functional.scaled_dot_product_attention(heads, heads, heads).sum().backward()
    assert seen[internals.CPU_ATTENTION] == seen[internals.CPU_ATTENTION_BACKWARD] == heads.shape
