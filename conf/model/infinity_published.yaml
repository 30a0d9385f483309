# The released 2B model. Features of so many long captions would fill any disk, so none are kept,
# and the T5 runs inside the step.
_target_: twinstep_zoo.infinity.Infinity
text_cache: false
text_device: auto
