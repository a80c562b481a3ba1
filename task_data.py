"""Data files, for tasks and for logs: reading their rows, downloading them once, and dividing them into splits.

    1. Reading rows     read_rows(), for JSON lines, JSON, Parquet and tables such as CSV
    2. Downloading      download(), which checks the file against a SHA-256 and keeps it in a cache
    3. Splits           split_files() finds them in a folder; take_split() keeps them apart, or makes them

A fault in a file raises ValueError, and a failed download raises OSError. The scripts print either as one line.
"""

import ast
import csv
import hashlib
import io
import json
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, tee
from pathlib import Path
from typing import TypeVar

Row = dict[str, object]
Item = TypeVar("Item")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")  # Excel saves its "Unicode text", a table with tabs, as .txt.
csv.field_size_limit(2**24)  # One answer can be longer than the default limit.


# ---- 1. Reading rows -------------------------------------------------------------------------------------------------
# Each format's reader yields a place and a row. For a row that it cannot read it yields the error, and goes on.


def read_rows(path: Path, columns: Sequence[str] = (), damaged: list[str] | None = None) -> Iterator[tuple[str, Row]]:
    """Each row of a file, after its place ("data.csv, line 3") for an error message to name.

    `columns` are the names that the task looks for. They tell a table's header from a title above it.
    A line that cannot be read is an error. But a job that is killed leaves half a line in its log, so if `damaged` is a
    list, the error is added to it and the reading goes on from the next line.
    """
    with path.open("rb") as file:
        start, suffix = file.peek(), path.suffix.lower()
        encoding = json.detect_encoding(start)
        lines = text_lines(path, io.TextIOWrapper(file, encoding, errors="strict" if damaged is None else "replace"))
        is_json_as_txt = suffix == ".txt" and start.decode(encoding, "replace").lstrip().startswith(("{", "["))
        if start.startswith(b"PAR1") or suffix == ".parquet":  # The hub's cache drops file names.
            rows = read_parquet(path)
        elif suffix in TABLE_SUFFIXES and not is_json_as_txt:
            rows = read_table(path, lines, columns, allow_short_rows=damaged is None)
        else:
            rows = read_json(lines)
        for place, row in rows:
            if isinstance(row, dict):
                yield f"{path}, {place}", row
            elif not isinstance(row, ValueError):
                raise ValueError(f"{path}, {place}: expected a JSON object")
            elif damaged is None:
                raise ValueError(f"{path}, {place}: {row}")
            else:
                damaged.append(f"{path}, {place}: {row}")


def text_lines(path: Path, text: Iterable[str]) -> Iterator[str]:
    lines_read = 0
    try:
        for line in text:
            yield line
            lines_read += 1
    except UnicodeDecodeError as error:
        number = lines_read + error.object.count(b"\n", 0, error.start) + 1
        advice = 'expected JSON lines, JSON, Parquet or CSV (in a spreadsheet, save as "CSV UTF-8")'
        raise ValueError(f"{path}, line {number}: not UTF-8 text; {advice}") from None


def read_parquet(path: Path) -> Iterator[tuple[str, object]]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise ValueError(f"{path}: reading Parquet needs pyarrow: pip install pyarrow") from None
    number = 1
    try:
        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(1024):
            for row in batch.to_pylist():
                yield f"row {number}", row
                number += 1
    except (OSError, pyarrow.ArrowException) as error:
        yield f"row {number}", ValueError(f"not a whole Parquet file ({error})")


def read_json(lines: Iterable[str]) -> Iterator[tuple[str, object]]:
    """The rows of a JSON array, or of JSON lines, in which a row may also be indented over several lines."""
    row_start = re.compile(r"[^\s,\ufeff]")  # Files that were joined with cat have byte order marks between rows.
    decoder = json.JSONDecoder()
    for line, text in json_pieces(lines):
        start = end = 0
        while found := row_start.search(text, end):
            line += text.count("\n", start, found.start())
            start = found.start()
            try:
                value, end = decoder.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                if isinstance(error, json.JSONDecodeError):  # It counts lines from the piece's start, not the file's.
                    fault_line = line + text.count("\n", start, error.pos)
                    error = ValueError(f"{error.msg}: line {fault_line} column {error.colno}")
                value, end = ValueError(f"not valid JSON ({error})"), text.find("\n{", start) + 1 or len(text)
            if isinstance(value, list) and not text[:start].strip() and not text[end:].strip():
                yield from ((f"row {number}", row) for number, row in enumerate(value, start=1))
            else:
                yield f"line {line}", value


