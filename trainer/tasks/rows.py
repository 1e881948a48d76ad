"""The rows of a user's file or data set, one at a time. None is ever skipped in silence."""

import csv
import gzip
import io
import itertools
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TextIO
from xml.etree import ElementTree

from node.errors import UserError
from node.protocol.fields import MiB
from node.runtime.nesting import TOO_DEEP

MAX_ROW_SIZE = 16 * MiB
#: Of a JSON or XML document, which is read whole, and of a line, which may hold packed tests.
MAX_DOCUMENT_SIZE = 512 * MiB
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".xml", ".gz")
#: What may lie between two rows. A spreadsheet can export its whole million of empty rows.
MAX_GAP_LINES = 2_000_000
MAX_GAP_SIZE = 128 * MiB
_TITLE_LINES = 20
_MAX_HEADER_SIZE = 1 * MiB
# Files that were joined have one each.
_MARK = "\ufeff"

#: Where a row is, for messages, and its cells by column.
Row = tuple[str, dict[str, Any]]
#: The names of the column that holds the prompt, in ranks from the surest to the most doubtful.
Prompts = Sequence[Sequence[str]]
# The tables of MMLU have no header.
_MMLU_COLUMNS = ["question", "A", "B", "C", "D", "answer"]
_MMLU_ANSWERS = (["A"], ["B"], ["C"], ["D"])


class Written(float):
    """A number that keeps its spelling: through a plain float, 0.10 and 1e21 would change."""

    text: str

    def __new__(cls, text: str) -> "Written":
        number = super().__new__(cls, text)
        number.text = text
        return number


class DecimalComma(str):
    """A cell of a file with semicolons, in which the comma of 1,234 may be a decimal point."""


@lru_cache(4096)
def column_name(name: object) -> str:
    return "_".join(str(name).lower().replace("-", " ").split())


def read_rows(path: Path, prompts: Prompts) -> Iterator[Row]:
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
                yield from _text(path, io.TextIOWrapper(file, encoding, "surrogateescape"), prompts)
    except FileNotFoundError:
        raise UserError(f"the task file {path} does not exist") from None
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise UserError(f"cannot read the task file {path}: {error}") from error


def _lines(path: Path, text: TextIO) -> Iterator[str]:
    limit = MAX_DOCUMENT_SIZE
    for number in itertools.count(1):
        line = text.readline(limit + 1)
        if not line:
            return
        if len(line) > limit:
            raise UserError(f"{path}, line {number}: over {limit} characters long")
        yield _checked(path, line, number).removeprefix(_MARK)


def _checked(path: Path, text: str, first_line: int) -> str:
    if text.isascii():
        return text
    try:
        text.encode()
    except UnicodeEncodeError as error:
        number = first_line + text.count("\n", 0, error.start)
        raise UserError(f"{path}, line {number}: not UTF-8; save the file as UTF-8") from None
    return text


def _text(path: Path, text: TextIO, prompts: Prompts) -> Iterator[Row]:
    lines = _lines(path, text)
    top = list(itertools.islice(lines, _TITLE_LINES))
    first = next((line.strip() for line in top if line.strip()), "")
    every = itertools.chain(top, lines)
    if not first:
        return iter(())
    if first.startswith("<?xml") or (first.startswith("<") and ".xml" in path.suffixes):
        return _xml_document(path, _whole(path, top, text), prompts)
    if not first.startswith(("{", "[")) and not {".json", ".jsonl"} & set(path.suffixes):
        return _without_long_gaps(path, every, lambda some: _table(path, top, some, prompts))
    if first.startswith("{") and first.endswith("}") and sum(bool(e.strip()) for e in top) > 1:
        return _without_long_gaps(path, every, lambda some: _json_lines(path, some))
    return _json_document(path, _whole(path, top, text), prompts)


def _without_long_gaps(
    path: Path, lines: Iterable[str], parse: Callable[[Iterator[str]], Iterator[Row]]
) -> Iterator[Row]:
    """A stream has no limit, but must keep giving rows: a small gzip can hold endless blanks."""
    count = size = 0

    def counted() -> Iterator[str]:
        nonlocal count, size
        for number, line in enumerate(lines, 1):
            if count > MAX_GAP_LINES or size > MAX_GAP_SIZE:
                raise UserError(
                    f"{path}, line {number - count}: no task follows within {MAX_GAP_LINES} lines "
                    f"or {MAX_GAP_SIZE // MiB} MiB; delete the empty rows"
                )
            count += 1
            size += len(line)
            yield line

    for row in parse(counted()):
        count = size = 0
        yield row


