"""Read XML as test runners really write it: piece by piece, and past the slips that parsers refuse."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from kernlane.util.stamped_files import DamagedFileError

MAX_BYTES = 256 * 2**20
MAX_TAG_BYTES = 64 * 2**20  # expat's time grows with the square of one tag's length.
MAX_DEPTH = 100
_PIECE = 2**20
_SUITES = ("testsuites", "testsuite")
# We decode the file ourselves, because it must be cleaned before expat sees it.
# XML without a mark still begins with "<".
_OPENINGS = {
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
    b"<\0": "utf-16-le",
    b"\0<": "utf-16-be",
}
# XML allows these neither raw nor as references, but coloured output brings them in.
_FORBIDDEN = {*range(0x20), *range(0xD800, 0xE000), 0xFFFE, 0xFFFF} - set(b"\t\n\r")
_SPELT_OUT = {code: ascii(chr(code))[1:-1] for code in _FORBIDDEN}
_REFERENCE = re.compile(r"&#(?:x([0-9a-fA-F]{1,4})|(\d{1,5}));")
_UNFINISHED_REFERENCE = re.compile(r"&(#\w{0,5})?\Z")


def read_pieces(path: Path) -> Iterator[str]:
    """The file's text, as an XML parser will take it."""
    try:
        with path.open("rb") as file:
            _check_size(path.stat().st_size, path)
            encoding = _encoding(file.peek()[:200])
            yield from _cleaned(io.TextIOWrapper(file, encoding, "replace", newline=""), path)
    except OSError as error:
        raise DamagedFileError(f"{path} cannot be read: {error.strerror}") from None
    except (LookupError, UnicodeError):
        raise DamagedFileError(f"{path} declares an encoding that cannot be read") from None


def _check_size(size: int, path: Path) -> None:
    if size > MAX_BYTES:
        raise DamagedFileError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB; capture less output")


def _encoding(head: bytes) -> str:
    for opening, encoding in _OPENINGS.items():
        if head.startswith(opening):
            return encoding
    declared = re.match(rb"\s*<\?xml[^>]*encoding\s*=\s*[\"']([\w.-]+)", head)
    # A declaration that could be read as ASCII is wrong if it says UTF-16, as .NET's often does.
    return declared[1].decode() if declared and not declared[1].lower().startswith(b"utf") else "utf-8"


def _cleaned(file: io.TextIOBase, path: Path) -> Iterator[str]:
    if not (piece := file.read(_PIECE).lstrip()):
        raise DamagedFileError(f"{path} is empty")
    size = 0
    while piece:
        following = file.read(_PIECE)
        if following and (cut := _UNFINISHED_REFERENCE.search(piece[-8:])):
            piece, following = piece.removesuffix(cut[0]), cut[0] + following
        _check_size(size := size + len(piece), path)  # A pipe has no size to ask for.
        yield _REFERENCE.sub(_allowed_reference, piece.translate(_SPELT_OUT))
        piece = following


def _allowed_reference(match: re.Match[str]) -> str:
    return _SPELT_OUT.get(int(match[1], 16) if match[1] else int(match[2]), match[0])


def elements(pieces: Iterable[str], path: Path) -> Iterator[tuple[Element, str]]:
    """Each suite and each child of one, once it is whole, with the names of the suites that it is in."""
    splitter = _Splitter(path)
    parser = expat.ParserCreate("utf-8")
    parser.buffer_text = True
    parser.StartElementHandler, parser.EndElementHandler = splitter.start, splitter.end
    parser.CharacterDataHandler, parser.EntityDeclHandler = splitter.builder.data, splitter.refuse_entity
    fed = 0
    try:
        for piece in map(str.encode, pieces):
            parser.Parse(piece)
            if (fed := fed + len(piece)) - parser.CurrentByteIndex > MAX_TAG_BYTES:
                raise DamagedFileError(f"{path} has a tag over the limit of {MAX_TAG_BYTES >> 20} MiB")
            yield from splitter.take()
        parser.Parse(b"", True)
    except expat.ExpatError as error:
        raise DamagedFileError(f"{path} is cut short or is not XML: {error}") from None
    finally:
        yield from splitter.take()


class _Splitter:
    """Detaches each test case as it ends, so that the tree never grows."""

    def __init__(self, path: Path) -> None:
        self.builder = TreeBuilder()
        self._path = path
        self._open: list[Element] = []
        self._suites = [""]  # For each open <testsuite>, its name after those around it.
        self._whole: list[tuple[Element, str]] = []

    def take(self) -> list[tuple[Element, str]]:
        whole, self._whole = self._whole, []
        return whole

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        if not self._open and tag not in _SUITES:
            raise DamagedFileError(f"{self._path} is not JUnit XML: its root is <{tag[:40]}>")
        if len(self._open) == MAX_DEPTH:
            raise DamagedFileError(f"{self._path} is nested deeper than the limit of {MAX_DEPTH}")
        self._open.append(self.builder.start(tag, attributes))
        if tag == "testsuite":
            self._suites.append(
                " > ".join(filter(None, [self._suites[-1], attributes.get("name", "")[:200]]))
            )

    def end(self, tag: str) -> None:
        self.builder.end(tag)
        element = self._open.pop()
        if tag == "testsuite":
            self._suites.pop()
        if not self._open:
            self._whole.append((element, ""))
        elif tag == "testcase" or self._open[-1].tag in _SUITES:
            del self._open[-1][-1]
            self._whole.append((element, self._suites[-1]))

    def refuse_entity(self, *_: object) -> None:
        raise DamagedFileError(f"{self._path} is refused, since its DOCTYPE declares entities")
