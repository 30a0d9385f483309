# @package _global_
# Finetunes the large model on VCR. The rate and the length are those published for the base model.
#   python -m platform +experiment=merlot_reserve_vcr_large dataset.root=VCR init_from=RUN \
#       backend.devices=8
# Not run at this size.
defaults:
  - merlot_reserve_vcr_base
  - override /model: merlot_reserve_large
  - _self_
