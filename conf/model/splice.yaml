# The default splice model, by the name that `convert` takes for all of them.
_target_: twinstep_zoo.splice.SpliceCnn
context: 80
