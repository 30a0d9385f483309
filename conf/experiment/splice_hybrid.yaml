# @package _global_
# The JAX port's residual units under one transformer block: 869,251 parameters.
#   python -m platform +experiment=splice_hybrid dataset.fasta=HG19 dataset.annotation=TABLE \
#       backend.devices=1
# Not run at this size.
defaults:
  - splice_transformer
  - override /model: splice_hybrid
  - _self_
