# The published sizes are the defaults.
_target_: twinstep_zoo.unitok.UniTok
