"""Storing many strings in one object."""

from array import array
from collections.abc import Iterable


class PackedStrings:
    """A list of strings that are stored in one buffer. It takes no negative indices.

    Reading a Python object changes its reference count, so forked workers would end up with a copy of each
    string in an ordinary list.
    """

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self.content = bytearray()
        self.ends = array("q", [0])
        for text in texts:
            self.append(text)

    def append(self, text: str) -> None:
        """Add a string at the end. It may hold lone surrogates, as a file name that is not UTF-8 does."""
        self.content += text.encode(errors="surrogatepass")
        self.ends.append(len(self.content))

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, index: int) -> str:
        return self.content[self.ends[index] : self.ends[index + 1]].decode(errors="surrogatepass")
