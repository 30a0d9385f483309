"""Says how a layer's weight is read as a matrix from inputs to outputs."""

from collections.abc import Sequence
from typing import NamedTuple


class MatrixAxes(NamedTuple):
    """Names the axes that are flattened to a matrix's rows and to its columns.

    Any other axes stack separate matrices, as those of scanned layers do.
    """

    outputs: tuple[int, ...]
    inputs: tuple[int, ...]

    @classmethod
    def outputs_first(cls, ndim: int) -> "MatrixAxes":
        """Describes torch's usual layout, (out, in, …)."""
        return cls((0,), tuple(range(1, ndim)))

    def renumbered(self, axes: Sequence[int] | None) -> "MatrixAxes":
        """Describes the same matrix in a layout that has axis `n` at `axes[n]`."""
        return MatrixAxes(*(tuple(axes[n] for n in side) for side in self)) if axes else self
