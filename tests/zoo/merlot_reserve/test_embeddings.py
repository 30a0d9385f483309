"""What `predict -o FILE.npz` tells before it embeds anything."""

import types

import pytest

from films import write_subtitled
from twinstep import UsageError
from twinstep_zoo.merlot_reserve import MerlotReserve
from twinstep_zoo.merlot_reserve.zero_shot import Ask


def test_unclear_or_absent_subtitles_are_named_before_the_model_is_needed(tmp_path, capsys):
    def refusal(**ask):
        with pytest.raises(UsageError) as found:
            predictor, inputs = types.SimpleNamespace(facts={}), [f"{tmp_path}/a.mp4"]
            MerlotReserve(ask=Ask(**ask)).predict(predictor, inputs, tmp_path / "a.npz")
        return str(found.value)

    write_subtitled(tmp_path / "a.mp4", 3, fps=1)
    (subtitles,) = (each for each in tmp_path.iterdir() if each.name != "a.mp4")
    (tmp_path / f"a.en{subtitles.suffix}").write_bytes(subtitles.read_bytes())
    subtitles.rename(tmp_path / f"a.de{subtitles.suffix}")
    assert "a.mp4 has several subtitles" in refusal()
    assert "a.mp4 has no subtitles" in refusal(language="fr", reads="subtitles")
    assert "holds no tokenizer" in refusal(language="fr")
    said = " ".join(capsys.readouterr().err.split())
    assert "1 video(s) have no subtitles for model.ask.language=fr" in said
