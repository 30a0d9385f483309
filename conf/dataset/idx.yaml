# A folder of IDX files, as MNIST comes.
_target_: twinstep.data.images.arrays.Idx
