"""Declares the tokenizer's architecture, which the tokenizer's and the transformer's runs share."""

import itertools
from dataclasses import dataclass

from twinstep.settings import Positive, SettingError

EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class TokenizerShape:
    """Holds the tokenizer's sizes. The defaults are those of the 2B model's released tokenizer."""

    bits: Positive = 32
    """Sets the code's number of channels, each of which is one bit of a token."""
    base_channels: Positive = 128
    """Sets the width that the levels' multipliers apply to."""
    encoder_mult: tuple[Positive, ...] = (1, 2, 4, 4, 4)
    """Lists the encoder's width multipliers. Every level but the last halves the picture."""
    decoder_mult: tuple[Positive, ...] = (1, 2, 4, 4, 4)
    """Lists the decoder's width multipliers, also from the finest level to the coarsest."""
    res_blocks: Positive = 2
    """Sets the number of residual blocks in an encoder level. A decoder level has one more."""
    groups: Positive = 32
    """Sets the number of groups in each group normalisation."""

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
        """Returns the input and output widths of each encoder level, finest first."""
        return list(itertools.pairwise(self.base_channels * m for m in (1, *self.encoder_mult)))

    @property
    def up(self) -> list[tuple[int, int]]:
        """Returns the same widths for the decoder, which runs through its levels in reverse."""
        widths = [self.base_channels * m for m in self.decoder_mult]
        return list(zip([*widths[1:], widths[-1]], widths, strict=True))