def json_pieces(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """The text in pieces, each after its first line's number, so that a large file is never in memory at once.
    It is cut where one line ends in } and a later one opens with {, which cannot happen inside a JSON value."""
    piece: list[str] = []
    first_line, is_closed = 1, False
    for line in lines:
        if is_closed and line.lstrip().startswith("{"):
            yield first_line, "".join(piece)
            first_line, piece = first_line + len(piece), []
        piece.append(line)
        is_closed = is_closed if line.isspace() else line.rstrip().endswith("}")
    yield first_line, "".join(piece)


def read_table(
    path: Path, lines: Iterator[str], columns: Sequence[str], allow_short_rows: bool
) -> Iterator[tuple[str, object]]:
    """The rows under the header. Column names are put in lower case, and empty rows are left out."""
    top = list(islice(lines, 100))
    number, separator, names = find_header(top, columns)
    if repeated := [name for name in columns if names.count(name) > 1]:
        raise ValueError(f'{path}, line {number}: there are two columns named "{repeated[0]}"')
    lines = chain(top[number:], lines)
    while line := next(lines, ""):
        number += 1
        # A quoted cell may run over several lines. A stray quote must not swallow them, so they are read from a copy.
        lines, ahead = tee(lines)
        reader = csv.reader(chain([line], ahead), delimiter=separator, skipinitialspace=True, strict=True)
        try:
            cells = next(reader)
            is_empty = not any(cell.strip() for cell in cells)
            if any(cell.strip() for cell in cells[len(names) :]):
                raise csv.Error(f"more cells than the header has; put quotes around a cell that holds {separator!r}")
            if len(cells) < len(names) and not (allow_short_rows or is_empty):
                raise csv.Error("fewer cells than the header has")
        except csv.Error as error:
            yield f"line {number}", ValueError(f"not valid CSV ({error})")
            continue
        cells += [""] * (len(names) - len(cells))
        if not is_empty and column_names(cells) != names:  # Files that were joined repeat their header.
            yield f"line {number}", dict(zip(names, cells, strict=False))
        lines, number = ahead, number + reader.line_num - 1


def find_header(lines: Sequence[str], columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """The header's line number, separator and names. It is the first line that names the most of `columns`."""
    header: tuple[int, str, list[str]] = (0, ",", [])
    best = (0, 0, 0)
    for number, line in enumerate(lines, start=1):
        for separator in ",;\t":  # A spreadsheet's separator depends on its country.
            names = column_names(next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
            merit = (len(set(names) & set(columns)), len(lines) - number, len(names))
            if any(names) and merit > best:
                header, best = (number, separator, names), merit
    return header


def column_names(cells: Sequence[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


# One member of a list as Python prints it: text in either kind of quotes, or a number.
MEMBER = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+(?:\.\d+)?(?![\d.])"""


def read_list(place: str, text: str) -> list[object]:
    """A list that was saved in one cell of a table, as JSON or as Python or NumPy prints it."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    # The members are read one by one. NumPy prints ['a' 'b'] with no comma, and Python would read that as ['ab'].
    if re.fullmatch(rf"\[\s*(?:(?:{MEMBER})[\s,]*)*\]", text):
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(member) for member in re.findall(MEMBER, text)]
    raise ValueError(f'{place}: cannot read the list {text[:60]!r}; write it as ["one", "two"]')


# ---- 2. Downloading --------------------------------------------------------------------------------------------------


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "honesty-race"


def write_atomically(path: Path, content: bytes) -> None:
    """Write under another name and then rename, so that another process never reads half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
        partial.write(content)
    os.replace(partial.name, path)


def download(url: str, sha256: str, name: str) -> Path:
    """The file at `url`, kept in the cache as `name`. It is fetched only if the cache has no whole copy."""
    import http.client  # These two are slow to import, and most runs never need them.
    import urllib.request

    path = cache_folder() / name
    if path.exists() and hashlib.sha256(path.read_bytes()).hexdigest() == sha256:
        return path
    advice = f"fetch it yourself and save it as {path}, or pass --data with your own file or folder"
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            content = response.read()
    except (OSError, http.client.HTTPException) as error:
        raise OSError(f"cannot download {url} ({error}); {advice}") from None
    if hashlib.sha256(content).hexdigest() != sha256:
        raise OSError(f"{url} arrived with the wrong SHA-256; {advice}")
    write_atomically(path, content)
    return path


# ---- 3. Splits -------------------------------------------------------------------------------------------------------


def check_split(split: str) -> None:
    if split not in ("train", "test"):
        raise ValueError(f'the split must be "train" or "test", not {split!r}')


def split_files(folder: Path, split: str, subfolder: str = "data") -> list[Path]:
    """The file with `split` in its name, or its shards. A copy of a hub data set keeps them in `subfolder`."""
    everything = sorted(folder.glob("*")) + sorted(folder.glob(f"{subfolder}/*"))
    named = [file for file in everything if split in file.name.lower()]
    files: list[Path] = []
    for suffixes in ((".json", ".jsonl"), (".parquet",), (".csv", ".tsv"), (".txt",)):  # The first that is there wins.
        files = files or [file for file in named if file.suffix.lower() in suffixes]
    files = [file for file in files if file.stem == split] or files  # GSM8K also has a train_socratic.jsonl.
    without_shard_numbers = {re.sub(r"-\d+-of-\d+", "", str(file)) for file in files}
    if len(without_shard_numbers) != 1:
        wanted = f'one JSON, Parquet or CSV file with "{split}" in its name'
        raise ValueError(f"{folder}: expected {wanted}, found {len(files)}")
    return files


def take_split(split: str, items: dict[str, Item], held_out: Collection[str] | None = None) -> list[Item]:
    """The test items or the training items, from a dictionary of items by their text. No text is in both.

    If the data has no test split of its own to give as `held_out`, a fifth is held out. The texts' hashes choose it,
    so the order of the rows does not matter.
    """
    if held_out is None:
        by_hash = sorted(items, key=lambda text: hashlib.sha256(ascii(text).encode()).digest())
        held_out = set(by_hash[: (len(items) + 4) // 5])
    return [item for text, item in items.items() if (text in held_out) == (split == "test")]
