"""Many strings in one object. Forked workers would end up with a copy of each Python object they read."""

from array import array
from collections.abc import Iterable


class PackedStrings:
    """A list of strings, stored in one buffer."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self.content = bytearray()
        self.ends = array("q", [0])
        for text in texts:
            self.append(text)

    def append(self, text: str) -> None:
        self.content += text.encode(errors="surrogatepass")
        self.ends.append(len(self.content))

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, index: int) -> str:
        return self.content[self.ends[index] : self.ends[index + 1]].decode(errors="surrogatepass")
