"""From a page's regions to their text, with the page turned upright first."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    pass
