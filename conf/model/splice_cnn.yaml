# The paper's CNN. model.context is 80, 400, 2000 or 10000; model.variant=port is the port's.
_target_: twinstep_zoo.splice.SpliceCnn
context: 80
