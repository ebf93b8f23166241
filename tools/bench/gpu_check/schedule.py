"""Sharing the time among the jobs, so that one that hangs or is slow costs the others little."""

import threading
import time
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from .results import FAILED, Results, Row

# A job may run for as long as if it had this many times its weight. Most end early, and pass their time on.
SLACK = 2


@dataclass(frozen=True)
class Job:
    check: str
    # A guess at its seconds. Only the proportions count.
    weight: float
    # Takes the deadline, in `time.monotonic`'s terms, and gives the rows as they come.
    run: Callable[[float], Iterable[Row]]


@dataclass(frozen=True)
class Stage:
    jobs: list[Job]
    # How many run at once. What is timed runs alone.
    lanes: int = 1

    def weight(self) -> float:
        weights = [job.weight for job in self.jobs]
        return max([sum(weights) / self.lanes, *weights])


def allowance(seconds_left: float, weight: float, later_weight: float) -> float:
    return seconds_left * SLACK * weight / (SLACK * weight + later_weight)


def run_stages(stages: list[Stage], deadline: float, results: Results, stopping: threading.Event) -> None:
    stages = [stage for stage in stages if stage.jobs]
    for index, stage in enumerate(stages):
        later_weight = sum(later.weight() for later in stages[index + 1 :])
        with ThreadPoolExecutor(stage.lanes) as lanes:
            for place, job in enumerate(stage.jobs):
                waiting = sum(later.weight for later in stage.jobs[place + 1 :]) / stage.lanes
                lanes.submit(run_job, job, waiting + later_weight, deadline, results, stopping)


def run_job(job: Job, later_weight: float, deadline: float, results: Results, stopping: threading.Event) -> None:
    now = time.monotonic()
    if stopping.is_set() or now >= deadline:
        return results.add(Row(job.check, FAILED, "it was not started, since the command had to end"))
    try:
        for row in job.run(now + allowance(deadline - now, job.weight, later_weight)):
            results.add(row)
    # The machine's time is dear, so not even a fault in this tool may cost the other rows.
    except Exception as error:
        results.add(Row(job.check, FAILED, f"gpu-check itself failed: {error!r}"))
        results.note("log.txt", job.check, traceback.format_exc())
