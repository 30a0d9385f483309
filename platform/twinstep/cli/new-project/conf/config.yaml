defaults:
  - backend: lightning
  - model: mlp
  - dataset: spirals
  - schedule: warmup_cosine
  - _self_

# Values of your own, for other settings to refer to.
vars:
  width: 64

# The results that lead the closing summary, `twinstep runs` and the report.
main_metrics: [eval/accuracy, eval/loss]

schedule:
  steps: 400
  batch_size: 64

optimizer:
  lr: 1e-2
