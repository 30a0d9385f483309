# An experiment adds what its finetune phase changes.
phases:
  warmup: {length: 5%, knobs: {lr: {from: 0.0, to: 1.0}}}
  pretrain: {length: rest}
  finetune: {length: 40%, knobs: {lr: {shape: cosine, to: 0.0}}}
