"""How `adam_bf16` stores its second moment, which both backends must agree on.

bfloat16 has too few digits for a value that moves by 1 − β₂ a step. The cube moves three times as
far, and the sign, which a square has no use for, adds a digit: a negative code stands for its
magnitude times `HALF_STEP`. The scheme is from Zellers et al., arXiv:2201.02639.
"""

HALF_STEP = 1 + 2.0**-9
SMALLEST = 2.0**-126
"""XLA flushes what is smaller to zero, so torch is made to."""
LARGEST = 2.0**127
"""Cubes saturate here. An infinite one would freeze its weight for good."""
