"""Lets the protocol be written as plain functions, whose runs still happen side by side.

Such a function is a generator. It yields the runs that it needs, and is sent their records.
"""

from collections.abc import Callable, Generator, Mapping
from itertools import islice

from headway.lab.train.records import Run, RunSpec

type Rounds[T] = Generator[list[RunSpec], list[Run], T]


def drive[T](task: Rounds[T], run_all: Callable[[list[RunSpec]], list[Run]]) -> T:
    try:
        specs = next(task)
        while True:
            specs = task.send(run_all(specs))
    except StopIteration as finished:
        result: T = finished.value
        return result


def together[Key, T](tasks: Mapping[Key, Rounds[T]]) -> Rounds[dict[Key, T]]:
    """Each round holds the next runs of every task that has not finished."""
    results: dict[Key, T] = {}
    answers: Mapping[Key, list[Run] | None] = dict.fromkeys(tasks)
    while True:
        wanted = {}
        for key, answer in answers.items():
            try:
                wanted[key] = next(tasks[key]) if answer is None else tasks[key].send(answer)
            except StopIteration as finished:
                results[key] = finished.value
        if not wanted:
            return {key: results[key] for key in tasks}
        runs = iter((yield [spec for specs in wanted.values() for spec in specs]))
        answers = {key: list(islice(runs, len(specs))) for key, specs in wanted.items()}
