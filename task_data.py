"""Data files for tasks: reading their rows, downloading them once, and dividing them into training and test splits.

    1. Reading rows     read_rows(), for JSON lines, JSON, Parquet and CSV
    2. Downloading      download(), which checks the file against a SHA-256 and keeps it in a cache
    3. Splits           split_files() finds them in a folder; take_split() keeps them apart, or makes them

A fault in a file raises ValueError, and a failed download raises OSError. The scripts print either as one line.
"""

import csv
import hashlib
import io
import json
import os
import re
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

Row = dict[str, object]
Item = TypeVar("Item")
TABLE_SUFFIXES = (".csv", ".tsv")


# ---- 1. Reading rows -------------------------------------------------------------------------------------------------


def read_rows(path: Path, columns: Sequence[str] = ()) -> Iterator[tuple[str, Row]]:
    """Each row of a file, after its place ("data.csv, line 3") for an error message to name.

    `columns` are the names that the task looks for. They tell a CSV file's header from a title above it.
    """
    raw = path.read_bytes()
    rows: Iterator[tuple[str, object]]
    if raw.startswith(b"PAR1"):  # Parquet is known by its first bytes, because the hub's cache drops file names.
        rows = ((f"row {number}", row) for number, row in enumerate(read_parquet(path), start=1))
    elif path.suffix.lower() in TABLE_SUFFIXES:
        rows = read_csv(path, raw, columns)
    else:
        rows = read_json(path, raw)
    for place, row in rows:
        if not isinstance(row, dict):
            raise ValueError(f"{path}, {place}: expected a JSON object")
        yield f"{path}, {place}", row


def decode(path: Path, raw: bytes) -> str:
    """The file's text, with every kind of line ending turned into a newline."""
    try:
        return io.StringIO(raw.decode(json.detect_encoding(raw)), newline=None).read()
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        advice = 'expected JSON lines, JSON, Parquet or CSV (in a spreadsheet, save as "CSV UTF-8")'
        raise ValueError(f"{path}, line {line}: not UTF-8 text; {advice}") from None


def read_parquet(path: Path) -> list[object]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise ValueError(f"{path}: reading Parquet needs pyarrow: pip install pyarrow") from None
    try:
        return pyarrow.parquet.ParquetFile(path).read().to_pylist()
    except (OSError, pyarrow.ArrowException) as error:
        raise ValueError(f"{path}: not a whole Parquet file ({error})") from None


def read_json(path: Path, raw: bytes) -> Iterator[tuple[str, object]]:
    """The rows of a JSON array, or of JSON lines, in which a row may also be indented over several lines."""
    text = decode(path, raw)
    row_start = re.compile(r"[^\s,\ufeff]")  # Files that were joined with cat have byte order marks between rows.
    line, start, end = 1, 0, 0
    try:
        if text.lstrip().startswith("["):
            yield from ((f"row {number}", row) for number, row in enumerate(json.loads(text), start=1))
            return
        while found := row_start.search(text, end):
            line += text.count("\n", start, found.start())
            start = found.start()
            row, end = json.JSONDecoder().raw_decode(text, start)
            yield f"line {line}", row
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}, line {line}: not valid JSON ({error})") from None


def read_csv(path: Path, raw: bytes, columns: Sequence[str] = ()) -> Iterator[tuple[str, object]]:
    """The rows under the header. Column names are put in lower case, and empty rows are left out."""
    lines = io.StringIO(decode(path, raw)).readlines()
    line = 1
    try:
        header_line, separator, names = find_header(lines, columns)
        if repeated := [name for name in columns if names.count(name) > 1]:
            raise ValueError(f'{path}, line {header_line}: there are two columns named "{repeated[0]}"')
        reader = csv.reader(lines[header_line:], delimiter=separator, skipinitialspace=True, strict=True)
        line = header_line + 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise csv.Error(f"more cells than the header has; put quotes around a cell that holds {separator!r}")
            cells += [""] * (len(names) - len(cells))
            is_header_again = column_names(cells) == names  # Files that were joined repeat their header.
            if any(cell.strip() for cell in cells) and not is_header_again:
                yield f"line {line}", dict(zip(names, cells, strict=False))
            line = header_line + reader.line_num + 1  # A quoted cell may run over several lines.
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: not valid CSV ({error})") from None


def find_header(lines: Sequence[str], columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """The header's line number, separator and names. It is the first line that names the most of `columns`."""
    header: tuple[int, str, list[str]] = (0, ",", [])
    best = (0, 0, 0)
    for number, line in enumerate(lines[:100], start=1):
        for separator in ",;\t":  # A spreadsheet's separator depends on its country.
            names = column_names(next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
            merit = (len(set(names) & set(columns)), len(lines) - number, len(names))
            if any(names) and merit > best:
                header, best = (number, separator, names), merit
    return header


def column_names(cells: Sequence[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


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
    named = sorted(folder.glob(f"*{split}*")) + sorted(folder.glob(f"{subfolder}/*{split}*"))
    files: list[Path] = []
    for suffixes in ((".json", ".jsonl"), (".parquet",), TABLE_SUFFIXES):  # The first format that is there wins.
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
