# @package _global_
# The JAX port's CNN, with 400 bases of context: 184,291 parameters.
#   python -m platform +experiment=splice_port_400 dataset.fasta=HG19 dataset.annotation=TABLE \
#       backend.devices=1
# Not run at this size.
defaults: [splice_port_80, _self_]

model: {context: 400}
