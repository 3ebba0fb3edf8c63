"""The training loop."""

from evenstep.tracking.run_folder import Status
from evenstep.training.run import Run
from evenstep.training.validation import ValidationInterrupted


def train(run: Run) -> Status:
    """Trains from `run.step` until the plan's end, early stopping, or a request to stop."""
    plan, learner, batches = run.plan, run.learner, run.batches
    try:
        run.start()
        if run.step == 0:
            run.tracker.log(0, run.validate() if plan.validates_first else {})
        run.ask_pruner(None)  # it may have been killed as it was being pruned
        if run.pruned:
            return "pruned"
        if run.validation_pending and not finish_step(run):
            return "pruned" if run.pruned else "interrupted"

        batches.start(run.step)
        for step in plan.steps(run.step):
            if run.ends_early:
                break
            run.before_step(step)
            records = len(plan.ruler.positions(step))
            learner.update(step, batches, batches.count(records), records, run.next_log)
            run.after_step(step)
            if not finish_step(run):
                return "pruned" if run.pruned else "interrupted"
    except ValidationInterrupted:  # the resume validates this step again
        run.save()
        return "interrupted"
    run.end()
    return "finished"


def finish_step(run: Run) -> bool:
    """Validates, logs and saves as the plan says. Returns False if the run is to stop here."""
    plan, step, stop = run.plan, run.step, run.stop
    validates = run.validation_pending or run.stopped or plan.validation.fires_at(step)
    scores = run.validate() if validates else {}
    improved = bool(scores) and run.take_scores(scores)
    ends = step == plan.total_steps or run.ends_early
    if scores and not ends:
        run.ask_pruner(scores)
    logs = ends or step == run.next_log
    run.tracker.log(step, run.training_metrics() | scores if logs else scores)

    # The next save raises the error of one that has failed in the background.
    stop.vote(step, now=bool(scores), save=run.saver.has_failed)
    stops = stop.agreed or run.pruned
    is_due = ends or stops or stop.save_is_due or plan.checkpoint.fires_at(step)
    if improved or is_due:
        run.save(as_best=improved, as_last=is_due)
    return ends or not stops
