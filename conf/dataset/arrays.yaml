# A .npz file or a folder of .npy files.
_target_: twinstep.data.images.arrays.NumpyImages
