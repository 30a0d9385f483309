# @package _global_
# The released 8B Infinity, on a patchified tokenizer of stride 8: 8,375,791,824 parameters.
#   python -m platform +experiment=infinity_8b dataset.root=RECORDS model.tokenizer_from=TOKENIZER \
#       backend.nodes=8 backend.devices=8 backend.microbatches=4
# Not run at this size. The schedule is that of the 2B model's first stage.
defaults: [infinity_2b, _self_]

model:
  width: 3584
  depth: 40
  heads: 28
  patchify: true
  tokenizer: {bits: 14, encoder_mult: [1, 2, 4, 4], decoder_mult: [1, 2, 4, 4]}