def _json_lines(path: Path, lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield _object(f"{path}, line {number}", _parse(path, line.rstrip(), number))


def _whole(path: Path, top: list[str], rest: TextIO) -> str:
    """Read in large pieces, since a line at a time takes minutes to reach the limit."""
    pieces = list(top)
    size = sum(map(len, top))
    number = len(top) + 1
    while size <= MAX_DOCUMENT_SIZE and (piece := rest.read(MAX_ROW_SIZE)):
        if len(piece) == MAX_ROW_SIZE and piece.isspace():
            raise UserError(
                f"{path}, line {number}: over {MAX_ROW_SIZE // MiB} MiB of blanks; delete them"
            )
        pieces.append(_checked(path, piece, number))
        size += len(piece)
        number += piece.count("\n")
    if size > MAX_DOCUMENT_SIZE:
        raise UserError(f"{path} is over {MAX_DOCUMENT_SIZE} characters; save it as JSONL")
    return "".join(pieces).replace(f"\n{_MARK}", "\n")


def _rank(names: Iterable[object], prompts: Prompts) -> int:
    present = {*map(column_name, names)}
    return next((rank for rank, each in enumerate(prompts) if present & {*each}), len(prompts))


def _xml_document(path: Path, text: str, prompts: Prompts) -> Iterator[Row]:
    """A row is an element that has a prompt among its children, as in ASDiv."""
    if "<!ENTITY" in text:
        raise UserError(f"{path} defines entities, which could fill any memory; write them out")
    try:
        elements = ElementTree.fromstring(text.lstrip()).iter()
    except ElementTree.ParseError as error:
        raise UserError(f"{path}: not XML ({error})") from error
    rows = (e for e in elements if _rank((c.tag for c in e if not len(c)), prompts[:1]) == 0)
    for number, row in enumerate(rows, 1):
        yield f"{path}, row {number}", row.attrib | {c.tag: "".join(c.itertext()) for c in row}


def _json_document(path: Path, text: str, prompts: Prompts) -> Iterator[Row]:
    rows = _parse(path, text, 1)
    if isinstance(rows, dict):  # Rows under a key, as in {"data": [...]}, or a single row.
        lists = [v for v in rows.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
        are_rows = len(lists) == 1 and _rank(lists[0][0], prompts) <= _rank(rows, prompts)
        rows = lists[0] if are_rows and "role" not in lists[0][0] else [rows]
    for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
        yield _object(f"{path}, row {number}", row)


def _parse(path: Path, text: str, line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise UserError(f"{path}, line {line}: {TOO_DEEP}") from None
    except ValueError as error:
        place = f"{path}, line {line + getattr(error, 'lineno', 1) - 1}"
        raise UserError(f"{place}: not JSON ({getattr(error, 'msg', error)})") from error


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("an object has the same key twice")
    return found


_DECODER = json.JSONDecoder(parse_float=Written, object_pairs_hook=_unique)


def _object(place: str, row: object) -> Row:
    if not isinstance(row, dict):
        raise UserError(f"{place}: expected a JSON object")
    return place, row


class _Header(NamedTuple):
    """A line of a table, read as its header. `rank` is that of its surest name for the prompt."""

    line: int
    delimiter: str
    names: list[str]
    rank: int

    def doubt(self) -> tuple[int, bool, int, int, str]:
        """A title may be the lone word "Problem", so a line with several columns comes first."""
        return self.rank, len(self.names) == 1, self.line, -len(self.names), self.delimiter


def _readings(top: list[str], prompts: Prompts) -> Iterator[_Header]:
    for number, line in enumerate(top, 1):
        if len(line) > _MAX_HEADER_SIZE:
            continue
        for delimiter in ",;\t|":
            for cells in csv.reader([line], delimiter=delimiter):
                names = [cell.strip() for cell in cells]
                yield _Header(number, delimiter, names, _rank(set(cells), prompts))


def _is_mmlu(top: list[str], delimiter: str) -> bool:
    with suppress(csv.Error, StopIteration):
        first = next(filter(None, csv.reader(top, delimiter=delimiter, skipinitialspace=True)))
        return first[5:6] in _MMLU_ANSWERS and not any(first[6:])
    return False


def _header(path: Path, top: list[str], prompts: Prompts) -> _Header:
    headers = [each for each in _readings(top, prompts) if each.rank < len(prompts)]
    if not any(each.rank == 0 for each in headers):
        for delimiter in ",;\t":
            if _is_mmlu(top, delimiter):
                return _Header(0, delimiter, _MMLU_COLUMNS, rank=0)
    if not headers:
        raise UserError(
            f"{path}: no header in the first {_TITLE_LINES} lines has a column named "
            f"{' or '.join(prompts[0])}; name it with prompt_column"
        )
    return min(headers, key=_Header.doubt)


def _table(path: Path, top: list[str], lines: Iterator[str], prompts: Prompts) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_SIZE)
    skipped, delimiter, names, _ = _header(path, top, prompts)
    if len(set(filter(None, names))) < len([*filter(None, names)]):
        raise UserError(f"{path}, line {skipped}: two columns have the same name")
    body = itertools.islice(lines, skipped, None)
    reader = csv.reader(body, delimiter=delimiter, strict=True, skipinitialspace=True)
    while True:
        place = f"{path}, line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
            if cells is None:
                return
        except csv.Error as error:
            raise UserError(f"{place}: {error}; check its quotes") from error
        if not "".join(cells).strip():
            continue
        if [cell.strip() for cell in cells] == names:
            raise UserError(f"{place}: the header is repeated; delete that line")
        if any(cell.strip() for cell in cells[len(names) :]):
            raise UserError(
                f"{place}: more cells than columns; quote a cell that has {delimiter!r}"
            )
        kind = DecimalComma if delimiter == ";" else str
        pairs = zip(names, cells, strict=False)
        yield place, {name: kind(cell) for name, cell in pairs if name}


def _parquet(path: Path, file: Any) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        batches = pq.ParquetFile(file).iter_batches(batch_size=32)
        for number, row in enumerate((row for each in batches for row in each.to_pylist()), 1):
            yield f"{path}, row {number}", row
    except pa.ArrowException as error:
        raise UserError(f"cannot read the Parquet file {path}: {error}") from error
