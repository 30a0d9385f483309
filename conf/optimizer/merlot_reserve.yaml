# As published. The original decays what has two axes in its own layout, and that includes the
# biases of maps into attention heads.
name: adam_bf16
bias_correction: false
betas: [0.9, 0.98]
eps: 1e-6
weight_decay: 0.1
no_decay:
  - contrastive_scales
  - head.bias
  - "*_ln"
  - "*.cls"
  - "*.cls_proj.bias"
  - "*.embedding.bias"
  - "*.intermediate.bias"
  - "*.out.bias"
