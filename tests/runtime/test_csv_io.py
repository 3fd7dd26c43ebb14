"""Header and delimiter detection, and formula escaping."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ecam.csv_io import DELIMITERS, Header, detect_delimiter, escape_csv_cell, find_header, unescape_csv_cell, write_csv

KNOWN_COLUMNS = "path", "label", "patient"
# No known column can be spelled with this alphabet, which has every delimiter, a quote and a line break.
CELL_TEXTS = st.text(f'xyzé1. "\n{DELIMITERS}', max_size=8)
ROWS = st.lists(CELL_TEXTS, max_size=4)


def count_known_columns(cells):
    return len(set(KNOWN_COLUMNS) & set(cells)) if "path" in cells else 0


def detect_in_text(text):
    return detect_delimiter(
        lambda delimiter: csv.reader(io.StringIO(text, newline=""), delimiter=delimiter), count_known_columns
    )


def test_header_is_found_below_title_rows():
    rows = [["Study 2026"], [], ["path", "label", "site"], ["a.png", "benign", "1"]]
    assert find_header(rows, count_known_columns) == Header([["Study 2026"], []], ["path", "label", "site"], 2)


def test_row_with_several_known_columns_takes_precedence_over_an_earlier_row_with_one():
    assert find_header([["path"], ["path", "label"]], count_known_columns) == Header([["path"]], ["path", "label"], 2)


def test_first_row_with_one_known_column_is_the_header_if_no_row_has_more():
    rows = [["title"], ["path"], ["a.png"], ["path", "site"]]
    assert find_header(rows, count_known_columns) == Header([["title"]], ["path"], 1)


def test_header_must_be_among_the_first_50_rows():
    assert len(find_header([["title"]] * 49 + [["path", "label"]], count_known_columns).title_rows) == 49
    assert find_header([["title"]] * 50 + [["path", "label"]], count_known_columns) is None


@pytest.mark.parametrize("text", ["", "a,b\n1,2\n", "label,patient\nbenign,1\n"])
def test_table_without_the_required_column_has_no_delimiter(text):
    assert detect_in_text(text) is None


def test_delimiter_that_gives_the_most_known_columns_is_selected():
    delimiter, header = detect_in_text("path,notes;path;label\n")
    assert (delimiter, header.column_count) == (";", 2)


def test_single_column_table_defaults_to_a_comma():
    assert detect_in_text("path\na;b.png\n") == (",", Header([], ["path"], 1))


@given(
    delimiter=st.sampled_from(DELIMITERS),
    title_rows=st.lists(ROWS, max_size=5),
    extra_columns=ROWS,
    body_rows=st.lists(ROWS, max_size=5),
    data=st.data(),
)
def test_delimiter_and_header_are_recovered_from_any_written_table(
    delimiter, title_rows, extra_columns, body_rows, data
):
    header_cells = data.draw(st.permutations([*KNOWN_COLUMNS, *extra_columns]))
    buffer = io.StringIO(newline="")
    csv.writer(buffer, delimiter=delimiter).writerows([*title_rows, header_cells, *body_rows])
    assert detect_in_text(buffer.getvalue()) == (delimiter, Header(title_rows, header_cells, len(KNOWN_COLUMNS)))


@given(st.text("'=+-@\t\rx1"))
def test_escaped_text_is_not_a_formula_and_unescapes_to_the_original(text):
    escaped_text = escape_csv_cell(text)
    assert not escaped_text.startswith(tuple("=+-@\t\r"))
    assert unescape_csv_cell(escaped_text) == text


def test_write_csv_escapes_text_rounds_floats_and_leaves_none_empty(tmp_path):
    write_csv(tmp_path / "table.csv", ["=name", "score", "count", "reason"], [["@é", -0.12345678, -3, None]])
    assert (tmp_path / "table.csv").read_bytes() == "'=name,score,count,reason\r\n'@é,-0.123457,-3,\r\n".encode()
