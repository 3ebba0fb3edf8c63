"""What a rank does with its job."""

from collections.abc import Callable

from evenstep.config.job import Job, Outcome
from evenstep.distributed.ranks import Crashed, Ranks
from evenstep.runs.attempt import run_attempt
from evenstep.tools.predict import predict


def do_job(job: Job, ranks: Ranks, on_hang: Callable[[Exception], None]) -> Outcome:
    try:
        return run_attempt(job, ranks, on_hang) if job.predict is None else predict(job, ranks)
    except Crashed as error:
        error.raise_on_its_rank(ranks)
