# @package _global_
# The 2B Infinity's second stage, at 512 pixels. The first stage's run brings its tokenizer.
#   python -m platform +experiment=infinity_2b_512 dataset.root=RECORDS init_from=FIRST_STAGE \
#       backend.nodes=8 backend.devices=8
# Not run at this size.
defaults: [infinity_2b, _self_]

dataset: {image_size: 512}
backend: {microbatches: 2}
schedule: {steps: 110000}
