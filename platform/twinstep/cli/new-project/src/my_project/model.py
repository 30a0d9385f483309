from torch import Tensor, nn
from torch.nn import functional as F


class Mlp(nn.Module):
    """Classifies points with two hidden layers."""

    def __init__(self, features: int, num_classes: int, width: int, activation: nn.Module) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(features, width), activation, nn.Linear(width, width), activation
        )
        self.head = nn.Linear(width, num_classes)

    def forward(self, batch: dict[str, Tensor], knobs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns values for each example. `loss` is minimised, and all are logged."""
        logits = self.head(self.body(batch["point"]))
        return {
            "loss": F.cross_entropy(logits, batch["label"], reduction="none"),
            "accuracy": logits.argmax(-1) == batch["label"],
        }
