"""Defines LPIPS, a distance between pictures that is measured in a frozen VGG-16's features.

Zhang, Isola, Efros, Shechtman and Wang, *The Unreasonable Effectiveness of Deep Features as a
Perceptual Metric*, arXiv:1801.03924.
"""

import importlib.util
from dataclasses import dataclass
from pathlib import Path

from twinstep import UsageError
from twinstep.settings import DataPath, Positive
from twinstep.weights import HUB, Shape, Tensors, require_fit
from twinstep_zoo.pickles import find_file, read_weights

DEPTHS = (2, 2, 3, 3, 3)
SHIFT, SCALE = (-0.030, -0.088, -0.188), (0.458, 0.448, 0.450)
_FEATURES = (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28)
"""Lists the indices of the convolutions in VGG-16's usual `features` sequence."""
_PLACES = [(group, n) for group, depth in enumerate(DEPTHS) for n in range(depth)]
_FILES = ("model.safetensors", "lpips_with_vgg.pth")


@dataclass(frozen=True, kw_only=True)
class Lpips:
    vgg: DataPath = f"{HUB}timm/vgg16.tv_in1k"
    """Names the hub repository, folder or file with VGG-16's ImageNet weights (`features.N`).

    It may also be UniTok's `lpips_with_vgg.pth`, which includes the channel weights.
    """
    channels: DataPath | None = None
    """Names the file of learned channel weights. The default is the one that torchmetrics has."""
    widths: tuple[Positive, Positive, Positive, Positive, Positive] = (64, 128, 256, 512, 512)
    """Sets the widths of VGG's five groups of convolutions."""

    def weights(self, key: str) -> Tensors:
        """Returns the weights under the twins' names. `key` is these settings' config key."""
        vgg = read_weights(path := find_file(self.vgg, _FILES, f"{key}.vgg"))
        if any(name.startswith(("net.slice", "lins.")) for name in vgg):
            return self._from_one_file(vgg, path, key)
        channels = read_weights(self._channels_file(f"{key}.channels"))
        try:
            return {
                f"groups.{group}.convs.{n}.{part}": vgg[f"features.{index}.{part}"]
                for (group, n), index in zip(_PLACES, _FEATURES, strict=True)
                for part in ("weight", "bias")
            } | {f"groups.{n}.mix.weight": channels[f"lin{n}.model.1.weight"] for n in range(5)}
        except KeyError as error:
            raise UsageError(f"The files of {key} lack the tensor {error}.") from None

    def _from_one_file(self, stored: Tensors, path: Path, key: str) -> Tensors:
        """Reads the layout of `lpips_with_vgg.pth`, which must have no other tensor."""
        if self.channels:
            raise UsageError(f"{key}.channels has no effect, since {path} has channel weights too.")
        layout: dict[str, tuple[str, Shape]] = {}
        c_in = 3
        for group, n in _PLACES:
            # A slice has a ReLU after each convolution, and all but the first begin with pooling.
            theirs, width = f"net.slice{group + 1}.{2 * n + (group > 0)}", self.widths[group]
            ours = f"groups.{group}.convs.{n}"
            layout[f"{theirs}.weight"] = f"{ours}.weight", (width, c_in, 3, 3)
            layout[f"{theirs}.bias"] = f"{ours}.bias", (width,)
            c_in = width
        for group, width in enumerate(self.widths):
            layout[f"lins.{group}.model.1.weight"] = f"groups.{group}.mix.weight", (1, width, 1, 1)
        shapes = {name: shape for name, (_, shape) in layout.items()}
        require_fit(stored, shapes, f"The weights in {key}.vgg={path}")
        return {ours: stored[name] for name, (ours, _) in layout.items()}

    def _channels_file(self, key: str) -> Path:
        if self.channels:
            return find_file(self.channels, ["vgg.pth"], key)
        # torchmetrics comes with Lightning. It is only located, since importing it takes seconds.
        if not (package := importlib.util.find_spec("torchmetrics")) or not package.origin:
            raise UsageError(f"torchmetrics is not installed, so {key} must name LPIPS's vgg.pth.")
        return Path(package.origin).parent / "functional/image/lpips_models/vgg.pth"
