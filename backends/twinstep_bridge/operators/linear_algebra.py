"""Lowers factorisations, linear systems and distances.

An operator's `info` is 1 for any matrix that fails, where torch also says at which row.
"""

from typing import Any

import jax.numpy as jnp
import jax.scipy.linalg
from jax import Array, lax
from torch import fx

from twinstep_bridge.operators.operands import Out, aten, recorded
from twinstep_bridge.registry import register


def _adjoint(matrix: Array) -> Array:
    return matrix.mT.conj()


def _batched(x: Array, like: Any) -> Array:
    return jnp.broadcast_to(x, (*like.shape[:-2], *x.shape[-2:]))


@register(aten.linalg_cholesky_ex)
def cholesky(x: Array, *, upper: bool, check_errors: bool) -> tuple[Array, Array]:
    factor = jnp.linalg.cholesky(x, upper=upper, symmetrize_input=False)
    return factor, jnp.isnan(factor).any((-2, -1))


@register(aten.cholesky_inverse)
def cholesky_inverse(factor: Array, upper: bool, *, out: Out) -> Array:
    return cholesky_solve(jnp.eye(factor.shape[-1], dtype=factor.dtype), factor, upper, out=out)


@register(aten.linalg_solve_triangular)
def solve_triangular(
    a: Array, b: Array, *, upper: bool, left: bool = True, unitriangular: bool = False, out: Out
) -> Array:
    a, b = _batched(a, out), _batched(b, out)
    return lax.linalg.triangular_solve(
        a, b, left_side=left, lower=not upper, unit_diagonal=unitriangular
    )


@register(aten.cholesky_solve)
def cholesky_solve(b: Array, factor: Array, upper: bool, *, out: Out) -> Array:
    lower = _adjoint(factor) if upper else factor
    halfway = solve_triangular(lower, b, upper=False, out=out)
    return solve_triangular(_adjoint(lower), halfway, upper=True, out=out)


@register(aten.linalg_lu_factor_ex)
def lu_factor(x: Array, *, check_errors: bool = False) -> tuple[Array, Array, Array]:
    """Counts the pivots from 1, as LAPACK does."""
    factors, pivots, _ = lax.linalg.lu(x)
    return factors, pivots + 1, (factors.diagonal(0, -2, -1) == 0).any(-1)


@register(aten.linalg_lu_solve)
def lu_solve(factors: Array, pivots: Array, b: Array, *, left: bool, adjoint: bool) -> Array:
    if not left:
        return _adjoint(lu_solve(factors, pivots, _adjoint(b), left=True, adjoint=not adjoint))

    def solve(factors: Array, pivots: Array, b: Array) -> Array:
        return jax.scipy.linalg.lu_solve((factors, pivots - 1), b, trans=2 * adjoint)

    return jnp.vectorize(solve, signature="(n,n),(n),(n,k)->(n,k)")(factors, pivots, b)


@register(aten._linalg_solve_ex)
def solve(a: Array, b: Array, *, left: bool, check_errors: bool) -> tuple[Array, ...]:
    factors, pivots, info = lu_factor(a)
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    x = lu_solve(factors, pivots, b[..., None] if is_vector else b, left=left, adjoint=False)
    return x[..., 0] if is_vector else x, factors, pivots, info


register(aten.linalg_inv_ex)(lambda x, check_errors: (jnp.linalg.inv(x), lu_factor(x)[2]))
register(aten.linalg_matrix_exp)(lambda x: jax.scipy.linalg.expm(x, max_squarings=64))


@register(aten._linalg_slogdet)
def log_determinant(x: Array, *, node: fx.Node) -> tuple[Array, ...]:
    # The backward pass expects the factors of the transpose, if the matrix is real and contiguous.
    is_transposed = recorded(node, 0).is_contiguous() and x.dtype.kind != "c"
    return *jnp.linalg.slogdet(x), *lu_factor(x.mT if is_transposed else x)[:2]


register(aten._linalg_det)(lambda x, node: (jnp.linalg.det(x), *log_determinant(x, node=node)[2:]))


def _blank(out: Out) -> Array:
    """Stands for a result that the call did not ask for."""
    return jnp.zeros(out.shape, out.dtype)


@register(aten.linalg_qr)
def qr(x: Array, mode: str, *, out: Any) -> tuple[Array, Array]:
    q, r = lax.linalg.qr(x, full_matrices=mode == "complete")
    return _blank(out[0]) if mode == "r" else q, r


@register(aten._linalg_svd)
def svd(x: Array, full: bool, with_vectors: bool, *, out: Any) -> Any:
    if with_vectors:
        return jnp.linalg.svd(x, full)
    return _blank(out[0]), jnp.linalg.svdvals(x), _blank(out[2])


@register(aten._linalg_eigh)
def eigh(x: Array, triangle: str, with_vectors: bool, *, out: Any) -> tuple[Array, Array]:
    values, vectors = jnp.linalg.eigh(x, triangle.upper(), symmetrize_input=False)
    return values, vectors if with_vectors else _blank(out[1])


@register(aten.linalg_pinv.atol_rtol_tensor)
def pseudoinverse(x: Array, *, atol: Array | None, rtol: Array | None, hermitian: bool) -> Array:
    if hermitian:
        x = jnp.tril(x) + _adjoint(jnp.tril(x, -1))
    u, values, vh = jnp.linalg.svd(x, full_matrices=False)
    least = jnp.zeros(()) if atol is None else atol
    if rtol is None:
        rtol = jnp.where(least > 0, 0, jnp.finfo(x.dtype).eps * max(x.shape[-2:]))
    kept = values > jnp.maximum(least[..., None], rtol[..., None] * values[..., :1])
    return _adjoint(vh) * jnp.where(kept, 1 / values, 0)[..., None, :] @ _adjoint(u)


def _differences(x: Array, y: Array) -> Array:
    return x[..., :, None, :] - y[..., None, :, :]


register(aten._cdist_forward)(
    lambda x, y, order, _: jnp.linalg.vector_norm(_differences(x, y), axis=-1, ord=order)
)


@register(aten._cdist_backward)
def distances_backward(slope: Array, x: Array, y: Array, order: float, distances: Array) -> Array:
    gaps, distances = _differences(x, y), distances[..., None]
    shares = abs(gaps) == distances if order == jnp.inf else (abs(gaps) / distances) ** (order - 1)
    shares = jnp.where((gaps == 0) | (order == 0), 0, jnp.sign(gaps) * shares)
    return (slope[..., None] * shares).sum(-2)
