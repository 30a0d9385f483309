"""Reads users' folders and tables, and writes files that a kill cannot leave half done."""

from twinstep.data.tables import Column, encoding_of, read_table
from twinstep.data.tree import Listing, normalised_name, visible_entries, walk
from twinstep.host.files import replacing, sync, write_text
from twinstep.results.spreadsheets import spreadsheet_text

__all__ = [
    "Column",
    "Listing",
    "encoding_of",
    "normalised_name",
    "read_table",
    "replacing",
    "spreadsheet_text",
    "sync",
    "visible_entries",
    "walk",
    "write_text",
]
