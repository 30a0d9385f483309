_target_: twinstep_zoo.merlot_reserve.VideoQuestions
root: ???
