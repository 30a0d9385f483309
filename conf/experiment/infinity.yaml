# @package _global_
# A small Infinity on the built-in Twemoji. Its tokenizer is trained first, and then reused.
#   python -m platform +experiment=infinity
# 181 s on two CPU cores, tokenizer included; 0.668 of held-out bits.
defaults:
  - override /model: infinity
  - override /dataset: twemoji
  - override /schedule: warmup_cosine
  - override /optimizer: infinity

main_metrics: [eval/bit_accuracy, eval/loss]
needs:
  # Always on one backend, so that both backends learn from the same bits.
  tokenizer: {experiment: infinity_tokenizer, overrides: [backend=lightning]}
model: {tokenizer_from: needs://tokenizer}
dataset: {augment: false, resize: lanczos}
schedule: {steps: 600, batch_size: 16}
optimizer: {lr: 3e-3, weight_decay: 0.05}
log: {every: 10}
eval: {variants: []}
