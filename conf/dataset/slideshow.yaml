# Built in, and assembled: Twemoji pictures, with their names spoken by espeak-ng and subtitled.
_target_: twinstep_zoo.merlot_reserve.Slideshow
