import optax
from flax import nnx


class Mlp(nnx.Module):
    def __init__(self, features: int, num_classes: int, rngs: nnx.Rngs, width: int = 64) -> None:
        first, second = nnx.Linear(features, width, rngs=rngs), nnx.Linear(width, width, rngs=rngs)
        self.body = nnx.Sequential(first, nnx.gelu, second, nnx.gelu)
        self.head = nnx.Linear(width, num_classes, rngs=rngs)

    def __call__(self, batch: dict, knobs: dict) -> dict:
        logits = self.head(self.body(batch["point"]))
        return {
            "loss": optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]),
            "accuracy": logits.argmax(-1) == batch["label"],
        }
