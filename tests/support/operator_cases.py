"""Holds expressions that exercise the bridge's operators, by the file that lowers them.

`x` and `y` are the tensors under test, and `p` is positive. By default they are 3 × 4 floats, and
`x` and `y` lie between -1 and 1. `n` and `m` are whole numbers of either sign, and `m` is never 0.
`i` holds positions below 3, with repeats, and `b` is a mask.
"""

CASES = {
    "elementwise": """
        x.abs(); x.acos(); (p * 4).acosh(); x.asin(); x.asinh(); x.atan(); x.atan2(y); x.atanh()
        x.cos(); x.cosh(); x.sin(); x.sinh(); x.tan(); x.tanh(); x.sigmoid(); x.exp(); x.exp2()
        x.expm1(); p.log(); p.log10(); x.log1p(); p.log2(); x.logaddexp(y); p.sqrt(); p.rsqrt()
        x.erf(); x.erfc(); x.erfinv(); p.digamma(); p.lgamma(); p.polygamma(1); p.polygamma(0)
        (p / 4 - 8.875).detach().polygamma(2)
        x.i0(); special.i0e(x); special.i1(x); special.i1e(x); special.ndtri(p / 4)
        p.detach().igamma(p.detach() + 1); p.detach().igammac(p.detach() + 1)
        x.ceil(); x.floor(); x.trunc(); x.round(); (n / 2).round(); x.round(decimals=1)
        (n * 5.0).round(decimals=-1); x.frac(); x.sign(); x.sgn(); -x; p.reciprocal()
        x.copysign(y); x.hypot(y); x.detach().nextafter(y.detach()); x.lerp(y, 0.25); x.lerp(y, p)
        x.maximum(y); x.minimum(y); x.fmax(y); x.fmin(y); x.nan_to_num(1.0, 2.0, -2.0)
        x + y; x + 2; x + 0.1; x.add(y, alpha=3); x - y; x.sub(2, alpha=3); 1 - x; x * y; x * 0.3
        torch.rsub(x, y, alpha=2); x / p; x / 3; n / m; x + n; x * b; b + b; n * 0.5; n + True
        x.addcmul(y, p, value=2); x.addcdiv(y, p); x * p.sum(); n.to(torch.uint8) + 200
        n // m; n % m; n.fmod(m); n.div(m, rounding_mode="trunc"); n // -3; n % -3; 7 % m
        x.detach() // p.detach(); x % p; x % -0.375; x.fmod(p); x.div(p, rounding_mode="floor")
        (n * 49.0).div(49, rounding_mode="trunc"); (n * 49.0) // 49; n.gcd(m)
        x**2; x**3; p**-1; p**-2; p**0.5; p**-0.5; p**1.7; x**0; x**5; 2**x; p**x; n**2; m**n
        n & m; n | 5; n ^ m; ~n; ~b; b & (x != y); n << i; n >> 1; n.bitwise_left_shift(2)
        n.bitwise_right_shift(i); x.clamp(-0.5, 0.5); x.clamp(min=y); x.clamp(1, -1)
        x.clamp_min(0); x.clamp_max(y); n.clamp(-(2**40), 2**62); n.clamp(max=0.5)
        torch.where(b, x, y); torch.where(b, x, 0); torch.where(b, n, 0.5); prims.where(b, n, m)
        x.masked_fill(b, 3); x.masked_fill(b, y.sum()); x.detach().masked_fill(b, -torch.inf)
    """,
    "comparisons": """
        x == y; x != y; x < y; x <= y; x > y; x >= y; x == 0; x > 0.5; x <= 0.1; x >= n; n == m
        n < 0.5; n < 2**40; n > -(2**63); n == 2**32; n.to(torch.uint8) > n.to(torch.int8)
        x.logical_and(y); x.logical_or(b); x.logical_xor(n); x.logical_not()
        x.isnan(); x.isinf(); x.isfinite(); x.signbit(); x.isclose(y); torch.isin(n, m)
        torch._assert_async((m != 0).all()) or n; torch.linalg.inv(torch.eye(2) * m.abs().sum())
    """,
    "reductions": """
        x.sum(); x.sum(0); x.sum([]); x.sum((0, -1), keepdim=True); x.sum(dtype=torch.float32)
        b.sum(); (p.detach() * 3).sum(dtype=torch.int64); x.mean(); x.mean(-1, keepdim=True)
        x.nansum()
        x.detach().prod(); x.detach().prod(0); x.prod(); x.prod(-1); x.logsumexp(-1)
        x.amax(); x.amax(0); x.amin((0, -1)); x.max(); x.min(); x.max(0); x.min(-1, keepdim=True)
        i.max(0); i.min(-1); (x * 0).amax(0); x.detach().aminmax(); x.count_nonzero()
        x.argmax(); x.argmax(keepdim=True); x.argmin(-1); i.argmax(0); i.argmin()
        x.any(); x.all(); b.any(0); b.all(-1, keepdim=True); b.any(()); b.all((0, -1))
        x.var(); x.var(0, correction=0); x.var(-1, correction=1.5, keepdim=True); x.std(-1)
        x.detach().var(0, correction=9); torch.var_mean(x, 0); torch.std_mean(x, unbiased=False)
        x.norm(); x.norm(1, 0); x.norm(3, -1, keepdim=True); x.norm(torch.inf); x.norm(0)
        p.norm(-torch.inf, 0); p.norm(-1); x.cumsum(0); x.cumsum(-1); b.cumsum(0)
        x.cumprod(-1); x.logcumsumexp(0); x.cummax(0); x.cummin(-1); i.cummax(-1); i.cummin(0)
    """,
    "sorting": """
        x.sort(stable=True); x.sort(dim=0, descending=True, stable=True); x.sort().values
        i.sort(descending=True, stable=True); x.argsort(stable=True); x.topk(1).values
        x.topk(2, 0).values; x.topk(2, largest=False).values
        (i * 0 + n.abs().cumsum(-1)).topk(1)[0]
        ranked.topk(2); ranked.topk(2, largest=False); ranked.kthvalue(2); ranked.median(-1)
        x.kthvalue(1, 0, keepdim=True).values; x.median(); x.median(0, keepdim=True).values
        torch.searchsorted(m.sort().values, n); torch.searchsorted(m.sort().values, n, right=True)
        torch.searchsorted(m, n, side="right", sorter=m.argsort()); torch.bucketize(n, edges)
        torch.bucketize(x.detach(), edges, right=True); torch.searchsorted(edges, 0.5)
    """,
    "creation": """
        torch.zeros(2, 3); torch.zeros_like(x); x.new_zeros(2); x.clone().zero_(); torch.eye(2, 3)
        torch.ones(2, dtype=torch.bool); torch.ones_like(x); x.new_ones(()); torch.full((2,), 7)
        torch.full_like(x, 2.5); x.new_full((2,), 1); x.clone().fill_(y.sum()); torch.tensor([1, 2])
        torch.scalar_tensor(2); torch.full((1,), torch.finfo(torch.float32).min)
        torch.empty(2).fill_(1); torch.empty_like(x).copy_(y); x.new_empty(2).fill_(3)
        torch.empty_strided((2, 3), (1, 2)).fill_(1); x.new_empty_strided((2,), (1,)).fill_(2)
        aten.alias(x); aten.zero(n); aten.copy(n, m)
        torch._efficientzerotensor(2).clone(); x.clone().copy_(n); x.detach(); x[...]
        x.bool(); (x * 9).long(); (x * 9).to(torch.int8); x.half(); x.bfloat16(); n.type_as(x)
        n.to(torch.uint8); prims.convert_element_type(n, torch.float32)
        torch.arange(5); torch.arange(2, 7); torch.arange(9, -3, -4); torch.arange(0, 1, 0.1)
        torch.arange(300, dtype=torch.bfloat16); torch.arange(0); torch.linspace(-1, 2, 7)
        torch.linspace(0, 10, 4, dtype=torch.int64); torch.logspace(0, 1, 3)
        prims.iota(3, start=1, step=2, dtype=torch.int64, device=x.device, requires_grad=False)
    """,
    "shapes": """
        x.view(-1); x.mT.reshape(-1); x[None].squeeze(); x.unsqueeze(-1).squeeze(-1); x.t()
        x.transpose(0, -1); x.movedim(0, -1); x.expand(2, *x.shape); x.flip(0, -1); x.flip(())
        x.repeat(2, 1, 1, 2); x.repeat_interleave(2, 0); x.tril(); x.triu(1); x.tril(-1)
        x.roll(1); x.roll((1, -2), (0, -1)); x.detach().view(torch.int32); x.rot90()
        torch.cat([x, y]); torch.cat([x, n], -1); torch.cat([x, torch.empty(0)], -1)
        torch.stack([x, y], -1); x.unbind(-1); x.split(2); x.split([1, 0, 3], -1); x.chunk(3, -1)
        x.unsafe_split(2); x.tensor_split(2); x[1:]; x[..., -3:-1]; x[::2]; x[..., 1::3]; x[2:1]
        x[: 2**62]; x[-99:99]; x[0]; x[..., -1]; x.narrow(0, 1, 2); x.diagonal()
        x.diagonal(-1, 1, 0)
        x.diag_embed(1); x.trace(); x.unfold(-1, 2, 1); x.unfold(0, 1, 2); x.diff()
        x.slice_scatter(y[::2], 0, None, None, 2); x.slice_scatter(y[2:1], 0, 2, 1)
        x.select_scatter(y[0], 0, -1); x.diagonal_scatter(y.diagonal(1), 1)
        torch.permute_copy(n, (1, 0)); torch.view_copy(n, (-1,)); torch.select_copy(n, 0, 1)
        torch.slice_copy(n, 0, 1); torch.expand_copy(n, (2, 3, 4)); torch.unbind_copy(n)
        prims.collapse_view(n, 0, 1); prims.split_dim(n, 1, 2); prims.squeeze(n[:1], [0])
        prims.broadcast_in_dim(n, (3, 2, 4), (0, 2)); prims.transpose(n, (1, 0)); prims.view_of(n)
    """,
    "strides": """
        x.as_strided((2, 2), (4, 1), 5); x.as_strided((2, 3), (2, 4)); x.as_strided((), (), 7)
        x.as_strided((3, 3), (1, 1), 2); x.as_strided((3,), (5,)); x.as_strided((2, 2), (0, 1))
        x.t().as_strided((2, 3), (4, 1), 1); x.as_strided((2,), (1,), 3); x.as_strided((0,), (1,))
        n[1:].as_strided((2, 2), (4, 2)); n[:, 1:].as_strided((2, 2), (1, 4), 2)
        x.as_strided_scatter(y[:2, :2], (2, 2), (1, 4), 1)
        x.as_strided_scatter(y[0, :3], (3,), (5,))
    """,
    "indexing": """
        x[i]; x[-1 - i]; x[:, i[0]]; x[i, i]; x[i[:, :1], i[0]]; x[None][:, i[0], None, i[1]]
        x.expand(3, 3, 4)[i[0], :, i[1]]; aten._unsafe_index(x, [i]); x[[0, 2]]
        x.index_put((order,), y); x.index_put((i, i), y, accumulate=True)
        x.index_put((-1 - i[0],), y[0], accumulate=True); aten._unsafe_index_put(x, [order], y)
        x.index_put((b,), x.new_ones(())); x.index_put((b[:, 0],), y[0].detach(), accumulate=True)
        aten.index_put(x, [None, b[0]], y[:, :1].detach())
        x.index_put((b,), y.detach().ravel()[:6])
        x.masked_scatter(b, y); x.masked_scatter(b[0], y); x.gather(0, i); x.gather(-1, i[:2, :3])
        x.take_along_dim(i, 0); x.take(-1 - i); x.scatter(0, order[:, None], y[:, :1])
        x.scatter(-1, i, 2)
        x.scatter_add(0, i, y); x.scatter_add(-1, i[:2], y.detach())
        n.scatter(0, i, 2, reduce="multiply")
        x.scatter_reduce(0, i, y, "amax"); x.scatter_reduce(0, i, y, "amin", include_self=False)
        x.scatter_reduce(0, i, y, "mean"); x.scatter_reduce(-1, i, y, "mean", include_self=False)
        n.scatter_reduce(0, i, m, "mean"); n.scatter_reduce(0, i, m, "prod", include_self=False)
        x.index_select(0, i.ravel()); x.index_select(-1, i.amax())
        x.index_add(-1, i[0], y, alpha=2)
        x.index_copy(0, order, y); x.index_fill(0, -1 - i[0, :2], 3); F.one_hot(i, 3)
        x.index_reduce(-1, i[0], y, "amax", include_self=False); x.put(order, y[:, 0])
        x.repeat_interleave(order, 0, output_size=len(order))
    """,
    "complex_numbers": """
        z; torch.polar(p, y); torch.view_as_complex(x.view(3, 2, 2)); z.real; z.imag; z.conj().imag
        z.abs(); z.angle(); x.angle(); (z * z.conj()).real; z.conj_physical(); (z / (z + 2)).imag
        z.exp().real; z.sum(0); z.var(); z.sgn(); (z @ z.mH).imag; z.to(torch.bool)
        fft.fft(z).abs(); fft.ifft2(z, norm="ortho").imag; fft.fft(x).abs(); fft.rfft(x, 5).abs()
        fft.rfft2(x, norm="forward").real; fft.irfft(z); fft.irfft2(z, (3, 5)); fft.hfft(z)
        fft.fftn(x.view(2, 1, 3, 2)).real; fft.fftshift(x)
        torch.hann_window(6); fft.fftfreq(5); fft.rfftfreq(4, 0.5)
        torch.stft(x.ravel(), 4, 2, window=p[0], return_complex=True).abs()
    """,
    "linear_algebra": """
        linalg.cholesky(s); linalg.cholesky(s, upper=True); linalg.cholesky_ex(-s.detach()).info > 0
        linalg.solve_triangular(s, y, upper=True); torch.cholesky_solve(y, linalg.cholesky(s))
        linalg.solve_triangular(s, y.mT, upper=False, left=False, unitriangular=True)
        torch.cholesky_inverse(linalg.cholesky(s)); linalg.inv(a); linalg.det(a); linalg.slogdet(a)
        s.logdet(); a.mT.det(); a.mT.slogdet(); torch.complex(a, s).det().real
        linalg.solve(a, y); linalg.solve(a, y[:, 0]); linalg.solve(a, y.mT, left=False)
        linalg.solve(torch.stack([a, s]), y); linalg.lu_factor(a.detach()); linalg.matrix_exp(a)
        linalg.qr(x.mT).Q.abs(); linalg.qr(x.detach(), "r").R.abs(); linalg.svdvals(x)
        linalg.svd(x, False).U.abs(); linalg.svdvals(x.detach()); linalg.eigh(s).eigenvectors.abs()
        linalg.eigvalsh(a.detach(), "U"); linalg.pinv(x); linalg.pinv(s.detach(), hermitian=True)
        torch.cdist(x, y); torch.cdist(x, y[None], 1); torch.cdist(x, x, 3)
        torch.cdist(x, y, torch.inf); linalg.cross(x, y, dim=0); linalg.matrix_norm(x, "nuc")
    """,
}

DERIVED = {
    "z": "torch.complex(x, y)",
    "s": "x @ x.mT + torch.eye(3)",
    "a": "x[:, :3] + torch.eye(3).flip(0) * 2",
    "order": "i[:, 0].argsort(stable=True)",
    "ranked": "n * 16 + torch.arange(n.numel()).view(n.shape)",
    "edges": "torch.tensor([-1.0, 0.0, 0.5, 2.0])",
}
"""Holds further tensors that the expressions may name."""


def cases_of(family):
    return [each.strip() for line in CASES[family].strip().splitlines() for each in line.split(";")]
