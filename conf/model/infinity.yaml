# Small, on the small tokenizer and the built-in text encoder.
_target_: twinstep_zoo.infinity.Infinity
width: 64
depth: 3
heads: 2
tokenizer:
  {bits: 16, base_channels: 16, encoder_mult: [1, 2, 2], decoder_mult: [1, 1, 2], res_blocks: 1, groups: 4}
text_encoder: builtin
text_length: 16
