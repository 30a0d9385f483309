_target_: twinstep_zoo.splice.SpliceTransformer
context: 2000
