# @package _global_
# The JAX port's transformer, with the perceiver option: 498,627 parameters.
#   python -m platform +experiment=splice_perceiver dataset.fasta=HG19 dataset.annotation=TABLE \
#       backend.devices=1
# Not run at this size.
defaults: [splice_transformer, _self_]

model: {perceiver: true}
