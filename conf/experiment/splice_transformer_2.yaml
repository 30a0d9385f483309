# @package _global_
# The JAX port's transformer, with two blocks: 548,611 parameters.
#   python -m platform +experiment=splice_transformer_2 dataset.fasta=HG19 dataset.annotation=TABLE \
#       backend.devices=1
# Not run at this size.
defaults: [splice_transformer, _self_]

model: {blocks: 2}
