# Built in: which of four names belongs to a slide of dataset=slideshow.
_target_: twinstep_zoo.merlot_reserve.SlideshowQuestions
