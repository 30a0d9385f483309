"""Samples pictures from prompts, for `predict` and for an evaluation's sample sheet."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from twinstep import Batch, Draws, Evaluation, Facts, Predictor, UsageError, terminal
from twinstep.caching import Meter
from twinstep.files import write_text
from twinstep_zoo.infinity.captions import captions_of
from twinstep_zoo.infinity.prompts import Prompt, read_prompts
from twinstep_zoo.infinity.saving import check_suffix, save
from twinstep_zoo.infinity.scales import Grid
from twinstep_zoo.infinity.settings import Settings
from twinstep_zoo.infinity.text import Encoder, padded
from twinstep_zoo.sheets import sheet, to_bytes

SAMPLED = "sampled"
"""Names the mode in which `prepare` asks for a sample of each example's caption."""
INDEX = "pictures.jsonl"
MOST_SHEET_PIXELS = 2**28
_SHEET_ROWS = _SHEET_COLUMNS = 4


def size_of(model: Settings, facts: Facts) -> Grid:
    side = model.sampling.size or facts["image_size"][0]
    return model.pixels(model.sampling.ratio, side, "model.sampling.size")


def check_prompts(model: Settings, encoder: Encoder, prompts: Sequence[str]) -> None:
    """Refuses any of these prompts, or the negative one, that the model cannot read whole."""
    negative = model.sampling.negative
    for prompt in [*prompts] if negative is None else [*prompts, negative]:
        _check_prompt(model, encoder, Prompt(prompt))


def _check_prompt(model: Settings, encoder: Encoder, prompt: Prompt) -> None:
    text, place = prompt.text, prompt.place
    if not text.strip():
        raise UsageError(f'{place}A prompt is empty. Describe the picture, as in "a red apple".')
    if text != text.encode(errors="replace").decode():
        raise UsageError(f"{place}The prompt {text[:40]!a} is not UTF-8.")
    if (count := encoder.count(text)) > model.text_length:
        raise UsageError(
            f"{place}The prompt {text[:40]!r}… has {count} tokens, and the model reads at most "
            f"{model.text_length}. Shorten it."
        )


def request(
    model: Settings, encoder: Encoder, prompts: str | Sequence[str], size: Grid, draws: Draws
) -> Batch:
    """Builds the batch that a twin's `sample` takes, from one prompt or one for each row.

    The text's second axis holds the two branches of classifier-free guidance.
    """
    negative, count = model.sampling.negative, len(draws.positions)
    prompts = [prompts] if isinstance(prompts, str) else prompts
    text, lengths = padded(encoder, [*prompts, *filter(None, [negative])], model.text_length)
    branches = np.array([(n, len(prompts) if negative else n) for n in range(len(prompts))])
    cells = (side // model.tokenizer.stride for side in size)
    columns = {
        "text": text[branches],
        "text_length": lengths[branches],
        "unconditional": np.array([[False, not negative]]),
        "canvas": np.zeros((1, *cells, model.tokenizer.bits), np.float32),
    }
    uniform = draws.uniform("bits", sum(model.trained_scales(size).lengths), model.label_heads)
    rows = {name: np.broadcast_to(each, (count, *each.shape[1:])) for name, each in columns.items()}
    return rows | {"uniform": uniform}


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
    model: Settings, encoder: Encoder, predictor: Predictor, inputs: Sequence[str], output: Path
) -> None:
    """Writes one picture, a sheet with a row for each prompt, or a folder of separate pictures."""
    count, prompts = model.sampling.count or 1, read_prompts(inputs)
    height, width = size_of(model, predictor.facts)
    check_prompts(model, encoder, ())
    for prompt in prompts:
        _check_prompt(model, encoder, prompt)
    rows = (_pictures(model, encoder, predictor, each.text, count) for each in prompts)
    if output.is_dir() or not output.suffix:
        _fill_folder(output, prompts, rows, predictor.writes)
        terminal.say(f"Wrote {len(prompts) * count} picture(s) to {terminal.pasteable(output)}")
        return
    check_suffix(output)
    if len(prompts) * count * max(64, height) * max(64, width) > MOST_SHEET_PIXELS:
        raise UsageError(f"A sheet has at most {MOST_SHEET_PIXELS:,} pixels. Give -o a folder.")
    pictures = np.stack(list(rows))
    if predictor.writes:
        save(pictures[0, 0] if pictures.shape[:2] == (1, 1) else sheet(pictures), output)


def _fill_folder(
    folder: Path, prompts: Sequence[Prompt], rows: Iterable[np.ndarray], writes: bool
) -> None:
    """Saves each picture. If a file gave any prompts, `INDEX` then says which is whose."""
    index, sources, lines = folder / INDEX, {each.file for each in prompts if each.file}, []
    if index.resolve() in {Path(each).resolve() for each in sources}:
        raise UsageError(f"-o {folder} would overwrite the input {index}. Name another folder.")
    if (is_foreign := _is_foreign(index)) and sources:
        raise UsageError(f"{index} was not written by `predict`. Give -o another folder.")
    if writes:
        folder.mkdir(exist_ok=True)
        if not is_foreign:  # It describes pictures that are about to be replaced.
            index.unlink(missing_ok=True)
    with Meter(f"Sampling into {folder}", "pictures") as meter:
        meter.total = len(prompts)
        for number, (prompt, row) in enumerate(zip(prompts, rows, strict=True), 1):
            origin = {"prompt": prompt.text, "source": prompt.file, "line": prompt.line}
            for sample, pixels in enumerate(row if writes else (), 1):
                Image.fromarray(pixels).save(folder / (name := f"{number:03}-{sample:03}.png"))
                lines.append(json.dumps({"file_name": name, **origin}) + "\n")
            meter.advance(len(row))
    if writes and sources:
        write_text(index, "".join(lines))


def _is_foreign(index: Path) -> bool:
    try:
        with index.open("rb") as file:
            return not file.read(64).startswith(b'{"file_name": "001-001.png", "prompt": ')
    except OSError as error:
        return not isinstance(error, FileNotFoundError | NotADirectoryError)
