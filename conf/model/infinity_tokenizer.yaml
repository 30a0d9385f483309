# Small, and with neither LPIPS nor a discriminator.
_target_: twinstep_zoo.infinity.BitTokenizer
tokenizer:
  {bits: 16, base_channels: 16, encoder_mult: [1, 2, 2], decoder_mult: [1, 1, 2], res_blocks: 1, groups: 4}
critic_width: null
lpips: null
