"""A study's folder. Each file appears whole or not at all, so a kill loses only runs in flight."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock, Timeout

from headway.lab.errors import LabError
from headway.lab.files import writing_whole
from headway.lab.study.plan import Plan
from headway.lab.train.records import Run, RunSpec, are_close

FORMAT = 1
OUTPUTS = ("runs", "in-flight", "results.json", "report.html", "curves.png")


class Store:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        self._plan_path = self.folder / "study.json"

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

    def read_plan(self) -> Plan | None:
        if not self._plan_path.is_file():
            return None
        remedy = "restore it, or use another folder"
        saved = _read(self._plan_path, dict, remedy)
        if saved.get("format") != FORMAT:
            raise LabError(
                f"{self.folder} has study format {saved.get('format')!r}, "
                f"but this version of headway reads format {FORMAT}"
            )
        return _read(self._plan_path, Plan, remedy)

    def has_room_for(self, plan: Plan) -> bool:
        """Whether it holds no other study, leaving aside the threads that a resumed one keeps."""
        saved = self.read_plan()
        return not saved or not _difference(replace(saved, threads=plan.threads), plan)

    def claim(self, plan: Plan) -> None:
        """Start this plan in the folder, or check that it is the one already there."""
        if saved := self.read_plan():
            if difference := _difference(saved, plan):
                raise LabError(
                    f"{self.folder} holds another study: {difference}; use another folder"
                )
        elif taken := [name for name in OUTPUTS if (self.folder / name).exists()]:
            raise LabError(f"{self.folder} is no study's, yet has a {taken[0]}; use another folder")
        else:
            self.write_json("study.json", {"format": FORMAT, **asdict(plan)})
        (self.folder / "in-flight").mkdir(exist_ok=True)

    def read_run(self, plan: Plan, spec: RunSpec) -> Run | None:
        path = self.folder / _run_name(plan, spec)
        if not path.exists():
            return None
        remedy = "delete it to redo that run"
        run = _read(path, Run, remedy)
        lengths = {len(run.steps), len(run.seconds), *map(len, run.curves.values())}
        if run.spec != spec or len(lengths) > 1 or f"validation/{plan.objective}" not in run.curves:
            raise LabError(f"{path} is not the run that belongs there; {remedy}")
        return run

    def write_run(self, plan: Plan, run: Run) -> None:
        self.write(_run_name(plan, run.spec), msgspec.json.encode(run))
        snapshot = self.snapshot_path(plan, run.spec)
        for path in snapshot.parent.glob(f"*{snapshot.name}*"):
            path.unlink()

    def snapshot_path(self, plan: Plan, spec: RunSpec) -> Path:
        return self.folder.absolute() / "in-flight" / f"{Path(_run_name(plan, spec)).stem}.pt"

    def write_json(self, name: str, content: Any) -> None:
        self.write(name, msgspec.json.format(msgspec.json.encode(content), indent=1))

    def write(self, name: str, content: bytes) -> None:
        with writing_whole(self.folder / name) as file:
            file.write(content)


def _run_name(plan: Plan, spec: RunSpec) -> str:
    place = plan.optimizers.index(spec.contender)  # a name could be any text
    return f"runs/{spec.phase}-{place}-trial{spec.index}-seed{spec.seed}-steps{spec.steps}.json"


def _read[T](path: Path, kind: type[T], remedy: str) -> T:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except msgspec.DecodeError as error:
        raise LabError(f"{path} is damaged ({error}); {remedy}") from None


def _difference(saved: Plan, asked: Plan) -> str | None:
    old, new = _facts(saved), _facts(asked)
    for name in old | new:
        was, now = old.get(name), new.get(name)
        if not (are_close(was, now) if type(was) is float and type(now) is float else was == now):
            return f"{name} was {json.dumps(was)} and is now {json.dumps(now)}"
    return None


def _facts(plan: Plan) -> dict[str, Any]:
    facts = {name: x for name, x in vars(plan).items() if name not in ("fingerprint", "entries")}
    facts |= {f"the workload's {name}": x for name, x in plan.fingerprint.items()}
    for entry in plan.entries:
        facts |= {f"{entry.name}'s trial {i}": line for i, line in enumerate(entry.sources)}
    return facts
