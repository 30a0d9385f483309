# @package _global_
# SpliceAI's CNN as published, with 400 bases of context: 185,187 parameters.
#   python -m platform +experiment=splice_paper_400 dataset.fasta=HG19 dataset.annotation=TABLE \
#       backend.devices=1
# Not run at this size.
defaults: [splice_paper_80, _self_]

model: {context: 400}
