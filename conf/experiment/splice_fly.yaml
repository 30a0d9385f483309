# @package _global_
# The learning check: train on the first 4 Mb of the built-in fly data, and test on the last.
#   python -m platform +experiment=splice_fly
# 243 s of one CPU core; top-k accuracy 0.79 for donors and 0.74 for acceptors.
defaults: [splice, _self_]

model: {context: 200, kernel_sizes: [11, 11, 11, 11], dilations: [1, 1, 4, 4]}
dataset: {window: 400, background: 0.3, validation_fraction: 0.0, evaluate: test}
schedule: {steps: 5000}
optimizer: {weight_decay: 0.3}
eval: {quick_every: null}
