"""Finding runs with the conditions and the columns of `labrig compare`."""

import json
from datetime import datetime, timedelta

import pytest

from concern.errors import InputError
from experiment.reporting.dates import parse_period
from labrig import cli
from tests.support import train, write

NOW = datetime(2025, 3, 14, 9, 30)  # This is a Friday.


@pytest.fixture
def compare(project, capsys):
    runs = [
        ("ann", "gpu1", "abc123", "finished", "2025-03-01T12:00", 0.1, 0.5),
        ("bob", "gpu2", "def456", "failed", "2025-03-02T23:30", 0.001, 0.91234),
        ("ann", "laptop", None, "finished", datetime.now().isoformat(), "1e-3", None),
    ]
    for number, (user, host, commit, status, started, rate, score) in enumerate(runs):
        folder = f"workspace/a/version_{number}"
        started = datetime.fromisoformat(started).astimezone().isoformat()
        info = {"user": user, "host": host, "git_commit": commit, "status": status, "started": started}
        write(f"{folder}/run.json", json.dumps(info))
        write(
            f"{folder}/config.yaml", f"{{a: {{lr: {rate}, size: 1, on_gpu: {number == 0}}}, b: {{size: 2}}}}"
        )
        write(
            f"{folder}/metrics.jsonl", json.dumps({"step": 1, "epoch": 0, "split": "dev", "f1": score}) + "\n"
        )

    def output(*words):
        assert cli.run(["compare", "workspace", *words], None) == 0
        return capsys.readouterr().out

    return output


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--user ann", "02"),
        ("--user ann --user bob", "012"),
        ("--host gpu* --status failed,killed", "1"),
        ("--commit ABC", "0"),
        ("--since 2025-03-02", "12"),
        ("--until 2025-03-02", "01"),
        ("--after 2025-03-02", "2"),
        ("--before 2025-03-02", "0"),
        ("--date 2025-03", "01"),
        ("--since 2h", "2"),
        ("--where lr=1e-3", "12"),
        ("lr<0.01 user!=bob", "2"),
        ("dev/f1>=0.5", "01"),
        ("f1=0.9123", "1"),
        ("f1<=0.9123", "01"),
        ("f1>0.9123", ""),
        ("f1>0.91231", "1"),
        ("on_gpu=true b.size=2", "0"),
        ("--user nobody", ""),
    ],
)
def test_conditions_choose_the_runs(compare, words, expected):
    assert (
        "".join(run["run"][-1] for run in json.loads(compare(*words.split(), "--json"))["runs"]) == expected
    )


def test_columns_are_added_on_request(compare):
    heading, row = compare("--show", "date,user,commit,b.size", "--user", "bob").splitlines()
    assert heading.split() == ["run", "status", "step", "date", "user", "commit", "size", "dev/f1"]
    assert row.split()[3:] == ["2025-03-02", "23:30", "bob", "def456", "2", "0.9123"]
    assert [run["host"] for run in json.loads(compare("--show", "host", "--json"))["runs"]][-1] == "laptop"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--where usr=ann", "did you mean `user`"),
        ("--show colour", "no run has `colour`"),
        ("size=1", "may mean `a.size` or `b.size`"),
        ("--where lr", "write KEY=VALUE"),
        ("lr<__import__('os')", "compares numbers"),
        ("--status finshed", "did you mean `finished`"),
        ("--since 01/02/2025", "cannot read the date"),
    ],
)
def test_a_wrong_condition_is_explained(compare, words, message):
    with pytest.raises(InputError, match=message):
        compare(*words.split())


@pytest.mark.parametrize(
    ("text", "start", "hours"),
    [
        ("Yesterday", "2025-03-13", 24),
        ("monday", "2025-03-10", 24),
        ("last friday", "2025-03-07", 24),
        ("2 March", "2025-03-02", 24),
        ("Dec 24", "2024-12-24", 24),
        ("March 2, 2024", "2024-03-02", 24),
        ("february", "2025-02-01", 28 * 24),
        ("2024", "2024-01-01", 366 * 24),
        ("yesterday 18:00", "2025-03-13 18:00", 1 / 60),
        ("2025-01-02T03:04", "2025-01-02 03:04", 1 / 60),
        ("3d", "2025-03-11 09:30", 0),
        ("2 hours ago", "2025-03-14 07:30", 0),
        ("last week", "2025-03-07 09:30", 0),
    ],
)
def test_dates_are_read_as_people_type_them(text, start, hours):
    first_moment = datetime.fromisoformat(start)
    assert parse_period(text, NOW) == (first_moment, first_moment + timedelta(hours=hours))


def test_a_setting_that_a_run_leaves_out_has_its_default(project, capsys):
    for overrides in ([], ["train.accumulate=2"], ["structure.builder.model.dropout=0.5"]):
        train("train.epochs=1", "points.size=16", *overrides)

    def versions(condition):
        capsys.readouterr()
        assert cli.run(["compare", "workspace", "--where", condition, "--json"], None) == 0
        return "".join(sorted(run["run"][-1] for run in json.loads(capsys.readouterr().out)["runs"]))

    assert versions("accumulate=1") == "02"
    assert versions("accumulate!=1") == "1"
    assert versions("dropout<0.1") == "01"
    assert versions("norm=false") == "012"
