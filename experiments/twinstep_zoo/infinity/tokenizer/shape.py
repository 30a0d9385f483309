"""The tokenizer's architecture, which its own training and the transformer's both name."""

import itertools
from dataclasses import dataclass

from twinstep.settings import Positive, SettingError

EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class TokenizerShape:
    """The defaults are those of the released tokenizer for the 2B model."""

    bits: Positive = 32
    """Channels of the code, each one bit of a token."""
    base_channels: Positive = 128
    """The width that the levels' multipliers apply to."""
    encoder_mult: tuple[Positive, ...] = (1, 2, 4, 4, 4)
    """A multiplier for each level. Every level but the last halves the picture."""
    decoder_mult: tuple[Positive, ...] = (1, 2, 4, 4, 4)
    """The decoder's, also from the finest level to the coarsest."""
    res_blocks: Positive = 2
    """Residual blocks in a level of the encoder. The decoder has one more."""
    groups: Positive = 32
    """Groups in each normalisation."""

    def __post_init__(self) -> None:
        if not self.encoder_mult or len(self.encoder_mult) != len(self.decoder_mult):
            raise SettingError(
                f"encoder_mult={list(self.encoder_mult)} and decoder_mult="
                f"{list(self.decoder_mult)} need the same number of levels, and at least one."
            )
        if self.base_channels % self.groups:
            raise SettingError(
                f"groups={self.groups} does not divide base_channels={self.base_channels}."
            )

    @property
    def stride(self) -> int:
        return int(2 ** (len(self.encoder_mult) - 1))

    @property
    def down(self) -> list[tuple[int, int]]:
        """The widths into and out of each level of the encoder, finest first."""
        return list(itertools.pairwise(self.base_channels * m for m in (1, *self.encoder_mult)))

    @property
    def up(self) -> list[tuple[int, int]]:
        """The same for the decoder, which runs through them backwards."""
        widths = [self.base_channels * m for m in self.decoder_mult]
        return list(zip([*widths[1:], widths[-1]], widths, strict=True))
