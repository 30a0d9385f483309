# @package _global_
# The base model's second stage, at a higher resolution, from a run's weights and moments.
#   python -m platform +experiment=merlot_reserve_base_stage2 dataset.root=VIDEOS init_from=RUN \
#       backend.nodes=8 backend.devices=8
# Not run at this size.
defaults: [merlot_reserve_base, _self_]

init_from: ???
init: {moments: true}
model:
  tokenizer: ${init_from}
  output_grid: [18, 32]
  odd_step_grid: [24, 24]
  whole_frames: true
  seq_len: 1312
  max_text_seq_len: 1024
backend: {sharding: hsdp}
schedule:
  steps: 75000
  phases:
    warmup: {length: 15000}
    train: {knobs: {lr: {to: 0.0}}}
optimizer: {lr: 8e-6}
