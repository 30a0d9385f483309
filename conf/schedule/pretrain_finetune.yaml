# An experiment adds what its finetune phase changes.
phases:
  warmup: {length: 20%, knobs: {lr: {from: 0.0, to: 1.0}}}
  pretrain: {length: rest}
  finetune: {length: 60%, knobs: {lr: {shape: cosine, to: 0.0}}}
