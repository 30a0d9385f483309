# @package _global_
# UniTok's base variant: 317,502,660 parameters and a discriminator, trained as unitok_large is.
#   python -m platform +experiment=unitok_base 'dataset.root="/data/datacomp/*.tar"' \
#       backend.nodes=32 backend.devices=8
# Not run at this size.
defaults: [unitok_large, _self_]

model: {widths: [128, 256, 768], depth: 14, heads: 12}
