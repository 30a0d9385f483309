# @package _global_
# The small model's second stage: more patches, from the first stage's weights and moments.
# Without init_from=RUN, that stage runs first.
#   python -m platform +experiment=merlot_reserve_stage2
# 71 s on one CPU core with Lightning, after the first stage; 0.49 of held-out frames matched.
defaults: [merlot_reserve, _self_]

needs:
  pretrained: {experiment: merlot_reserve}
init_from: needs://pretrained
init: {moments: true}
dataset: {frame_size: [64, 64]}
model:
  tokenizer: ${init_from}
  output_grid: [6, 6]
  odd_step_grid: [4, 6]
  whole_frames: true
  seq_len: 30
schedule:
  steps: 100
  phases:
    warmup: {length: 20%}
optimizer: {lr: 4e-4}
