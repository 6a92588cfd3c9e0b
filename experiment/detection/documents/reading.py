"""From a page's regions to their text, with the page turned upright first."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from experiment.detection.detector import Region
from experiment.detection.documents.finding import Finder

if TYPE_CHECKING:
    from experiment.recognition.recognizer import Recognizer
