"""Storing many strings in one object."""

from array import array
from collections.abc import Iterable


class PackedStrings:
    """A list of strings that are stored in one buffer, to save memory. Negative indices are not supported.

    Reading a Python object writes to its reference count. With an ordinary list, copy-on-write would
    therefore give each forked worker its own copy of every string.
    """

    def __init__(self, texts: Iterable[str] = ()) -> None:
        """Store the strings one after another in a single buffer."""
        self.content = bytearray()
        self.ends = array("q", [0])  # String i is the bytes from ends[i] up to ends[i + 1].
        for text in texts:
            self.append(text)

    def append(self, text: str) -> None:
        """Add a string at the end. It may contain lone surrogates, as non-UTF-8 file names do."""
        self.content += text.encode(errors="surrogatepass")
        self.ends.append(len(self.content))

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, index: int) -> str:
        return self.content[self.ends[index] : self.ends[index + 1]].decode(errors="surrogatepass")
