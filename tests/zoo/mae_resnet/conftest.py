import pytest
from PIL import Image

from twinstep.data.digits import Digits


@pytest.fixture(scope="session")
def vae(tmp_path_factory):
    """diffusers' own VAE with small random weights, and the folder that it saved."""
    import diffusers
    import torch

    torch.manual_seed(0)
    model = diffusers.AutoencoderKL(
        block_out_channels=(8, 16),
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        layers_per_block=2,
        norm_num_groups=4,
    ).requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder := tmp_path_factory.mktemp("vae"))
    return model, folder


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """Digits 0 to 2 as a folder of pictures."""
    root, data = tmp_path_factory.mktemp("pictures"), Digits(zoom=2).open()
    for split, source in {"train": data.train, "val": data.val}.items():
        for number, (image, label) in enumerate(zip(*source.columns.values(), strict=True)):
            if label < 3 and number < 200:
                (folder := root / split / "=bc"[label]).mkdir(parents=True, exist_ok=True)
                Image.fromarray(image[..., 0]).save(folder / f"{number}.png")
    return root
