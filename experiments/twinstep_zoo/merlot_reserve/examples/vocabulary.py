"""Chooses a run's tokenizer: the one it was trained with, the one named, or a newly trained one."""

from twinstep import Data, Facts, terminal
from twinstep.caching import IndexBuilder, IndexContents, indexed
from twinstep_zoo.merlot_reserve import tokens
from twinstep_zoo.merlot_reserve.data.questions import Questions
from twinstep_zoo.merlot_reserve.data.videos import Segments
from twinstep_zoo.merlot_reserve.settings import Backbone


def tokenizer_for(s: Backbone, data: Data, corpus: Segments | Questions) -> tokens.Tokenizer:
    if "tokenizer" in data.facts or data.only_held_out:
        return tokenizer_of_weights(s, data.facts)
    if s.tokenizer:
        return tokens.load(s.tokenizer, s.vocab_size)

    def build(builder: IndexBuilder) -> IndexContents:
        builder.meter.tick(len(corpus.store.index.texts("files")))
        return {}, {"json": tokens.train(corpus.texts(), s.vocab_size).json}

    folder, task = corpus.store.folder, "Training the tokenizer on"
    index = indexed(str(folder.parent), folder, build, data.fingerprint, s.vocab_size, task=task)
    return tokens.Tokenizer(index.notes["json"])


def tokenizer_of_weights(s: Backbone, facts: Facts) -> tokens.Tokenizer:
    """Returns trained weights' own tokenizer. `model.tokenizer` stands in if they hold none."""
    if "tokenizer" in facts or not s.tokenizer:
        return tokens.of_facts(facts, "The model")
    if not (tokenizer := tokens.load(s.tokenizer, s.vocab_size)).is_released:
        terminal.warn(
            f"The model holds no tokenizer, and {s.tokenizer} is not the original's "
            "lowercase_encoder.json. Unless the model learned the ids of that file, it takes "
            "every text for other words."
        )
    return tokenizer
