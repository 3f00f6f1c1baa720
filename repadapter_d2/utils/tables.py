"""Write CSV files that a spreadsheet opens in the right encoding, and with no formulas."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from .files import write_atomically

#: Without it, Excel reads a CSV file in the system's legacy encoding.
BYTE_ORDER_MARK = "\ufeff"
#: A spreadsheet runs a cell that starts with one of these as a formula.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a table atomically. Text that looks like a formula gets a leading apostrophe."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_escape_formula, header))
    writer.writerows(map(_escape_formula, row) for row in rows)
    write_atomically(path, BYTE_ORDER_MARK + text.getvalue())


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell
