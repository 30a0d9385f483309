# @package _global_
# Infinity's 2.2B model of the scaling study: 2,256,694,912 parameters.
#   python -m platform +experiment=infinity_2200m dataset.root=RECORDS model.tokenizer_from=TOKENIZER \
#       backend.nodes=8 backend.devices=8 backend.microbatches=4
# Not run at this size. The schedule is that of the 2B model's first stage.
defaults: [infinity_2b, _self_]

model: {width: 2080, depth: 32, heads: 20}
