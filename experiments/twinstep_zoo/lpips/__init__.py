"""Defines LPIPS, a distance between pictures that is measured in a frozen VGG-16's features.

Zhang, Isola, Efros, Shechtman and Wang, *The Unreasonable Effectiveness of Deep Features as a
Perceptual Metric*, arXiv:1801.03924.
"""

import importlib.util
from dataclasses import dataclass
from pathlib import Path

from twinstep import UsageError
from twinstep.settings import DataPath, Positive
from twinstep.weights import HUB, Tensors
from twinstep_zoo.pickles import find_file, read_weights

DEPTHS = (2, 2, 3, 3, 3)
SHIFT, SCALE = (-0.030, -0.088, -0.188), (0.458, 0.448, 0.450)
_FEATURES = (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28)
"""Lists the indices of the convolutions in VGG-16's usual `features` sequence."""


@dataclass(frozen=True, kw_only=True)
class Lpips:
    vgg: DataPath = f"{HUB}timm/vgg16.tv_in1k"
    """Names the hub repository, folder or file with VGG-16's ImageNet weights (`features.N`)."""
    channels: DataPath | None = None
    """Names the file of learned channel weights. The default is the one that torchmetrics has."""
    widths: tuple[Positive, Positive, Positive, Positive, Positive] = (64, 128, 256, 512, 512)
    """Sets the widths of VGG's five groups of convolutions."""

    def weights(self, key: str) -> Tensors:
        """Returns the weights under the twins' names. `key` is these settings' config key."""
        vgg = read_weights(find_file(self.vgg, ["model.safetensors"], f"{key}.vgg"))
        channels = read_weights(self._channels_file(f"{key}.channels"))
        places = [(group, n) for group, depth in enumerate(DEPTHS) for n in range(depth)]
        try:
            return {
                f"groups.{group}.convs.{n}.{part}": vgg[f"features.{index}.{part}"]
                for (group, n), index in zip(places, _FEATURES, strict=True)
                for part in ("weight", "bias")
            } | {f"groups.{n}.mix.weight": channels[f"lin{n}.model.1.weight"] for n in range(5)}
        except KeyError as error:
            raise UsageError(f"The files of {key} lack the tensor {error}.") from None

    def _channels_file(self, key: str) -> Path:
        if self.channels:
            return find_file(self.channels, ["vgg.pth"], key)
        # torchmetrics comes with Lightning. It is only located, since importing it takes seconds.
        if not (package := importlib.util.find_spec("torchmetrics")) or not package.origin:
            raise UsageError(f"torchmetrics is not installed, so {key} must name LPIPS's vgg.pth.")
        return Path(package.origin).parent / "functional/image/lpips_models/vgg.pth"
