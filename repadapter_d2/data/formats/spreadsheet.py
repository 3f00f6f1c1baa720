"""Read the rows and numbers of a CSV file as spreadsheets save it, in any locale."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .parsing import parse_number

DELIMITERS = ",;\t|"
#: Spaces and apostrophes between groups of three digits, as in 1 234.
GROUP_SEPARATORS = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
#: In one locale this is a little over 1, and in another over 1000.
AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d?[.,]\d{3}")


class Row(NamedTuple):
    line: int
    #: Without the empty ones at the end.
    cells: list[str]

    def cell(self, column: int | None) -> str:
        """Return a cell's text, or "" if the row or the table has no such column."""
        return self.cells[column] if column is not None and column < len(self.cells) else ""


def parse_rows(text: str, delimiter: str) -> Iterator[Row]:
    """Yield the rows that are not empty. Raise ValueError if the text is not CSV."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    first_line = 1
    try:
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield Row(first_line, cells)
            first_line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {first_line} is not valid CSV: {error}") from error


def heading_key(cell: str) -> str:
    """Reduce a heading such as "X_min (px)" to its letters and digits: "xmin"."""
    return re.sub(r"[\W_]", "", re.split(r"[(\[]", cell)[0]).lower()


def looks_like_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[+-]?[\d.,]*\d[\d.,]*(e[+-]?\d+)?", cell.strip(), re.IGNORECASE))


class NumberParser:
    """Parses a table's numbers, whose decimal mark may be a point or a comma."""

    def __init__(self, cells: Iterable[str], delimiter: str) -> None:
        """Find the decimal mark from those of the table's numeric `cells` that leave no doubt."""
        self.decimal_marks = set()
        for cell in map(_without_spaces, cells):
            marks = re.findall("[.,]", cell)
            if marks and looks_like_number(cell) and not AMBIGUOUS_NUMBER.fullmatch(cell):
                self.decimal_marks.add(marks[-1])
        if delimiter == "," and not self.decimal_marks:
            self.decimal_marks.add(".")

    def parse(self, cell: str, field: str) -> float:
        """Return a cell's number. Raise ValueError if it has none, or has two readings."""
        text = _without_spaces(cell)
        if not looks_like_number(text):
            return parse_number(cell, field)
        marks = re.findall("[.,]", text)
        if AMBIGUOUS_NUMBER.fullmatch(text) and self.decimal_marks != set(marks):
            raise ValueError(
                f"{field} is '{text}', where '{marks[0]}' may mark decimals or thousands. Save "
                "the numbers without a thousands separator"
            )
        if len(set(marks)) == 2:  # The first separates thousands.
            text = text.replace(marks[0], "")
        return parse_number(text.replace(",", "."), field)


def _without_spaces(cell: str) -> str:
    return GROUP_SEPARATORS.sub("", cell.strip()).replace("\u2212", "-")
