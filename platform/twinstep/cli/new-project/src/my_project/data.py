import numpy as np


class Spirals:
    """Holds points on interleaved spiral arms, labelled by arm.

    Twinstep builds it twice, with `split` as "train" and as "val".
    """

    def __init__(self, split: str, arms: int) -> None:
        rng = np.random.default_rng(0 if split == "train" else 1)
        self.labels = rng.integers(arms, size=2000 if split == "train" else 500)
        radius = rng.uniform(0.1, 1.0, len(self.labels))
        angle = 2 * np.pi * self.labels / arms + 5 * radius + rng.normal(0, 0.15, len(radius))
        self.points = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1)
        # These fill the model's arguments of the same names.
        self.facts = {"features": 2, "num_classes": arms}

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return {"point": self.points[index], "label": self.labels[index]}
