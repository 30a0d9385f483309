_target_: twinstep_zoo.merlot_reserve.TvqaDataset
root: ???
