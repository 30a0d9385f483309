"""Weights never meet another tokenizer than their own in silence."""

import dataclasses
import json

import pytest

from films import write_subtitled
from twinstep import UsageError
from twinstep_zoo.merlot_reserve import MerlotReserve, tokens
from twinstep_zoo.merlot_reserve.data.videos import Videos

CATS, DOGS = (tokens.train([text], 300).json for text in ("a cat", "the dog"))


def like_the_original():
    """A tokenizer that gives "answer: " the original's ids."""
    made = json.loads(CATS)
    made["model"]["vocab"] = {each["content"]: each["id"] for each in made["added_tokens"]}
    made["model"]["vocab"] |= {"Ġanswer": 2216, ":": 35, "Ġ": 149}
    made["model"] |= {"merges": [], "ignore_merges": True}
    return json.dumps(made)


ORIGINAL = like_the_original()


def said(capsys):
    return " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("theirs", "ours", "warning"),
    [
        (CATS, CATS, ""),
        (None, None, ""),
        (None, ORIGINAL, ""),
        (ORIGINAL, None, ""),
        (ORIGINAL, f"{ORIGINAL}\n", ""),
        (CATS, DOGS, "have another tokenizer"),
        (CATS, None, "have another tokenizer"),
        (ORIGINAL, CATS, "have another tokenizer"),
        (None, CATS, "hold no tokenizer"),
    ],
    ids=range(9),
)
def test_init_from_warns_if_ids_change_their_meaning(capsys, theirs, ours, warning):
    then, now = ({"tokenizer": each} if each else {} for each in (theirs, ours))
    MerlotReserve().check_origin({"facts": then}, now)
    assert warning in (found := said(capsys)) and bool(found) == bool(warning)


def test_evaluation_trains_no_tokenizer_for_weights_that_hold_none(tmp_path, capsys):
    write_subtitled(tmp_path / "videos/a.mp4", 12, fps=1)
    videos = Videos(root=str(tmp_path / "videos"), cache=str(tmp_path / "cache"))
    data = dataclasses.replace(videos.open(), only_held_out=True)
    with pytest.raises(UsageError, match="holds no tokenizer"):
        MerlotReserve().prepare_data(data)
    for tokenizer in (ORIGINAL, CATS):
        (path := tmp_path / "tokenizer.json").write_text(tokenizer, "utf-8")
        prepared = MerlotReserve(tokenizer=str(path)).prepare_data(data)
        assert prepared.facts["tokenizer"] == tokenizer
        assert ("is not the original's" in said(capsys)) == (tokenizer == CATS)
