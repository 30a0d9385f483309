# @package _global_
# A small Llama that learns English byte by byte, from a built-in book or from your own text.
#   python -m platform +experiment=language_model [dataset.root=TEXT]
# About a minute on two CPU cores; an eval/perplexity of 5.03 a byte on the last part of the book.
defaults:
  - override /model: causal_lm
  - override /dataset: prose
  - override /schedule: warmup_cosine

main_metrics: [eval/loss, eval/perplexity]
dataset: {length: 128}
schedule: {steps: 600, batch_size: 16}
optimizer: {lr: 5e-3, betas: [0.9, 0.95], weight_decay: 0.1, decay_min_axes: 2, clip: 1.0}
log: {every: 10}
eval: {every: 25%}
