# @package _global_
# The JAX port's CNN, with 10000 bases of context: 695,843 parameters.
#   python -m platform +experiment=splice_port_10000 dataset.fasta=HG19 dataset.annotation=TABLE \
#       backend.devices=1
# Not run at this size.
defaults: [splice_port_80, _self_]

model: {context: 10000}
