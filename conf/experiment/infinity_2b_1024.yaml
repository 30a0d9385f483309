# @package _global_
# The 2B Infinity's third stage, at 1,024 pixels. The second stage's run brings its tokenizer.
#   python -m platform +experiment=infinity_2b_1024 dataset.root=RECORDS init_from=SECOND_STAGE \
#       backend.nodes=8 backend.devices=8
# Not run at this size.
defaults: [infinity_2b, _self_]

dataset: {image_size: 1024}
backend: {microbatches: 4}  # The tokenizer's feature maps take most of the memory.
schedule: {steps: 60000, batch_size: 2048}
optimizer: {lr: 2e-5}
