"""The training loop."""

from evenstep.tracking.run_folder import Status
from evenstep.training.run import Run


def train(run: Run) -> Status:
    """Trains from `run.step` until the plan ends, patience runs out, or somebody says stop."""
    plan, learner, batches, best, stop = run.plan, run.learner, run.batches, run.best, run.stop
    if run.step == 0 and plan.validates_first and run.validation is not None:
        run.tracker.log(0, run.validation.score(learner.scored_models()))

    batches.start(run.step)
    for step in plan.steps(run.step):
        if best.out_of_patience:
            break
        records = len(plan.ruler.positions(step))
        learner.update(step, batches, batches.count(records), records, run.curve(step))
        run.step = step
        run.tracker.advance(step)

        scores = run.validate() if plan.validation.fires_at(step) else {}
        improved = bool(scores) and best.consider(step, scores)
        ends = step == plan.total_steps or best.out_of_patience
        if ends or plan.log.fires_at(step):
            run.tracker.log(step, run.training_metrics() | scores)
        elif scores:
            run.tracker.log(step, scores)

        stop.vote(step, now=bool(scores))
        is_due = ends or stop.agreed or stop.save_is_due or plan.checkpoint.fires_at(step)
        if improved or is_due:
            run.save(as_best=improved, as_last=is_due)
        if stop.agreed and not ends:
            return "interrupted"
    return "finished"
