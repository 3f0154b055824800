"""A study's folder. Each file appears whole or not at all, so a kill loses only runs in flight."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock, Timeout

from headway.lab.errors import LabError
from headway.lab.files import read_json, writing_whole
from headway.lab.study import format1, growth
from headway.lab.study.plan import FORMAT, Conclusion, Entry, Plan
from headway.lab.train.records import REDO, Run, RunSpec, check_run

_REPORTS = "results.json", "runs.csv", "report.html", "curves.png"  # in the order of writing
OUTPUTS = "runs", "in-flight", *_REPORTS

_RESTORE = "restore it, or use another folder"


@dataclass(frozen=True)
class Saved:
    """What `study.json` holds."""

    format: int
    plan: Plan  # the latest that was begun
    entries: list[Entry]  # every contender that has runs here, or may have
    conclusion: Conclusion | None  # the latest that was reached

    def obstacle_to(self, plan: Plan) -> str | None:
        concluded = self.conclusion
        conflict = growth.conflict(self.plan, self.entries, plan)
        return conflict or (growth.shrinkage(concluded.plan, plan) if concluded else None)

    def has_concluded(self, plan: Plan) -> bool:
        concluded = self.conclusion
        return bool(
            concluded and growth.is_unchanged(concluded.plan, plan) and not self.obstacle_to(plan)
        )


class Store:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        self._path = self.folder / "study.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder against other processes. The system lets go if this one dies."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.folder / ".lock").acquire(blocking=False)
        except Timeout:
            raise LabError(f"another study is running in {self.folder}") from None
        except OSError as error:
            raise LabError(
                f"cannot use {self.folder} as a study folder: {error.strerror}"
            ) from None
        with lock:
            yield

    def read(self) -> Saved | None:
        """The study that is here to be resumed or grown."""
        if (found := self._format()) == 1:
            raise LabError(
                f"{self.folder} holds a study in format 1, whose protocol is retired; "
                "open it with `headway report`, or use another folder"
            )
        return read_json(self._path, Saved, _RESTORE) if found else None

    def load(self) -> tuple[Conclusion, list[Run]]:
        """The latest conclusion, in any format, and the runs that it rests on."""
        if self._format() == 1:
            return format1.load(self.folder)
        if not (saved := self.read()):
            raise LabError(f"{self.folder} holds no study")
        conclusion = saved.conclusion
        runs = [self._read_run(saved.plan, name) for name in conclusion.runs] if conclusion else []
        if not conclusion or not all(runs):
            raise LabError(
                f"the study in {self.folder} is unfinished; run its command again to resume"
            )
        return conclusion, list(filter(None, runs))

    def has_all(self, saved: Saved) -> bool:
        """Whether its conclusion's runs and outputs are all here, and the outputs are the newer."""
        runs = [f"runs/{name}.json" for name in saved.conclusion.runs] if saved.conclusion else []
        if not all((self.folder / name).exists() for name in (*_REPORTS, *runs)):
            return False
        return (self.folder / _REPORTS[-1]).stat().st_mtime >= self._path.stat().st_mtime

    def claim(self, plan: Plan) -> Saved:
        """Start this plan in the folder, or check that the study there can grow into it."""
        if saved := self.read():
            if obstacle := saved.obstacle_to(plan):
                raise LabError(f"{self.folder} holds another study: {obstacle}; use another folder")
        elif taken := [name for name in OUTPUTS if (self.folder / name).exists()]:
            raise LabError(f"{self.folder} is no study's, yet has a {taken[0]}; use another folder")
        saved = saved or Saved(FORMAT, plan, [], None)
        entries = {entry.name: entry for entry in (*saved.entries, *plan.entries)}
        if (claimed := replace(saved, plan=plan, entries=list(entries.values()))) != saved:
            self.write_json("study.json", claimed)
        with suppress(OSError):  # runs can do without saving themselves part-way
            (self.folder / "in-flight").mkdir(exist_ok=True)
        return claimed

    def conclude(self, saved: Saved, conclusion: Conclusion) -> None:
        self.write_json("study.json", replace(saved, conclusion=conclusion))

    def find(self, plan: Plan, spec: RunSpec) -> Run | None:
        return self._read_run(plan, run_name(spec))

    def write_run(self, run: Run) -> None:
        self.write(f"runs/{run_name(run.spec)}.json", msgspec.json.encode(run))
        snapshot = self.snapshot_path(run.spec)
        for path in snapshot.parent.glob(f"*{snapshot.name}*"):  # with any half-written one
            path.unlink()

    def snapshot_path(self, spec: RunSpec) -> Path:
        return self.folder.absolute() / "in-flight" / f"{run_name(spec)}-{_digest(spec.point)}.pt"

    def write_json(self, name: str, content: Any) -> None:
        self.write(name, msgspec.json.format(msgspec.json.encode(content), indent=1))

    def write(self, name: str, content: bytes) -> None:
        try:
            with writing_whole(self.folder / name) as file:
                file.write(content)
        except OSError as error:
            raise LabError(f"cannot write {self.folder / name}: {error.strerror}") from None

    def _format(self) -> int | None:
        if not self._path.is_file():
            return None
        found: int = read_json(self._path, dict, _RESTORE).get("format", 0)
        if found not in (1, FORMAT):
            raise LabError(
                f"{self.folder} has study format {found!r}, "
                f"but this version of headway reads formats 1 and {FORMAT}"
            )
        return found

    def _read_run(self, plan: Plan, name: str) -> Run | None:
        if not (path := self.folder / "runs" / f"{name}.json").exists():
            return None
        run = read_json(path, Run, REDO)
        check_run(run, path, run_name(run.spec) == name, plan.objective, plan.judged_on)
        return run


def run_name(spec: RunSpec) -> str:
    """A search's trial goes by its place there, so that it can be found before it is proposed."""
    label = re.sub(r"[^a-z0-9]", "", spec.contender.lower())[:20]  # a name could be any text
    place = f"search-{spec.search}-trial{spec.index}" if spec.search else _digest(spec.point)
    return (
        f"{spec.phase}-{label}-{_digest(spec.contender)}-{place}-seed{spec.seed}-steps{spec.steps}"
    )


def _digest(value: str | dict[str, float]) -> str:
    plain = value if isinstance(value, str) else sorted((x, float(y)) for x, y in value.items())
    return hashlib.sha256(repr(plain).encode()).hexdigest()[:10]
