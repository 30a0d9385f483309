_target_: twinstep_zoo.merlot_reserve.data.merlot_records.MerlotRecords
root: ???
