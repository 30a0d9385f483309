class WorstLoss:
    """An evaluator: the loss of the hardest held-out example."""

    def __call__(self, evaluation) -> dict:
        return {"worst_loss": max(each["loss"].max() for each in evaluation.outputs("__call__"))}


class Announce:
    """A callback: speaks up the first time that the loss is below a level."""

    def __init__(self, level: float) -> None:
        self.level = level

    def __call__(self, step: int, metrics: dict) -> None:
        if metrics["loss"] < self.level:
            print(f"The loss is below {self.level} at step {step}.")
            self.level = 0
