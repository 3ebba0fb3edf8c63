"""Calls `hydra.callbacks` around the real work. `compose` keeps Hydra from calling them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from evenstep.config.hydra_runtime import Callbacks
from evenstep.config.instantiate import config_errors
from evenstep.config.job import Job, Outcome


def with_job_callbacks(job: Job, work: Callable[[], Outcome]) -> Outcome:
    if not job.hydra.get("callbacks"):
        return work()
    is_alone = job.hydra["mode"] != "MULTIRUN"
    with job.in_workdir():
        callbacks = _callbacks(job)
        if is_alone:
            callbacks.start("run")
        callbacks.start("job", task_function=work)
    outcome = Outcome("failed", error="the run raised an error")
    try:
        outcome = work()
        return outcome
    finally:
        error = "the run was interrupted" if outcome.status == "interrupted" else outcome.error
        with job.in_workdir():
            callbacks.end(
                "job", job_return=(result := callbacks.job_return(outcome.objective, error))
            )
            if is_alone:
                callbacks.end("run", job_return=result)


@contextmanager
def sweep_callbacks(sample: Job) -> Iterator[None]:
    if not sample.hydra.get("callbacks"):
        yield
        return
    with sample.in_workdir():
        (callbacks := _callbacks(sample)).start("multirun")
    yield
    with sample.in_workdir():
        callbacks.end("multirun")


def _callbacks(job: Job) -> Callbacks:
    with config_errors("hydra.callbacks"):
        return Callbacks(job.whole_config())
