phases:
  warmup: {length: 5%, knobs: {lr: {from: 0.0, to: 1.0}}}
  train: {length: rest, knobs: {lr: {shape: cosine, to: 0.0}}}
