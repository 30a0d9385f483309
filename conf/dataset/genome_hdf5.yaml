_target_: twinstep_zoo.splice.Hdf5Windows
file: ???
