_target_: twinstep_zoo.merlot_reserve.Videos
root: ???
