"""Rows hold the tokens that the tokenizer itself gives for a whole document."""

import lzma
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from twinstep import UsageError
from twinstep_zoo.text import dataset, pieces
from twinstep_zoo.text.tokenizer import load_tokenizer

BOOK = lzma.decompress((Path(dataset.__file__).parent / "prose/opticks.txt.xz").read_bytes())
PROSE = BOOK.decode()[:20_000]


def saved(folder, style, **tokens):
    """Trains a small tokenizer that works like GPT-2's, or like Llama 2's with its start token."""
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    is_llama = style == "llama"
    backend.pre_tokenizer = pre_tokenizers.Metaspace() if is_llama else pre_tokenizers.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=["<s>", "</s>", "<unk>"])
    backend.train_from_iterator([PROSE], trainer)
    if is_llama:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer, backend.pre_tokenizer = normalizers.Sequence(steps), None
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    backend.enable_truncation(50)
    tokens = {"bos_token": "<s>", "eos_token": "</s>"} | tokens
    PreTrainedTokenizerFast(tokenizer_object=backend, **tokens).save_pretrained(folder)
    return str(folder)


def all_tokens(source):
    batch = source.read(np.arange(len(source)), None)
    labels = np.hstack([batch["input_ids"][:, :1], batch["labels"][:, 1:]])
    return labels[labels != -100].tolist()


@pytest.mark.parametrize("style", ["gpt", "llama"])
def test_pieces_give_the_tokens_of_the_whole(write, opened, tmp_path, monkeypatch, style):
    monkeypatch.setattr(pieces, "SIZE", 256)
    name = saved(tmp_path / "tokenizer", style)
    data = opened(write("a.txt", PROSE), tokenizer=name, val_fraction=0)
    tokenizer = data.train.tokenizer()
    expected = [*tokenizer(PROSE)["input_ids"], tokenizer.eos_token_id]
    assert (expected[0] == tokenizer.bos_token_id) == (style == "llama")
    assert all_tokens(data.train) == expected
    assert data.facts["tokenizer"] == name


def test_another_tokenizer_in_the_same_folder_tokenises_again(write, opened, tmp_path):
    path, folder = write("a.txt", PROSE), tmp_path / "tokenizer"
    found = [opened(path, tokenizer=saved(folder, each)).fingerprint for each in ("gpt", "llama")]
    assert found[0] != found[1]


@pytest.mark.parametrize("text", ["光と色の本。" * 9000, "a" * 50_000, "\n" * 50_000 + "end"])
def test_text_without_spaces_is_cut_into_bounded_pieces(text):
    found = list(pieces.pieces_of([text]))
    assert "".join(piece.text for piece in found) == text
    assert max(len(piece.text) for piece in found) <= pieces.SIZE
    assert found == list(pieces.pieces_of(text[n : n + 999] for n in range(0, len(text), 999)))


def test_the_byte_tokenizer_survives_saving(tmp_path):
    load_tokenizer(None).save_pretrained(tmp_path)
    tokenizer, text = load_tokenizer(str(tmp_path)), " Zoë , 光\n\t👍 ."
    ids = tokenizer(text)["input_ids"]
    assert len(ids) == len(text.encode()) and tokenizer.decode(ids) == text
    assert (len(tokenizer), tokenizer.eos_token_id) == (260, 256)
    assert tokenizer.chat_template == load_tokenizer(None).chat_template


def test_an_unfit_tokenizer_is_named(write, opened, tmp_path):
    path = write("a.txt", PROSE)
    with pytest.raises(UsageError, match=r"dataset\.tokenizer=\S+ has no end token"):
        opened(path, tokenizer=saved(tmp_path / "endless", "gpt", eos_token=None))
    with pytest.raises(UsageError, match=r"dataset\.tokenizer=\S+ has no tokenizer"):
        opened(path, tokenizer=str(write("bare/config.json", '{"model_type": "gpt2"}').parent))


def test_a_tokenizers_own_code_is_never_run(write, tmp_path):
    write("own/mine.py", f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings = '{"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": ["mine.Mine", null]}}'
    with pytest.raises(UsageError, match="without code of its own"):
        load_tokenizer(str(write("own/tokenizer_config.json", settings).parent))
    assert not (tmp_path / "ran").exists()


@pytest.mark.learn
@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"]
)
def test_a_published_tokenizer_gives_the_whole_books_tokens(write, opened, name):
    source = opened(write("book.txt", BOOK), tokenizer=name, val_fraction=0).train
    tokenizer = source.tokenizer()
    expected = tokenizer(BOOK.decode(), add_special_tokens=False)["input_ids"]
    assert all_tokens(source) == [*expected, tokenizer.eos_token_id]


@pytest.mark.learn
def test_a_published_template_has_the_loss_on_its_answers(write, opened, learnt):
    turns = zip(("user", "assistant") * 2, ("Hi", "Hello!", "2+2?", " 4\n"), strict=True)
    messages = [{"role": role, "content": content} for role, content in turns]
    path, name = write("a.jsonl", [{"messages": messages}]), "HuggingFaceTB/SmolLM2-135M-Instruct"
    source = opened(path, 64, tokenizer=name, val_fraction=0).train
    expected = source.tokenizer().apply_chat_template(messages, return_dict=False)
    assert source.read(np.array([0]), None)["input_ids"][0, : len(expected)].tolist() == expected
    assert learnt(source) == ["Hello!<|im_end|> 4\n<|im_end|>"]
