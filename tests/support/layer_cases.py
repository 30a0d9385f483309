"""Lists calls that reach the layers' operators, by the module that lowers them.

A case is a function and its inputs. A tuple among these is the shape of random values.
"""

import itertools
from functools import partial
from math import inf, nan

import torch
import torch.nn.functional as F
from torch import tensor

IMAGES, VOLUMES, SIGNALS = (2, 4, 9, 7), (2, 2, 5, 6, 4), (2, 4, 11)
EDGES = tensor([-90, -20.5, -3, -1, -0.5, -0.0, 0, 1e-30, 0.5, 1, 3, 6, 20.5, 90])
NOT_FINITE = tensor([[0, -inf, 1], [-inf, -inf, -inf], [nan, 0, 1], [inf, 0, 1], [1e30, -1e30, 0]])
TIES = tensor([[[1, 1, 0, -inf, -inf, nan, nan], [1, 0, 1, -inf, -inf, 2, nan]]])
TOKENS, LABELS = tensor([[0, 2, 2], [5, 1, 2]]), tensor([0, 4, 2, 2])
FLAT, OFFSETS = tensor([0, 2, 2, 5, 1, 3, 2]), tensor([0, 3, 3, 6])
CLASS_WEIGHTS, REDUCTIONS = tensor([1, 0.5, 2, 0, 3]), ("none", "mean", "sum")


def each(function, *inputs, **options):
    """Makes a case for every combination of the options."""
    return [
        (partial(function, **dict(zip(options, values, strict=True))), *inputs)
        for values in itertools.product(*options.values())
    ]


def products():
    return [
        (torch.mm, (3, 4), (4, 5)),
        (torch.mm, (3, 0), (0, 5)),
        (torch.mm, TOKENS, TOKENS.T),
        (torch.matmul, (2, 1, 3, 4), (5, 4, 2)),
        (torch.mv, (3, 4), (4,)),
        (torch.dot, (4,), (4,)),
        (F.linear, (2, 3, 300), (5, 300), (5,)),
        (F.bilinear, (6, 3), (6, 4), (5, 3, 4), (5,)),
        (partial(torch.addmm, beta=0.5, alpha=-2), (3, 1), (3, 4), (4, 5)),
        (lambda x, y: torch.addmm(x.new_full((5,), nan), x, y, beta=0), (3, 4), (4, 5)),
        (partial(torch.baddbmm, beta=2, alpha=0.5), (1, 3, 5), (2, 3, 4), (2, 4, 5)),
        (torch.addbmm, (3, 5), (2, 3, 4), (2, 4, 5)),
        (torch.addmv, (3,), (3, 4), (4,)),
    ]


def convolutions():
    return [
        (partial(F.conv1d, padding="same", dilation=3), SIGNALS, (6, 4, 3), (6,)),
        (partial(F.conv1d, stride=3, groups=2), (4, 11), (6, 2, 2)),
        *each(F.conv2d, IMAGES, (6, 4, 3, 2), (6,), stride=[1, (2, 3)], padding=[(2, 0)]),
        (partial(F.conv2d, stride=2), IMAGES, (6, 4, 1, 1)),
        (partial(F.conv2d, stride=3), IMAGES, (6, 4, 3, 3), (6,)),
        (partial(F.conv2d, padding=1), (2, 4, 3, 3), (6, 4, 3, 3)),
        (partial(F.conv2d, padding=1, stride=2, groups=4), IMAGES, (4, 1, 3, 3), (4,)),
        (partial(F.conv2d, padding=3, groups=4), IMAGES, (4, 1, 7, 7), (4,)),
        (partial(F.conv2d, dilation=(2, 1), groups=4), IMAGES, (8, 1, 3, 3)),
        (partial(F.conv3d, stride=(1, 2, 1), padding=1), VOLUMES, (3, 2, 2, 3, 3), (3,)),
        (partial(F.conv_transpose1d, dilation=3, output_padding=2), SIGNALS, (4, 3, 3), (3,)),
        (partial(F.conv_transpose1d, padding=3), SIGNALS, (4, 3, 2)),
        (partial(F.conv_transpose2d, stride=2), IMAGES, (4, 3, 2, 2), (3,)),
        (lambda x, w: F.conv_transpose2d(x, w, None, (2, 3), 1, (1, 2), 2), IMAGES, (4, 3, 3, 4)),
        (partial(F.conv_transpose2d, padding=2, groups=4), IMAGES, (4, 1, 2, 2)),
        (partial(F.conv_transpose3d, stride=2, padding=1), VOLUMES, (2, 3, 3, 3, 2)),
    ]


