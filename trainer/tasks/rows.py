"""The rows of a user's file or data set, one at a time. None is ever skipped in silence."""

import csv
import gzip
import io
import itertools
import json
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from node.errors import UserError
from node.protocol.fields import MiB

MAX_ROW_SIZE = 16 * MiB
#: Of a JSON document that is not a row a line, which is read whole.
MAX_DOCUMENT_SIZE = 512 * MiB
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".gz")
_TITLE_LINES = 20

#: Where a row is, for messages, and its cells by column.
Row = tuple[str, dict[str, Any]]


class Written(float):
    """A number that keeps its spelling: through a plain float, 0.10 and 1e21 would change."""

    text: str

    def __new__(cls, text: str) -> "Written":
        number = super().__new__(cls, text)
        number.text = text
        return number


class DecimalComma(str):
    """A cell of a file with semicolons, in which the comma of 1,234 may be a decimal point."""


def column_name(name: object) -> str:
    return "_".join(str(name).lower().replace("-", " ").split())


def read_rows(path: Path, prompts: Collection[str]) -> Iterator[Row]:
    """The format is told by content. A table's header is its first line with one of `prompts`."""
    try:
        with path.open("rb") as raw:
            file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            start = file.peek(4)[:4]
            if start == b"PAR1":
                yield from _parquet(path, file)
            elif start == b"PK\x03\x04":
                raise UserError(f"{path} is a workbook or a zip file; save it as CSV in UTF-8")
            else:
                encoding = json.detect_encoding(start)
                lines = _lines(path, io.TextIOWrapper(file, encoding, "surrogateescape"))
                yield from _text(path, lines, prompts)
    except FileNotFoundError:
        raise UserError(f"the task file {path} does not exist") from None
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise UserError(f"cannot read the task file {path}: {error}") from error


def _lines(path: Path, text: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_DOCUMENT_SIZE + 1), ""), 1):
        if len(line) > (MAX_DOCUMENT_SIZE if number == 1 else MAX_ROW_SIZE):
            raise UserError(f"{path}, line {number}: over {MAX_ROW_SIZE} characters long")
        try:
            line.isascii() or line.encode()
        except UnicodeEncodeError:
            raise UserError(f"{path}, line {number}: not UTF-8; save the file as UTF-8") from None
        yield line.removeprefix("\ufeff")  # Files that were joined have a mark each.


def _text(path: Path, lines: Iterator[str], prompts: Collection[str]) -> Iterator[Row]:
    top = list(itertools.islice(lines, _TITLE_LINES))
    first = next((line.strip() for line in top if line.strip()), "")
    every = itertools.chain(top, lines)
    if not first:
        return iter(())
    if not first.startswith(("{", "[")) and not {".json", ".jsonl"} & set(path.suffixes):
        return _table(path, top, every, prompts)
    if first.startswith("{") and first.endswith("}") and sum(bool(e.strip()) for e in top) > 1:
        return _json_lines(path, every)
    return _json_document(path, every)


def _json_lines(path: Path, lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield _object(f"{path}, line {number}", _parse(path, line.rstrip(), number))


def _json_document(path: Path, lines: Iterable[str]) -> Iterator[Row]:
    text = io.StringIO()
    for line in lines:
        if text.tell() + len(line) > MAX_DOCUMENT_SIZE:
            raise UserError(f"{path} is over {MAX_DOCUMENT_SIZE} characters; save it as JSONL")
        text.write(line)
    rows = _parse(path, text.getvalue(), 1)
    text.close()
    if isinstance(rows, dict):  # Rows under a key, as in {"data": [...]}, or a single row.
        lists = [v for v in rows.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
        rows = lists[0] if len(lists) == 1 and "role" not in lists[0][0] else [rows]
    for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
        yield _object(f"{path}, row {number}", row)


def _parse(path: Path, text: str, line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        place = f"{path}, line {line + getattr(error, 'lineno', 1) - 1}"
        raise UserError(f"{place}: not JSON ({getattr(error, 'msg', error)})") from error


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return found


_DECODER = json.JSONDecoder(parse_float=Written, object_pairs_hook=_unique)


def _object(place: str, row: object) -> Row:
    if not isinstance(row, dict):
        raise UserError(f"{place}: expected a JSON object")
    return place, row


def _table(
    path: Path, top: list[str], lines: Iterator[str], prompts: Collection[str]
) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_SIZE)
    headers = [
        (number, -len(cells), delimiter, [cell.strip() for cell in cells])
        for number, line in enumerate(top, 1)
        for delimiter in ",;\t|"
        for cells in csv.reader([line], delimiter=delimiter)
        if any(column_name(cell) in prompts for cell in cells)
    ]
    if not headers:
        raise UserError(
            f"{path}: no header in the first {_TITLE_LINES} lines has a column named "
            f"{' or '.join(prompts)}; name it with prompt_column"
        )
    # A title may be the lone word "Problem", so a line with several columns comes first.
    skipped, _, delimiter, names = min(headers, key=lambda each: (each[1] == -1, each))
    if len(set(filter(None, names))) < len([*filter(None, names)]):
        raise UserError(f"{path}, line {skipped}: two columns have the same name")
    body = itertools.islice(lines, skipped, None)
    reader = csv.reader(body, delimiter=delimiter, strict=True, skipinitialspace=True)
    while True:
        place = f"{path}, line {skipped + reader.line_num + 1}"
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error as error:
            raise UserError(f"{place}: {error}; check its quotes") from error
        if [cell.strip() for cell in cells] == names:
            raise UserError(f"{place}: the header is repeated; delete that line")
        if any(cell.strip() for cell in cells[len(names) :]):
            raise UserError(
                f"{place}: more cells than columns; quote a cell that has {delimiter!r}"
            )
        if any(cell.strip() for cell in cells):
            kind = DecimalComma if delimiter == ";" else str
            pairs = zip(names, cells, strict=False)
            yield place, {name: kind(cell) for name, cell in pairs if name}


def _parquet(path: Path, file: Any) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        batches = pq.ParquetFile(file).iter_batches(batch_size=256)
        for number, row in enumerate((row for each in batches for row in each.to_pylist()), 1):
            yield f"{path}, row {number}", row
    except pa.ArrowException as error:
        raise UserError(f"cannot read the Parquet file {path}: {error}") from error
