"""Chooses among a record's captions by the original's rules."""

_ENOUGH_WORDS = 15


def chosen_caption(long: str, short: str, brief: bool, cuts: bool, uniform: float) -> str:
    """Returns the caption to train on, which is the short one if there is one and `brief` is set.

    With `cuts`, the long caption is cut after a sentence that the random number `uniform` picks.
    """
    if short and (brief or not long):
        caption = short
    else:
        caption = _first_sentences(long, brief, uniform) if cuts else long
    # Drop an image generator's options, as in `--ar 3:2`, from the end of the prompt.
    before = caption.partition("--")[0]
    return before if before.strip() else caption


def _first_sentences(long: str, brief: bool, uniform: float) -> str:
    pieces = [each for each in long.split(".") if each]
    least = 1 if pieces and len(pieces[0].split(" ")) >= _ENOUGH_WORDS else 2
    if brief:
        return ".".join(pieces[:least])
    if len(pieces) <= least:
        return long
    return ".".join(pieces[: least + 1 + int(float(uniform) * (len(pieces) - least))])
