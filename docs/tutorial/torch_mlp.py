from torch import nn
from torch.nn import functional as F


class Mlp(nn.Module):
    def __init__(self, features: int, num_classes: int, width: int = 64) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(features, width), nn.GELU(), nn.Linear(width, width), nn.GELU()
        )
        self.head = nn.Linear(width, num_classes)

    def forward(self, batch: dict, knobs: dict) -> dict:
        logits = self.head(self.body(batch["point"]))
        return {
            "loss": F.cross_entropy(logits, batch["label"], reduction="none"),
            "accuracy": logits.argmax(-1) == batch["label"],
        }
