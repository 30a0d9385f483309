"""Cells of a CSV file."""


def spreadsheet_text(text: str) -> str:
    """A spreadsheet would run text that starts like a formula. After a quote it is only text."""
    formula = text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if formula else text
