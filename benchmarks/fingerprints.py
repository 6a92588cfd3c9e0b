"""Time a short run on a dataset of 100,000 files, against the same run without a fingerprint of those files.

The first round reads the files and is left out, so the figure is that of each start after the first.
"""

import os
from functools import partial
from pathlib import Path

from benchmarks.harness import LABRIG, in_rounds, on_one_core, report, scratch_project, seconds

FILE_COUNT = 100_000
DATASETS = """
class Files(Points):
    def __init__(self, folder: Path):
        super().__init__(size=8)
        self.files = sorted(folder.iterdir())

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return super().__getitem__(int(self.files[index].read_text()) % 8)


class Declared(Files):
    def data_fingerprint(self):
        return "version 1"
"""


def seconds_of_run(dataset: str) -> float:
    """Return the seconds of a command that trains one step on the files, with a class from DATASETS."""
    override = f"train.data_loader.dataset={{class: {dataset}, folder: files}}"
    return seconds(LABRIG, "train", "points.yaml", override, "train.steps=1")


if __name__ == "__main__":
    on_one_core()
    with scratch_project():
        os.environ["XDG_CACHE_HOME"] = str(Path("cache").absolute())
        Path("files").mkdir()
        for number in range(FILE_COUNT):
            Path(f"files/{number}.txt").write_text(str(number))
        with Path("parts.py").open("a") as parts:
            parts.write(DATASETS)
        times = in_rounds({name: partial(seconds_of_run, name) for name in ("Files", "Declared")}, rounds=3)
        pairs = list(zip(times["Files"], times["Declared"], strict=True))
        report("a run that fingerprints the files, over one that does not", pairs, "under 2 s more")
