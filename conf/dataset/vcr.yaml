_target_: twinstep_zoo.merlot_reserve.VcrDataset
root: ???
