"""Decodes text files, whichever system wrote them."""

import codecs
from pathlib import Path

from roundel.errors import UsageError
from roundel.recipes.ranks import warn

MAX_BYTES = 2**31

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a spreadsheet or a ZIP archive",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"\x1f\x8b": "compressed",
    b"PAR1\x15": "a Parquet file",
    b"\xff\xd8\xff": "an image",
    b"\x89PNG": "an image",
}
_WINDOWS_ENCODINGS = [
    *(f"cp{page}" for page in (874, 932, 949, 950, *range(1250, 1259))),
    "gb18030",
]
_SAMPLE_BYTES = 2**20


def read_text(path: Path, encoding: str | None = None) -> str:
    """The file's text, without a byte-order mark and with `\\n` for every line end."""
    content = _read_bytes(path)
    if encoding is None:
        encoding = _unicode_encoding(content)
        for magic, kind in _NOT_TEXT.items():
            if content.startswith(magic):
                raise UsageError(f"{path} is {kind}, and not CSV or plain text")
    try:
        text = content.decode(encoding) if encoding else _decode_unmarked(content, path)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{path}, line {line}: this is not {error.encoding}; give the right --encoding"
        ) from None
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Joined files have a mark at each seam, and DOS ends a file with Ctrl-Z.
    text = text.lstrip("\ufeff").replace("\n\ufeff", "\n").rstrip("\x1a\0")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UsageError(f"{path}, line {line}: a NUL character, which text does not have")
    return text


def _read_bytes(path: Path) -> bytes:
    try:
        size = path.stat().st_size
        with path.open("rb") as stream:
            # A pipe has no size, so it is read up to the limit.
            content = b"" if size > MAX_BYTES else stream.read(size or MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if max(size, len(content)) > MAX_BYTES:
        raise UsageError(f"{path} is larger than the limit of {MAX_BYTES >> 30} GiB")
    return content


def _unicode_encoding(content: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return encoding
    even, odd = content[0:4096:2], content[1:4096:2]
    for zeros, others, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) > len(zeros) / 4 and others.count(0) < len(others) / 16:
            return encoding
    return None


def _decode_unmarked(content: bytes, path: Path) -> str:
    try:
        return content.decode("utf-8")
    except UnicodeDecodeError:
        pass
    lines = content.splitlines(keepends=True)
    foreign = [line for line in lines if not _is_utf8(line)]
    encoding = _windows_encoding(b"".join(foreign)[:_SAMPLE_BYTES], path)
    warn(f"{path} is not UTF-8, and is read as {encoding}; --encoding overrides that")
    # Lines from two editors may be mixed. In a multi-byte encoding, a few are UTF-8 by chance.
    if encoding == "cp1252":
        return "".join(
            line.decode("utf-8" if _is_utf8(line) else encoding, "replace") for line in lines
        )
    return content.decode(encoding)


def _is_utf8(line: bytes) -> bool:
    try:
        line.decode("utf-8")
    except UnicodeDecodeError:
        return False
    return True


def _windows_encoding(sample: bytes, path: Path) -> str:
    # Western text has an accent here and there. Other scripts have whole words of high bytes.
    high = [index for index, byte in enumerate(sample) if byte >= 0x80]
    in_runs = sum(last - first == 2 for first, last in zip(high, high[2:], strict=False))
    if in_runs <= len(high) / 8:
        return "cp1252"
    from charset_normalizer import from_bytes

    whole_lines = sample[: sample.rfind(b"\n") + 1] or sample
    best = from_bytes(whole_lines, cp_isolation=_WINDOWS_ENCODINGS).best()
    if best is None:
        raise UsageError(f"cannot tell the encoding of {path}: give --encoding")
    return best.encoding
