"""Chooses a run's tokenizer: the one it was trained with, the one named, or a newly trained one."""

from twinstep import Data
from twinstep.caching import IndexBuilder, IndexContents, indexed
from twinstep_zoo.merlot_reserve import tokens
from twinstep_zoo.merlot_reserve.data.questions import Questions
from twinstep_zoo.merlot_reserve.data.videos import Segments
from twinstep_zoo.merlot_reserve.settings import Backbone


def tokenizer_for(s: Backbone, data: Data, corpus: Segments | Questions) -> tokens.Tokenizer:
    if "tokenizer" in data.facts:
        return tokens.of_facts(data.facts, "The model")
    if s.tokenizer:
        return tokens.load(s.tokenizer, s.vocab_size)

    def build(builder: IndexBuilder) -> IndexContents:
        builder.meter.tick(len(corpus.store.index.texts("files")))
        return {}, {"json": tokens.train(corpus.texts(), s.vocab_size).json}

    folder, task = corpus.store.folder, "Training the tokenizer on"
    index = indexed(str(folder.parent), folder, build, data.fingerprint, s.vocab_size, task=task)
    return tokens.Tokenizer(index.notes["json"])
