# Infinity's curves for rate, weight decay and clip limit. Each arrives on the run's last step.
phases:
  warmup:
    length: 1%
    knobs:
      lr: {from: 0.005, to: 1.0}
      weight_decay: {shape: cosine, from: 1.0, to: 0.2, over: rest, stretch: -1}
      # 0.3^(20t/(M−1)) + 0.2
      clip: {shape: exponential, from: 1.0, to: 3.486784401e-11, plus: 0.2, over: rest, stretch: -1}
  train:
    length: rest
    knobs:
      lr: {shape: linear, from: 1.0, to: 0.1, hold: 0.05, stretch: -1}
