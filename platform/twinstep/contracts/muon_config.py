"""Defines the `optimizer.muon.*` keys."""

from dataclasses import dataclass
from typing import Annotated, Literal

from twinstep.contracts.settings import Amount, Fraction, Patterns, SettingError, Within


@dataclass(frozen=True, kw_only=True)
class MuonConfig:
    """Describes how `muon` updates matrices. AdamW has the other parameters."""

    momentum: Fraction = 0.95
    """Sets the decay rate of the gradients' moving average."""
    nesterov: bool = True
    """Uses Nesterov's momentum."""
    bias_correction: bool = False
    """Corrects Nesterov's momentum for an average that starts at zero, as Optax does."""
    steps: Annotated[int, Within(1, 99)] = 5
    """Sets the number of Newton–Schulz iterations."""
    coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    """Sets the coefficients of the iteration's polynomial, from the lowest power."""
    eps: Amount = 1e-7
    """Sets the least norm that a matrix is divided by before the iterations."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """Sets the type that the iterations compute in. torch's own Muon uses `bf16`."""
    scale: Literal["original", "match_rms_adamw"] = "original"
    """Chooses the factor of an orthogonalised matrix.

    `original` is √max(1, outputs / inputs). `match_rms_adamw` is 0.2 √max(outputs, inputs), which
    suits a learning rate that was tuned for AdamW.
    """
    adamw_lr: Amount | None = None
    """Sets the peak learning rate of the parameters that AdamW has. With null, it is `lr`."""
    include: Patterns = ()
    """Selects further parameters for Muon. Those with fewer than two axes stay with AdamW."""
    exclude: Patterns = ()
    """Selects matrices to leave to AdamW."""

    def __post_init__(self) -> None:
        if self.momentum == 1:
            raise SettingError("momentum=1 would never learn. Keep it below 1.")
        if not self.eps:
            raise SettingError("eps=0 would divide a zero gradient by zero. Use 1e-7.")
        if self.bias_correction and not (self.nesterov and self.momentum):
            raise SettingError("bias_correction has no effect without Nesterov's momentum.")
