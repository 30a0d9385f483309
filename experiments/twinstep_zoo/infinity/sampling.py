"""Samples pictures from prompts, for `predict` and for an evaluation's sample sheet."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from twinstep import Batch, Draws, Evaluation, Facts, Predictor, UsageError, terminal
from twinstep_zoo.infinity.saving import check_suffix, save
from twinstep_zoo.infinity.scales import Grid
from twinstep_zoo.infinity.settings import Settings
from twinstep_zoo.infinity.text import Encoder, padded
from twinstep_zoo.infinity.text.cache import captions_of
from twinstep_zoo.sheets import sheet, to_bytes

MOST_SHEET_PIXELS = 2**28
_SHEET_ROWS = _SHEET_COLUMNS = 4


def size_of(model: Settings, facts: Facts) -> Grid:
    side = model.sampling.size or facts["image_size"][0]
    return model.pixels(model.sampling.ratio, side, "model.sampling.size")


def check_prompts(model: Settings, encoder: Encoder, prompts: Sequence[str]) -> None:
    negative = model.sampling.negative
    for prompt in [*prompts] if negative is None else [*prompts, negative]:
        if not prompt.strip():
            raise UsageError('A prompt is empty. Describe the picture, as in "a red apple".')
        if prompt != prompt.encode(errors="replace").decode():
            raise UsageError(f"The prompt {prompt[:40]!a} is not UTF-8.")
        if (count := encoder.count(prompt)) > model.text_length:
            raise UsageError(
                f"The prompt {prompt[:40]!r}… has {count} tokens, and the model reads at most "
                f"{model.text_length}. Shorten it."
            )


def request(model: Settings, encoder: Encoder, prompt: str, size: Grid, draws: Draws) -> Batch:
    """Builds the batch that a twin's `sample` takes.

    The text's second axis holds the two branches of classifier-free guidance.
    """
    negative, count = model.sampling.negative, len(draws.positions)
    text, lengths = padded(encoder, [prompt, negative or prompt], model.text_length)
    cells = (side // model.tokenizer.stride for side in size)
    alike = {
        "text": text,
        "text_length": lengths,
        "unconditional": np.array([False, not negative]),
        "canvas": np.zeros((*cells, model.tokenizer.bits), np.float32),
    }
    uniform = draws.uniform("bits", sum(model.trained_scales(size).lengths), model.label_heads)
    return {n: np.broadcast_to(a, (count, *a.shape)) for n, a in alike.items()} | {
        "uniform": uniform
    }


def _pictures(
    model: Settings, encoder: Encoder, predictor: Predictor, prompt: str, count: int
) -> np.ndarray:
    """Samples `count` pictures. Each depends only on the seed, the prompt and its own number."""
    draws = Draws(predictor.seed, f"samples of {prompt}", 0, np.arange(count))
    batch = request(model, encoder, prompt, size_of(model, predictor.facts), draws)
    return to_bytes(predictor.call("generate", batch)["image"])


def sample_sheet(
    model: Settings, encoder: Encoder, evaluation: Evaluation
) -> dict[str, np.ndarray]:
    predictor, batches = evaluation.predictor(), evaluation.batches("eval")
    count = model.sampling.count or _SHEET_COLUMNS
    spread = np.unique(np.arange(_SHEET_ROWS) * len(batches.source) // _SHEET_ROWS)
    prompts = model.sampling.prompts or captions_of(
        batches.source, spread, Draws(0, "eval", 0, spread)
    )
    rows = [_pictures(model, encoder, predictor, prompt, count) for prompt in prompts]
    return {"samples": sheet(np.stack(rows))}


def predict(
    model: Settings, encoder: Encoder, predictor: Predictor, prompts: Sequence[str], output: Path
) -> None:
    """Writes one picture, a sheet with a row for each prompt, or a folder of separate pictures."""
    count = model.sampling.count or 1
    height, width = size_of(model, predictor.facts)
    check_prompts(model, encoder, prompts)
    rows = (_pictures(model, encoder, predictor, prompt, count) for prompt in prompts)
    if output.is_dir() or not output.suffix:
        for number, row in enumerate(rows, 1):
            if predictor.writes:
                _save_each(row, output, number)
        terminal.say(f"Wrote {len(prompts) * count} picture(s) to {terminal.pasteable(output)}")
        return
    check_suffix(output)
    if len(prompts) * count * max(64, height) * max(64, width) > MOST_SHEET_PIXELS:
        raise UsageError(f"A sheet has at most {MOST_SHEET_PIXELS:,} pixels. Give -o a folder.")
    pictures = np.stack(list(rows))
    if predictor.writes:
        save(pictures[0, 0] if pictures.shape[:2] == (1, 1) else sheet(pictures), output)


def _save_each(pictures: np.ndarray, folder: Path, prompt: int) -> None:
    folder.mkdir(exist_ok=True)
    for number, pixels in enumerate(pictures, 1):
        Image.fromarray(pixels).save(folder / f"{prompt:03}-{number:03}.png")
