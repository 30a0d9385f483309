"""Says which of a metric's values is best."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

BestIs = Literal["min", "max"]

_WORDS: dict[BestIs, str] = {
    "min": "loss error err perplexity ppl nll bpb bpc bpd mse rmse mae mape fid rfid lpips wer cer",
    "max": "accuracy acc auc auroc auprc f1 precision recall iou miou dice bleu rouge psnr ssim r2 "
    "reward",
}


def direction_of(metric: str) -> BestIs | None:
    """Reads the direction from the words of a metric's name. It is None unless they agree."""
    words = re.split(r"[^a-z0-9]+", metric.partition("/")[2].lower())
    stems = {*words, *(word.rstrip("0123456789") for word in words)}
    found = [best_is for best_is, known in _WORDS.items() if stems.intersection(known.split())]
    return found[0] if len(found) == 1 else None


@dataclass(frozen=True)
class Goal:
    metric: str
    best_is: BestIs

    def improves(self, value: float, best: float | None, by: float = 0.0) -> bool:
        """Says whether `value` beats `best` by more than `by`. It must be finite to do so."""
        if not math.isfinite(value):
            return False
        return best is None or (best - value if self.best_is == "min" else value - best) > by

    def best_step(self, scores: Mapping[int, float]) -> int:
        """Returns the step of the best score, and the earliest if there is a tie."""
        return (min if self.best_is == "min" else max)(sorted(scores), key=scores.__getitem__)