def pooling():
    both, indexed = (False, True), {"return_indices": [True]}
    window = {"kernel_size": [3], "stride": [2], "padding": [1]}
    return [
        *each(F.avg_pool2d, (2, 3, 8, 6), **window, ceil_mode=both, count_include_pad=both),
        (partial(F.avg_pool2d, kernel_size=(2, 3), divisor_override=5), (4, 9, 7)),
        (partial(F.avg_pool1d, kernel_size=2, padding=1, ceil_mode=True), SIGNALS),
        (partial(F.avg_pool3d, kernel_size=(2, 3, 3), ceil_mode=True), VOLUMES),
        (partial(F.lp_pool2d, norm_type=2, kernel_size=2), IMAGES),
        *each(F.max_pool2d, (2, 3, 8, 6), **window, ceil_mode=both, dilation=[1, 2], **indexed),
        *each(F.max_pool2d, TIES, kernel_size=[(2, 2), (1, 2)], stride=[1], **indexed),
        *each(F.max_pool2d, TOKENS[None] - 9, **window, **indexed),
        *each(F.max_pool1d, SIGNALS, kernel_size=[2, 11], ceil_mode=[True]),
        *each(F.max_pool3d, VOLUMES, **window, **indexed),
        *each(F.adaptive_max_pool2d, IMAGES, output_size=[1, (4, 9)], **indexed),
        *each(F.adaptive_max_pool2d, TIES, output_size=[(1, 4)], **indexed),
        *each(F.adaptive_max_pool3d, VOLUMES, output_size=[3], **indexed),
        (lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), (2, 3, 4, 6)),
    ]


def resampling():
    both, factors = (False, True), [2, 0.6, 1.1, 1.7]
    near, planar = ["nearest", "nearest-exact"], ["bilinear", "bicubic"]
    modes = ["constant", "reflect", "replicate", "circular"]
    return [
        *each(F.interpolate, SIGNALS, scale_factor=factors, mode=[*near, "linear"]),
        *each(F.interpolate, IMAGES, scale_factor=[2, 1.7], mode=near + planar),
        *each(F.interpolate, IMAGES, size=[(1, 12), (9, 3)], mode=planar, align_corners=both),
        *each(F.interpolate, IMAGES, size=[(4, 12)], mode=[*planar, "lanczos"], antialias=[True]),
        *each(F.interpolate, IMAGES, scale_factor=[0.6], mode=planar, antialias=[True]),
        *each(F.interpolate, VOLUMES, size=[(7, 3, 4)], mode=[*near, "trilinear", "area"]),
        *each(F.interpolate, TOKENS[None, None].byte(), size=[(5, 4)]),
        *each(F.interpolate, NOT_FINITE[None], size=[5]),
        *each(F.adaptive_avg_pool2d, IMAGES, output_size=[1, (3, 7), (4, 10)]),
        *each(F.adaptive_avg_pool1d, NOT_FINITE, output_size=[2]),
        *each(F.pad, SIGNALS, pad=[(3, 10), (-2, 4)], mode=modes[:3]),
        *each(F.pad, IMAGES, pad=[(1, 2, 0, 3)], mode=modes),
        *each(F.pad, VOLUMES, pad=[(1, 2, 0, 3, 2, 1)], mode=modes[1:3]),
        *each(F.pad, (2, 3), pad=[(1, -1, 2, 0)], value=[-inf]),
        *each(F.pad, TOKENS, pad=[(0, 1)], value=[-100]),
        *each(F.pad, TOKENS > 1, pad=[(1, 0)], value=[True]),
        (lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2).flip(2), 2), IMAGES),
        (lambda x: F.fold(F.unfold(x, 3, padding=1, stride=2), (9, 7), 3, 1, 1, 2), IMAGES),
    ]


def grid_sampling():
    edges = tensor([-1, 1, 0, 0, 1, -1, 3, -2.5]).reshape(1, 2, 2, 2)
    options = {"padding_mode": ["zeros", "border", "reflection"], "align_corners": [False, True]}

    def transformed(x, theta):
        return F.grid_sample(x, F.affine_grid(theta, x.shape, False), align_corners=False)

    return [
        *each(F.grid_sample, IMAGES, (2, 3, 5, 2), mode=["bilinear", "nearest"], **options),
        *each(F.grid_sample, (1, 2, 5, 1), edges, padding_mode=["border"], align_corners=[True]),
        (lambda x, grid: F.grid_sample(x, grid, "bicubic", "zeros", False), IMAGES, (2, 3, 5, 2)),
        (lambda x, at: F.grid_sample(x, at, "bicubic", "reflection", True), IMAGES, (2, 3, 5, 2)),
        (partial(F.grid_sample, align_corners=False), VOLUMES, (2, 3, 2, 2, 3)),
        (transformed, IMAGES, (2, 2, 3)),
    ]


