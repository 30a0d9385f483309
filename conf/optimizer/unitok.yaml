# UniTok's two updates, as published.
name: adamw
lr: 5e-4
betas: [0.9, 0.95]
eps: 1e-6
weight_decay: 0.02
decay_min_axes: 2
clip: 10.0
updates:
  disc:
    method: criticise
    parameters: [disc]
    lr: 2e-5
    betas: [0.5, 0.9]
    eps: 1e-6
    weight_decay: 0.2
    decay_min_axes: 2
    clip: 10.0
