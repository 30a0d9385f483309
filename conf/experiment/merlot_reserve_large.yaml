# @package _global_
# MERLOT Reserve as published, at the large size: 853M parameters.
#   python -m platform +experiment=merlot_reserve_large dataset.root=VIDEOS dataset.prose=TEXTS \
#       backend.nodes=8 backend.devices=8
# Not run at this size.
defaults:
  - merlot_reserve_base
  - override /model: merlot_reserve_large
  - _self_

optimizer: {lr: 3e-4}
