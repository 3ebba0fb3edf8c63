"""The training loop."""

from evenstep.tracking.run_folder import Status
from evenstep.training.run import Run
from evenstep.training.validation import ValidationInterrupted


def train(run: Run) -> Status:
    """Trains from `run.step` until the plan's end, early stopping, or a request to stop."""
    plan, learner, batches = run.plan, run.learner, run.batches
    try:
        if run.step == 0 and plan.validates_first and (scores := run.validate()):
            run.tracker.log(0, scores)
        if run.validation_pending and not after_step(run):
            return "interrupted"

        batches.start(run.step)
        for step in plan.steps(run.step):
            if run.best.out_of_patience:
                break
            records = len(plan.ruler.positions(step))
            learner.update(step, batches, batches.count(records), records, run.lr_curve(step))
            run.step = step
            if step == 1:  # most optimizers have state only now
                run.check_state_is_loadable()
            if not after_step(run):
                return "interrupted"
    except ValidationInterrupted:  # the resume validates this step again
        run.save()
        return "interrupted"
    return "finished"


def after_step(run: Run) -> bool:
    """Validates, logs and saves as the plan says. Returns False if the run is interrupted here."""
    plan, step, best, stop = run.plan, run.step, run.best, run.stop
    run.watchdog.beat()
    run.tracker.advance(step)
    scores = run.validate() if run.validation_pending or plan.validation.fires_at(step) else {}
    improved = bool(scores) and run.is_new_best(scores)
    ends = step == plan.total_steps or best.out_of_patience
    if ends or plan.log.fires_at(step):
        run.tracker.log(step, run.training_metrics() | scores)
    elif scores:
        run.tracker.log(step, scores)

    stop.vote(step, now=bool(scores))
    is_due = ends or stop.agreed or stop.save_is_due or plan.checkpoint.fires_at(step)
    if improved or is_due:
        run.save(as_best=improved, as_last=is_due)
    return ends or not stop.agreed
