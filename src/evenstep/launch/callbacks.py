"""Calls `hydra.callbacks` around the real work. `compose` keeps Hydra from calling them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from evenstep.config.hydra_runtime import Callbacks
from evenstep.config.instantiate import config_errors
from evenstep.config.job import Job, Outcome
from evenstep.tracking.output import RunLog, showing_logs


def with_job_callbacks(job: Job, work: Callable[[], Outcome]) -> Outcome:
    if not job.hydra.get("callbacks"):
        return work()
    is_alone = job.hydra["mode"] != "MULTIRUN"
    with _in_hydra_app(job):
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
        with _in_hydra_app(job):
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
    with _in_hydra_app(sample):
        (callbacks := _callbacks(sample)).start("multirun")
    yield
    with _in_hydra_app(sample):
        callbacks.end("multirun")


@contextmanager
def _in_hydra_app(job: Job) -> Iterator[None]:
    with job.in_workdir(), showing_logs(RunLog(), job.hydra["verbose"]):
        yield


def _callbacks(job: Job) -> Callbacks:
    with config_errors("hydra.callbacks"):
        return Callbacks(job.whole_config())
