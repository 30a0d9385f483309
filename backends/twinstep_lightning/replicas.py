"""Keeps whole copies of a model equal on all ranks, whichever branches each rank takes."""

import functools
import itertools
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import nn

BUCKET_BYTES = 25 * 2**20


class GradientAverager:
    """Averages gradients over ranks in buckets, while the backward pass goes on.

    Every rank reduces every bucket in the same order, with zeros for a parameter that it did not
    use. FSDP reduces only what was used, and torch's DDP fixes the trained set once and for all.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], skips_idle: bool = False) -> None:
        """With `skips_idle`, a parameter that no rank has used is left without a gradient."""
        self._skips_idle = skips_idle
        # With a group of its own, the order does not depend on the model's own collectives.
        self._group = dist.new_group()
        self._waiting: list[list[nn.Parameter]] = []
        self._started: list[tuple[list[nn.Parameter], torch.Tensor, dist.Work]] = []
        self._ready: set[int] = set()
        for parameter in parameters:
            if parameter.is_floating_point():
                learns = parameter.requires_grad
                parameter.requires_grad_().register_post_accumulate_grad_hook(self._arrived)
                parameter.requires_grad_(learns)

    def expect(self, trained: Iterable[nn.Parameter]) -> None:
        """Announces that the next backward pass is the update's last."""
        room = 0
        for parameter in reversed(list(trained)):
            if room <= 0 or parameter.dtype != self._waiting[-1][0].dtype:
                self._waiting.append([])
                room = BUCKET_BYTES
            self._waiting[-1].append(parameter)
            room -= parameter.nbytes

    def finish(self) -> None:
        while self._waiting:
            self._start()
        for bucket, flat, work in self._started:
            work.wait()
            sizes = [*(each.numel() for each in bucket), len(bucket) * self._skips_idle]
            *pieces, users = flat.div_(dist.get_world_size()).split(sizes)
            used = users.tolist() if self._skips_idle else [True] * len(bucket)
            for parameter, piece in itertools.compress(zip(bucket, pieces, strict=True), used):
                parameter.grad = piece.view(parameter.shape)
                if not parameter.is_contiguous():  # The fused kernels need equal strides.
                    parameter.grad = torch.empty_like(parameter).copy_(parameter.grad)
        self._started.clear()
        self._ready.clear()

    def _arrived(self, parameter: nn.Parameter) -> None:
        if not self._waiting:
            return
        if id(parameter) in self._ready:
            raise RuntimeError(
                "A parameter got its gradient twice in one step, as under a checkpoint with "
                "use_reentrant=True. Pass use_reentrant=False."
            )
        self._ready.add(id(parameter))
        while self._waiting and all(id(each) in self._ready for each in reversed(self._waiting[0])):
            self._start()

    def _start(self) -> None:
        bucket = self._waiting.pop(0)
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in bucket]
        if self._skips_idle:
            gradients.append(gradients[0].new_tensor([p.grad is not None for p in bucket]))
        flat = torch.cat([each.reshape(-1) for each in gradients])
        for parameter in bucket:
            parameter.grad = None
        self._started.append(
            (bucket, flat, dist.all_reduce(flat, group=self._group, async_op=True))
        )


@torch.no_grad()
def agree_on(buffers: Sequence[torch.Tensor]) -> torch.Tensor:
    """Gives floating-point buffers their mean over ranks, and others rank 0's values.

    Buffers that already agree keep every bit. Returns 1 if this rank's differed, and else 0.
    """
    differed = []
    for dtype in dict.fromkeys(each.dtype for each in buffers):
        alike = [each for each in buffers if each.dtype == dtype]
        own = torch.cat([each.reshape(-1) for each in alike])
        agreed = own.clone()
        dist.broadcast(agreed.view(torch.uint8), 0)
        differed.append((differs := (own != agreed) & (own == own)).any())
        if dtype.is_floating_point:
            offsets = torch.where(differs, own - agreed, 0)
            dist.all_reduce(offsets)
            agreed += offsets / dist.get_world_size()
        for buffer, piece in zip(alike, agreed.split([b.numel() for b in alike]), strict=True):
            buffer.copy_(piece.view(buffer.shape))
    return functools.reduce(torch.logical_or, differed).float()
