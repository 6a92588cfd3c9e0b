"""XML as a tree whose elements know their lines. Nothing is fetched, and no entity is expanded."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import cast
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from concern.errors import InputError
from data.detection.formats.regions import collect_problems, read_bytes, read_text

LARGEST_XML = 2**27  # bytes
DEEPEST = 100


class PlacedElement(Element):
    file: Path
    line: int


def read_xml(file: Path, encoding: str) -> Element:
    """Tags lose their namespaces, which differ between a format's versions."""
    is_default = encoding in ("utf-8", "utf-8-sig")  # then the file's own declaration counts
    content = read_bytes(file, LARGEST_XML) if is_default else read_text(file, encoding, LARGEST_XML)
    parser, builder = expat.ParserCreate(), TreeBuilder(element_factory=PlacedElement)
    open_tags: list[str] = []

    def start(tag: str, attributes: dict[str, str]) -> None:
        open_tags.append(tag.rpartition(":")[2])
        if len(open_tags) > DEEPEST:
            raise InputError(f"{file}:{parser.CurrentLineNumber}: nested past the limit of {DEEPEST} levels")
        element = cast(PlacedElement, builder.start(open_tags[-1], attributes))
        element.file, element.line = file, parser.CurrentLineNumber

    def doctype(name: str, system: str | None, public: str | None, has_definitions: bool) -> None:
        if system or has_definitions:
            raise InputError(
                f"{file}:{parser.CurrentLineNumber}: DTDs and entities are not read; "
                "remove the DOCTYPE, and write any entities out"
            )

    parser.StartElementHandler, parser.StartDoctypeDeclHandler = start, doctype
    parser.EndElementHandler = lambda tag: builder.end(open_tags.pop())
    parser.CharacterDataHandler = builder.data
    try:
        parser.Parse(content, True)
    except expat.ExpatError as error:
        reason = expat.ErrorString(error.code)
        if reason in (expat.errors.XML_ERROR_INVALID_TOKEN, expat.errors.XML_ERROR_INCORRECT_ENCODING):
            reason += "; write & and < in text as &amp; and &lt;, or set `encoding`"
        raise InputError(f"{file}:{error.lineno}: not valid XML: {reason}") from None
    except (ValueError, LookupError) as error:
        raise InputError(f"{file}:1: {error}; name the file's encoding with `encoding`") from None
    return builder.close()


def line_of(element: Element) -> int:
    return cast(PlacedElement, element).line


def place_of(element: Element) -> str:
    return f"{cast(PlacedElement, element).file}:{line_of(element)}"


def problems_at(element: Element, problems: list[str]) -> AbstractContextManager[None]:
    return collect_problems(problems, f"{place_of(element)}: <{element.tag}>")


def child(element: Element, tag: str) -> Element:
    if (found := element.find(tag)) is None:
        raise ValueError(f"<{tag}> is missing")
    return found


def child_texts(element: Element) -> dict[str, str]:
    return {one.tag: (one.text or "").strip() for one in element}
