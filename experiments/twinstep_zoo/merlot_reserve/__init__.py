"""Implements MERLOT Reserve, which learns from frames, sound and subtitles.

The model is trained to recognise the text and the sound that were hidden from it. The paper is
Zellers et al., *MERLOT Reserve: Neural Script Knowledge through Vision and Language and Sound*,
arXiv:2201.02639.
"""

from twinstep_zoo.merlot_reserve.choice import MultipleChoice
from twinstep_zoo.merlot_reserve.data.questions import SlideshowQuestions, VideoQuestions
from twinstep_zoo.merlot_reserve.data.videos import Slideshow, Videos
from twinstep_zoo.merlot_reserve.definition import MerlotReserve
from twinstep_zoo.merlot_reserve.tasks.datasets import TvqaDataset, VcrDataset
from twinstep_zoo.merlot_reserve.tasks.definitions import Tvqa, Vcr

__all__ = [
    "MerlotReserve",
    "MultipleChoice",
    "Slideshow",
    "SlideshowQuestions",
    "Tvqa",
    "TvqaDataset",
    "Vcr",
    "VcrDataset",
    "VideoQuestions",
    "Videos",
]
