# The released 2B model. Features of so many long captions would fill any disk, so none are kept.
_target_: twinstep_zoo.infinity.Infinity
text_cache: false
