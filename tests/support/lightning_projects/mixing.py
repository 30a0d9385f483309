"""Plain datasets for a mixture, and a module whose scheduler has Lightning's default interval."""

import torch
from habits import Small
from torch.utils.data import TensorDataset


def numbered(first):
    def split(start, size):
        numbers = torch.arange(start, start + size)
        return TensorDataset(numbers[:, None].repeat(1, 8).float(), numbers % 3)

    return split(first, 10), split(first + 10, 6)


class ByEpoch(Small):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]
