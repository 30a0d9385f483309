"""Predicts splice sites: every base of a pre-mRNA is an acceptor, a donor or neither.

The models are those of Jaganathan et al., *Predicting Splicing from Primary Sequence with Deep
Learning*, Cell 176 (2019), and of its JAX port, `akashc1/splice_transformer`.
"""

from twinstep_zoo.splice.data.genome import FruitFly, Genome
from twinstep_zoo.splice.data.hdf5 import Hdf5Windows
from twinstep_zoo.splice.definition import SpliceCnn, SpliceTransformer

__all__ = ["FruitFly", "Genome", "Hdf5Windows", "SpliceCnn", "SpliceTransformer"]
