# @package _global_
# The JAX port's CNN, with 2000 bases of context: 358,147 parameters.
#   python -m platform +experiment=splice_port_2000 dataset.fasta=HG19 dataset.annotation=TABLE \
#       backend.devices=1
# Not run at this size.
defaults: [splice_port_80, _self_]

model: {context: 2000}
