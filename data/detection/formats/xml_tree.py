"""Reading XML into a tree whose elements know their lines. Nothing is fetched, and no entity is expanded."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import cast
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from concern.errors import InputError
from data.detection.formats.regions import collect_problems
from data.files.encodings import read_bytes, read_text

MAX_XML_BYTES = 2**27
MAX_DEPTH = 100


class PlacedElement(Element):
    """An XML element that knows the file and the line where it starts, for error messages."""

    file: Path
    line: int


def read_xml(file: Path, encoding: str) -> Element:
    """Return the root element of an XML file, or raise an InputError with the line of the error.

    Tags lose their namespace prefixes, which differ between a format's versions. If `encoding` is the
    default, UTF-8, the encoding that the file itself declares is used.
    """
    content: bytes | str
    if encoding in ("utf-8", "utf-8-sig"):
        content = read_bytes(file, MAX_XML_BYTES)
    else:
        content = read_text(file, encoding, MAX_XML_BYTES)
    parser = expat.ParserCreate()
    builder = TreeBuilder(element_factory=PlacedElement)
    open_tags: list[str] = []

    def start_element(tag: str, attributes: dict[str, str]) -> None:
        """Handle a start tag: open its element in the tree, and record its file and line number."""
        open_tags.append(tag.rpartition(":")[2])
        line = parser.CurrentLineNumber
        if len(open_tags) > MAX_DEPTH:
            raise InputError(f"{file}:{line}: nested past the limit of {MAX_DEPTH} levels")
        element = cast(PlacedElement, builder.start(open_tags[-1], attributes))
        element.file = file
        element.line = line

    def refuse_dtd(name: str, system_id: str | None, public_id: str | None, has_definitions: bool) -> None:
        """Raise an InputError for a DOCTYPE that names a DTD or defines entities.

        The XML parser calls this. `has_definitions` says that the DOCTYPE has declarations of its own.
        """
        if system_id or has_definitions:
            raise InputError(
                f"{file}:{parser.CurrentLineNumber}: DTDs and entities are not read; "
                "remove the DOCTYPE, and write any entities out"
            )

    parser.StartElementHandler = start_element
    parser.StartDoctypeDeclHandler = refuse_dtd
    parser.EndElementHandler = lambda tag: builder.end(open_tags.pop())
    parser.CharacterDataHandler = builder.data
    try:
        parser.Parse(content, True)
    except expat.ExpatError as error:
        reason = expat.ErrorString(error.code)
        if reason in (expat.errors.XML_ERROR_INVALID_TOKEN, expat.errors.XML_ERROR_INCORRECT_ENCODING):
            reason += "; write & and < in text as &amp; and &lt;, or set `encoding`"
        raise InputError(f"{file}:{error.lineno}: not valid XML: {reason}") from None
    except (ValueError, LookupError) as error:  # expat does not know the encoding that the file declares.
        raise InputError(f"{file}:1: {error}; name the file's encoding with `encoding`") from None
    return builder.close()


def line_of(element: Element) -> int:
    """Return the line on which an element from `read_xml` starts."""
    return cast(PlacedElement, element).line


def place_of(element: Element) -> str:
    """Return `file:line` for an element from `read_xml`."""
    return f"{cast(PlacedElement, element).file}:{line_of(element)}"


def collect_problems_at(element: Element, problems: list[str]) -> AbstractContextManager[None]:
    """Return a context that turns any error in reading `element` into a message in `problems`."""
    return collect_problems(problems, f"{place_of(element)}: <{element.tag}>")


def require_child(element: Element, tag: str) -> Element:
    """Return the element's first child with this tag, or raise a ValueError if it has none."""
    child = element.find(tag)
    if child is None:
        raise ValueError(f"<{tag}> is missing")
    return child


def child_texts(element: Element) -> dict[str, str]:
    """Return the stripped text of each child of an XML element, by the child's tag."""
    return {child.tag: (child.text or "").strip() for child in element}
