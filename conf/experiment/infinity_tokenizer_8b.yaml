# @package _global_
# The 8B Infinity's tokenizer, of stride 8 and 14 bits: 81,624,209 parameters and a discriminator.
#   python -m platform +experiment=infinity_tokenizer_8b dataset.root=OPENIMAGES backend.devices=8
# Not run at this size.
defaults: [infinity_tokenizer_256, _self_]

model:
  tokenizer: {bits: 14, encoder_mult: [1, 2, 4, 4], decoder_mult: [1, 2, 4, 4]}
