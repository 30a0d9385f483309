# Any network with a loss. Add model.network._target_=…, and see docs/supervised.md.
_target_: twinstep.supervised.Supervised
network: {}
