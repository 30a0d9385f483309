"""The original's rules for choosing among a record's captions."""

_ENOUGH_WORDS = 15


def chosen_caption(long: str, short: str, brief: bool, cuts: bool, uniform: float) -> str:
    """`brief` prefers the short one. With `cuts`, `uniform` says where the long one ends."""
    if short and (brief or not long):
        caption = short
    else:
        caption = _first_sentences(long, brief, uniform) if cuts else long
    # What follows is an image generator's options, as in `--ar 3:2`.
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
