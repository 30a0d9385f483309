import pytest


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A whole T5 of three words, saved as the hub's are."""
    import tokenizers
    import torch
    import transformers

    words = [(word, 0.0) for word in ("<pad>", "</s>", "<unk>", "▁a", "▁red", "▁apple")]
    path, core = (
        tmp_path_factory.mktemp("t5"),
        tokenizers.Tokenizer(tokenizers.models.Unigram(words, 2)),
    )
    core.save(str(path / "tokenizer.json"))
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=6, feed_forward_proj="gated-gelu", **sizes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.T5ForConditionalGeneration(config).save_pretrained(path)
    return path
