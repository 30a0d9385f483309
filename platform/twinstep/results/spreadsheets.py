"""Makes text safe for the cells of a CSV file."""


def spreadsheet_text(text: str) -> str:
    """Returns text for a CSV cell, after a `'` if a spreadsheet would run it as a formula."""
    formula = text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if formula else text