def activations():
    functions = (
        *(F.relu, F.relu6, F.gelu, partial(F.gelu, approximate="tanh"), F.silu, F.mish, F.elu),
        *(F.selu, F.celu, F.leaky_relu, F.softplus, F.softsign, F.logsigmoid, F.tanhshrink),
        *(F.hardtanh, F.hardswish, F.hardsigmoid, F.hardshrink, F.softshrink, F.glu),
        *(torch.tanh, torch.sigmoid, lambda x: F.threshold(x, 0.5, -2), lambda x: (x * 1).relu_()),
    )
    softmaxes = torch.softmax, torch.log_softmax, torch.ops.aten._safe_softmax
    return [
        *((function, EDGES) for function in functions),
        *((function, NOT_FINITE[:3]) for function in (F.relu, F.leaky_relu)),
        *((partial(function, dim=1), x) for function in softmaxes for x in (SIGNALS, NOT_FINITE)),
        (partial(torch.softmax, dim=0), ()),
        (F.relu, TOKENS - 2),
        (F.prelu, IMAGES, (4,)),
    ]


def embeddings():
    def weighted(table, shares):
        return F.embedding_bag(FLAT, table, OFFSETS, mode="sum", per_sample_weights=shares)

    modes, padding = ["sum", "mean", "max"], [None, 2]
    return [
        *each(F.embedding, TOKENS, (6, 4), padding_idx=[None, 2, -1]),
        (partial(F.embedding, scale_grad_by_freq=True), TOKENS.int(), (6, 4)),
        (F.embedding, tensor(3), (6, 4)),
        (F.embedding, TOKENS[:0], (6, 4)),
        *each(F.embedding_bag, FLAT, (6, 4), OFFSETS, mode=modes, padding_idx=padding),
        (partial(F.embedding_bag, include_last_offset=True), FLAT, (6, 4), tensor([0, 3, 7])),
        (F.embedding_bag, TOKENS, (6, 4)),
        (lambda table: F.embedding_bag(TOKENS, table.detach()) * table[0], (6, 4)),
        (weighted, (6, 4), (7,)),
    ]


def losses():
    def weighted(loss, scores, labels, **options):
        return loss(scores, labels, weight=CLASS_WEIGHTS.to(scores.dtype), **options)

    def of_probabilities(loss):
        return lambda x, y: loss(x.sigmoid(), y.sigmoid())

    entropy, pairs = partial(weighted, F.cross_entropy), ((4, 5), (4, 5))
    return [
        *each(entropy, (4, 5), LABELS, reduction=REDUCTIONS, ignore_index=[2]),
        *each(
            entropy,
            (2, 5, 2, 3),
            TOKENS.expand(2, 2, 3) - 1,
            reduction=REDUCTIONS,
            ignore_index=[-1],
        ),
        *each(entropy, (5,), tensor(2), reduction=REDUCTIONS[:2]),
        *each(F.cross_entropy, (4, 5), tensor([0, -100, 2, 4]), label_smoothing=[0, 0.1]),
        (F.cross_entropy, (2, 6, 3), TOKENS),
        (F.cross_entropy, (2, 5), tensor([-100, -100])),
        (F.nll_loss, NOT_FINITE, tensor([0, -100, 1, 2, 2])),
        *((loss, *pairs) for loss in (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)),
        (lambda x, y: F.soft_margin_loss(x, y.sign().detach()), *pairs),
        (lambda x, y: F.kl_div(x, y.softmax(1), reduction="batchmean"), *pairs),
        (F.triplet_margin_loss, *pairs, (4, 5)),
        (F.cosine_embedding_loss, *pairs, tensor([1, -1, 1, -1])),
        (of_probabilities(F.cross_entropy), *pairs),
        (of_probabilities(F.binary_cross_entropy), *pairs),
        (F.binary_cross_entropy_with_logits, EDGES, EDGES.flip(0).sigmoid()),
    ]


def norms():
    return [
        (lambda x, *affine: F.layer_norm(x, (9, 7), *affine), IMAGES, (9, 7), (9, 7)),
        (lambda x: F.layer_norm(x + 30, (11,), eps=1e-3), SIGNALS),
        (lambda x: F.layer_norm(x, (3,)), torch.ones(2, 3)),
        (lambda x, *affine: F.group_norm(x, 2, *affine), IMAGES, (4,), (4,)),
        (lambda x: F.group_norm(x, 4), SIGNALS),
        (lambda x, weight: F.rms_norm(x, (11,), weight), SIGNALS, (11,)),
        (lambda x, *affine: F.batch_norm(x, None, None, *affine, True), IMAGES, (4,), (4,)),
        (F.instance_norm, IMAGES),
        (F.normalize, SIGNALS),
        (lambda x: F.local_response_norm(x, 3), IMAGES),
        (lambda v, g: torch._weight_norm(v, g, 0), SIGNALS, (2, 1, 1)),
        (lambda v, g: torch._weight_norm(v, g, 2), SIGNALS, (1, 1, 11)),
    ]


FAMILIES = (
    *(products, convolutions, pooling, resampling, grid_sampling),
    *(activations, embeddings, losses, norms),
)


def made(inputs, dtype=torch.float32):
    """Returns a case's inputs as tensors, with the floats in one type."""
    generator = torch.Generator().manual_seed(0)
    tensors = (torch.randn(e, generator=generator) if isinstance(e, tuple) else e for e in inputs)
    return [each.to(dtype) if each.is_floating_point() else each for each in tensors]
