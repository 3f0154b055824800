import pytest


@pytest.fixture(autouse=True)
def _scratch_folders(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture
def quick_reports(monkeypatch):
    """Drawing takes longer than a toy study's runs, so tests of other things go without."""
    monkeypatch.setattr("headway.lab.results.report.page", lambda *_: "")
    monkeypatch.setattr("headway.lab.results.report.headline_plot", lambda *_: b"")
