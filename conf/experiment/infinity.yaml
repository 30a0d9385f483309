# @package _global_
defaults:
  - override /model: infinity
  - override /dataset: twemoji
  - override /schedule: warmup_cosine
  - override /optimizer: infinity

needs:
  # Always on one backend, so that both backends learn from the same bits.
  tokenizer: {experiment: infinity_tokenizer, overrides: [backend=lightning]}
model: {tokenizer_from: needs://tokenizer}
dataset: {augment: false, resize: lanczos}
schedule: {steps: 600, batch_size: 16}
optimizer: {lr: 3e-3, weight_decay: 0.05}
log: {every: 10}
eval: {variants: []}
