# @package _global_
# The tokenizer's second stage. A step has 8, 4 or 2 pictures a device, of 256, 512 or 1,024 pixels.
#   python -m platform +experiment=infinity_tokenizer_mixed dataset.root=OPENIMAGES \
#       init_from=FIRST_STAGE backend.nodes=4 backend.devices=8
# Not run at this size.
defaults: [infinity_tokenizer_256, _self_]

model: {sizes: [[256, 4], [512, 2], [1024, 1]]}
schedule:
  steps: 200000
  batch_size: 64
  phases:
    alone: {length: 0}
    slow: {length: 25%}
