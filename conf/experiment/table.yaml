# @package _global_
# A small perceptron on a table: scikit-learn's breast cancer data, or a file of your own.
#   python -m platform +experiment=table
#   python -m platform +experiment=table dataset.root=FILE dataset.target=COLUMN
# About 15 seconds on one CPU core; an eval/accuracy of 0.965, and 0.988 on the test rows.
defaults:
  - override /model: table_mlp
  - override /dataset: table
  - override /schedule: warmup_cosine

# Classes and regression share only the loss. Add eval/accuracy or eval/rmse to suit the target.
main_metrics: [eval/loss]
dataset: {root: null, target: null}
schedule: {steps: 30epochs, batch_size: 32}
optimizer: {lr: 2e-3, weight_decay: 0.1}
eval: {every: 3epochs}
checkpoint: {keep_best: eval/loss}
