import logging

import pytest


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LABRIG_CACHE", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, "labrig")
