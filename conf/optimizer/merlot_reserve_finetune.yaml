name: adam_bf16
betas: [0.9, 0.98]
eps: 1e-6
weight_decay: 0.1
decay_to: initial
decay_min_axes: 2
