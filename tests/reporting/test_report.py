import html
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from experiment.reporting.charts import MAX_POINTS, line_chart, thin_curve
from tests.support import RUN, add_parts, command, train, write

HOSTILE = "<img src=x onerror=alert(1)>&amp;"
PARTS = f"""
    class Ranked(Accuracy):
        def validate_measure(self, batch, output):
            return batch["index"].tolist()

        def gather_measure(self, raws, logger):
            return {{"accuracy": 0.25, {HOSTILE!r}: 1}}

        def sample_errors(self, raw):
            return [{{3: 1, 50: 9, 100: float("nan")}}.get(index, 0) for index in raw]

    class Tiles:
        def visualize(self, batch, output, interested):
            return {{f"sample{{one}}": np.zeros((10, 20, 3), np.uint8) for one in batch["index"].tolist()}}

        def plot(self, model):
            return {{"words": "</pre><script>alert(1)</script>"}}
"""
DRAWN = ["structure.measurer=Ranked", "structure.visualizer=Tiles", "validation.visualize=true"]
# The page allows no script, so another page looks into it.
INSPECTOR = """
    <iframe src="alone.html" width="390" onload="
        const page = this.contentDocument, all = selector => [...page.querySelectorAll(selector)];
        document.body.textContent = JSON.stringify({
            title: page.title,
            text: page.body.innerText,
            widths: all('img').map(one => one.naturalWidth),
            captions: all('.pictures figcaption').map(one => one.textContent),
            lines: all('polyline').map(one => one.getBoundingClientRect().width),
            active: all('script, [onerror], a, link').length,
            overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
        })"></iframe>
"""


def in_browser(page):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not installed")
    shutil.copy(page, "alone.html")  # away from the run, so that it can lean on no file there
    options = (
        "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"
    )
    options += (
        " --disable-sync --disable-quic --allow-file-access-from-files --dump-dom"
        + " --no-sandbox" * (os.geteuid() == 0)
    )
    address = write("inspector.html", INSPECTOR).absolute().as_uri()
    dumped = command(
        *options.split(), f"--user-data-dir={Path('profile').absolute()}", address, program=[browser]
    )
    return json.loads(html.unescape(dumped.stdout.partition("<body>")[2].rpartition("</body>")[0]))


def test_the_page_of_many_runs_finds_what_mattered_and_settings_stay_text(project):
    """Copies of one run, with other settings and scores."""
    train("train.steps=20", "validation.interval=5", "logger.tensorboard=false")
    shutil.rmtree(RUN / "model")
    config, info = (
        yaml.safe_load((RUN / "config.yaml").read_text()),
        json.loads((RUN / "run.json").read_text()),
    )
    rng = np.random.default_rng(0)
    for number in range(1, 40):
        run = shutil.copytree(RUN, RUN.with_name(f"version_{number}"))
        rate = config["train"]["scheduler"]["optimizer_args"]["lr"] = 10 ** rng.uniform(-5, 0)
        config["structure"]["builder"]["model"]["width"] = int(rng.integers(4, 256))
        config["cmd"] = {HOSTILE: [HOSTILE, "<script>alert(1)</script>"][rng.integers(2)]}
        info["best"]["value"] = 2 - abs(float(np.log10(rate)) + 3) / 10
        (run / "config.yaml").write_text(yaml.safe_dump(config))
        (run / "run.json").write_text(json.dumps(info | {"status": ["finished", "pruned"][number % 2]}))
    shutil.rmtree(RUN)
    command("compare", "workspace", "--html", "pages/all.html")
    page = in_browser("pages/all.html")
    assert (page["active"], page["overflow"]) == (0, 0)
    assert len(page["lines"]) >= 2 * 39 and "20 pruned" in page["text"]
    assert HOSTILE in page["text"] and "<script>alert(1)</script>" in page["text"]
    assert re.search(r"rough guide\.\s+train\.scheduler\.optimizer_args\.lr\s+[6-9]\d%", page["text"])


def test_the_page_shows_the_run_in_a_browser_and_text_stays_text(project):
    add_parts(PARTS)
    train(*DRAWN, "logger.log_interval=10", f"cmd={{note: '{HOSTILE}'}}")
    folder = RUN.parent.rename(RUN.parent.with_name(HOSTILE)) / RUN.name
    (folder / "visualize/step_60/sample0.png").rename(folder / f'visualize/step_60/"{HOSTILE}.png')
    command("report", folder)
    page = in_browser(folder / "report.html")
    assert page["title"] == f"{HOSTILE}/version_0"
    assert page["captions"][:4] == ["worst_1_sample100", "worst_2_sample50", "worst_3_sample3", f'"{HOSTILE}']
    assert page["widths"] == [20] * 11
    assert len(page["lines"]) == 4 and min(page["lines"]) > 100
    assert (page["active"], page["overflow"]) == (0, 0)
    for words in (
        "finished",
        "best, at step 20",
        "0.2500",
        f"dev/{HOSTILE}",
        "<script>",
        "forward",
        "momentum",
    ):
        assert words in page["text"]


def test_a_run_that_failed_or_was_killed_has_a_report(project):
    add_parts("""
        class Crash:
            def after_step(self, trainer):
                if trainer.step == 25:
                    shutil.copytree(trainer.folder, "killed/version_0")
                    raise ValueError("<boom>")

        import shutil
    """)
    with pytest.raises(ValueError, match="boom"):
        train("hooks=[Crash]")
    assert "ValueError: &lt;boom&gt;" in (RUN / "report.html").read_text()
    with Path("killed/version_0/metrics.jsonl").open("a") as rows:
        rows.write('{"step": 30, "spl')
    page = Path(command("report", "killed", "-o", "page.html").stdout.strip()).read_text()
    assert all(words in page for words in (">killed<", "best, at step 20", "backward"))
    assert "name the run itself" in command("report", "workspace/points/version_0/model", status=2).stderr


def test_a_long_curve_keeps_its_spike():
    curve = [(step, 100.0 if step == 54_321 else 1.0) for step in range(100_000)]
    assert len(points := thin_curve(curve)) <= MAX_POINTS + 2 and [54_321, 100] in points.tolist()


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=5))
def test_any_values_can_be_charted(values):
    drawn = line_chart("loss", {"train": list(enumerate(values))}, {"train": "red"}, len(values), None)
    assert drawn.count("<circle") == len(values) and "nan" not in drawn and "inf" not in drawn
