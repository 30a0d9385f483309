"""Defines how `adam_bf16` stores its second moment, which both backends must agree on.

bfloat16 has too few digits for a value that moves by 1 − β₂ a step. So the moment's cube is stored,
which moves three times as far. The sign bit, which a mean of squares does not need, adds a digit: a
negative code stands for its magnitude times `HALF_STEP`. The scheme is from Zellers et al.,
arXiv:2201.02639.
"""

HALF_STEP = 1 + 2.0**-9
SMALLEST = 2.0**-126
"""Holds the smallest cube. XLA flushes smaller values to zero, so torch is made to do the same."""
LARGEST = 2.0**127
"""Holds the value at which cubes saturate. An infinite one would freeze its weight for good."""
