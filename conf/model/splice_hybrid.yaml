defaults: [splice_transformer, _self_]
kernel_sizes: [11, 11, 11, 11]
dilations: [1, 1, 1, 1]
