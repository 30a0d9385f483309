# @package _global_
# SpliceAI's 80-context CNN at half width, on the built-in stretch of fruit fly.
#   python -m platform +experiment=splice
# 94 s of one CPU core; top-k accuracy 0.78 for donors and 0.74 for acceptors on validation genes.
defaults:
  - override /model: splice_cnn
  - override /dataset: genome_fly
  - override /schedule: warmup_cosine

main_metrics: [eval/donor_1_accuracy, eval/acceptor_1_accuracy]
model: {width: 16}
dataset: {window: 250, background: 0.15}
schedule: {steps: 2500, batch_size: 16}
optimizer: {lr: 1e-2, weight_decay: 0.3, clip: 1.0, no_decay: ["*.bias"]}
eval: {quick_every: 25%}
