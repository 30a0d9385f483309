# @package _global_
# The large model's second stage, at a higher resolution, from a run's weights and moments.
#   python -m platform +experiment=merlot_reserve_large_stage2 dataset.root=VIDEOS init_from=RUN \
#       backend.nodes=8 backend.devices=8
# Not run at this size.
defaults:
  - merlot_reserve_base_stage2
  - override /model: merlot_reserve_large
  - _self_

optimizer: {lr: 6e-6}
