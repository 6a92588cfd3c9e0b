"""A grid of overrides, each point of it an ordinary run."""

import glob
import hashlib
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

from concern.config.mistakes import ConfigError
from concern.errors import InputError
from concern.files import safe_name
from concern.streams import tell
from experiment.config import ExperimentConfig
from experiment.reporting.comparison import short_names
from experiment.run.differences import essential_settings
from experiment.run.folder import newest_version, versions
from experiment.run.info import read_info
from experiment.run.moving import has_settings_of
from experiment.tuning.jobs import Job, is_stop

MOST_POINTS = 1000
TOKEN = re.compile(r"""(?<![^\s,:\[{])(?:"(?:\\.|[^"\\])*"|'[^']*')|.""", re.DOTALL)
RANGES = ("log", "uniform", "int", "logint")
CALL = re.compile(r"\s*(?P<name>[A-Za-z_]+)\s*\((?P<rest>.*)", re.DOTALL)  # the start of a search's range


def split_values(text: str) -> list[str]:
    """Cut at the commas that are outside brackets and quotes."""
    values, depth = [""], 0
    for token in TOKEN.findall(text):
        if token in ("[", "{"):
            depth += 1
        elif token in ("]", "}"):
            depth -= 1
        if token == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]


@dataclass
class Point:
    label: str
    overrides: list[str]
    tag: str
    home: Path

    @property
    def run(self) -> Path | None:
        return newest_version(self.home)

    @property
    def status(self) -> str | None:
        return read_info(self.run).get("status") if self.run else None


def combinations(words: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Each point's label and overrides. The last path changes fastest."""
    axes: dict[str, list[str]] = {}
    for word in words:
        path, _, text = word.partition("=")
        if (call := CALL.fullmatch(text)) and call["name"] in RANGES:
            raise InputError(f"`{word}` is a range; list its values as `a,b`, or use `labrig search`")
        values = split_values(text)
        if path in axes or not all(values):
            problem = "is given twice" if path in axes else "has an empty value"
            raise InputError(f"`{path}` {problem}; write `{path}=a,b` once, with no space after a comma")
        axes[path] = values
    varied = short_names([path for path, values in axes.items() if len(values) > 1])
    if not varied:
        raise InputError("nothing is swept; give a setting several values, as in `seed=0,1,2`")
    if (count := math.prod(map(len, axes.values()))) > MOST_POINTS:
        raise InputError(f"the grid has {count:,} points, past the limit of {MOST_POINTS:,}; split it")
    for values in map(list, product(*axes.values())):
        chosen = dict(zip(axes, values, strict=True))
        label = ",".join(f"{name}={chosen[path]}" for path, name in varied.items())
        yield label, [f"{path}={value}" for path, value in chosen.items()]


def plan(words: Sequence[str], load: Callable[[list[str]], ExperimentConfig]) -> list[Point]:
    """Check every point, and report the mistakes of all at once."""
    points = []
    labels: dict[str, str] = {}  # by resolved experiment
    mistakes: dict[str, list[str]] = {}
    for label, overrides in combinations(words):
        try:
            config = load(overrides)
        except ConfigError as error:
            for mistake in error.mistakes:
                mistakes.setdefault(str(mistake), []).append(label)
            continue
        refuse_unfit(config, "sweep")
        config_text = config.yaml()
        if config_text in labels:
            raise InputError(
                f"the points {labels[config_text]} and {label} are the same experiment; "
                "is a value repeated, or does a flag win over the swept setting?"
            )
        labels[config_text] = label
        # With the settings in its name, a run is never taken for a point of a file that has since changed.
        digest = hashlib.blake2b(
            repr((label, essential_settings(config_text))).encode(), digest_size=4
        ).hexdigest()
        short_label = safe_name(re.sub(r"[^\w.,=+-]+", "_", label, flags=re.ASCII)[:60])
        tag = tag_for(config, "_".join(filter(None, [config.settings.tag, short_label])), digest)
        points.append(Point(label, overrides, tag, config.home_for(tag)))
    if mistakes:
        told = []
        for text, (first, *others) in mistakes.items():
            more = f" and {len(others)} more" if others else ""
            told.append(f"{text}\n  at: {first}{more}")
        raise InputError("\n\n".join(["the sweep has mistakes, so nothing was trained", *told]))
    return points


def tag_for(config: ExperimentConfig, stem: str, digest: str) -> str:
    """The digest covers absolute paths, so in a project that was moved a point's run has another."""
    home = config.home_for(f"{stem}_{digest}")
    if not home.exists():
        before, _, after = home.name.rpartition(digest)
        for other in sorted(home.parent.glob(glob.escape(before) + "?" * len(digest) + after)):
            tag = f"{stem}_{other.name.removeprefix(before).removesuffix(after)}"
            if any(has_settings_of(run, config.yaml(), but="tag") for run in versions(other).values()):
                return tag
    return f"{stem}_{digest}"


def refuse_unfit(config: ExperimentConfig, command: str) -> None:
    config.require_training()
    if config.settings.fast_dev_run:
        raise InputError(f"a fast run saves nothing to compare; try the {command} with --debug")
    resume = config.settings.train.checkpoint.resume
    if config.settings.version is not None or resume not in (None, "auto"):
        raise InputError(
            f"a {command} finds its own runs; leave out `version` and `resume`, or start from --weights"
        )


class Sweep:
    """Gives out the points that have not finished, in order."""

    def __init__(self, points: list[Point]) -> None:
        self.points = points
        self.number = 0  # of the last one given out, from 1
        self.failed: list[str] = []

    def next_job(self) -> Job | None:
        for point in self.points[self.number :]:
            self.number += 1
            heading = f"\npoint {self.number} of {len(self.points)}: {point.label}"
            if point.status != "finished":
                tell(heading)
                words = [*point.overrides, f"--tag={point.tag}"]
                return Job(point.label, words, partial(self.after, point), resumes=point.run is not None)
            tell(f"{heading} has finished already")
        return None

    def after(self, point: Point, status: int) -> bool:
        if status and not is_stop(status):
            self.failed.append(point.label)
        return point.label in self.failed
