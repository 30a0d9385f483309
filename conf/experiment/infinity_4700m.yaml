# @package _global_
# Infinity's 4.7B model of the scaling study: 4,716,421,888 parameters.
#   python -m platform +experiment=infinity_4700m dataset.root=RECORDS model.tokenizer_from=TOKENIZER \
#       backend.nodes=8 backend.devices=8 backend.microbatches=4
# Not run at this size. The schedule is that of the 2B model's first stage.
defaults: [infinity_2b, _self_]

model: {width: 2688, depth: 40, heads: 24}
