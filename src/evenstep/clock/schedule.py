"""The `schedule` group: what an epoch is, and when to validate, save, log and stop."""

from dataclasses import dataclass
from typing import Literal

from evenstep.clock.durations import DurationText, parse_duration, wall_seconds
from evenstep.clock.plan import Event, Plan, in_records, make_event
from evenstep.clock.ramp import RampStage, with_ramp
from evenstep.clock.ruler import LastBatch, Ruler
from evenstep.errors import UserError, require_at_least, require_at_most

# Positions are 64-bit integers, with room left for the samplers' arithmetic.
MOST_RECORDS = 2**60


@dataclass(frozen=True)
class Schedule:
    """The length of a run and its intervals, as durations such as `3epochs` or `500batches`.

    Args:
        kind: What an epoch is: the dataset's length, `records_per_epoch`, or undefined.
        length: How long to train.
        validate_every: The interval between validations, or `never`.
        checkpoint_every: The interval between checkpoints, or `never`. May be wall time.
        log_every: The interval between logs of training metrics, or `never`.
        last_batch: An epoch's incomplete batch: `carry` fills it, `short` keeps it, `drop` skips.
        records_per_epoch: The length of an epoch over all ranks. Only for `by_records`.
        validate_first: Whether to validate before the first step too.
    """

    kind: Literal["by_dataset", "by_records", "by_batches"]
    length: DurationText
    validate_every: DurationText = "never"
    checkpoint_every: DurationText = "never"
    log_every: DurationText = "never"
    last_batch: LastBatch = "carry"
    records_per_epoch: int | None = None
    validate_first: bool = False

    def resolve(
        self,
        batch_size: int,
        dataset_size: int | None,
        tokens_per_record: int | None = None,
        ramp: list[RampStage] | None = None,
    ) -> Plan:
        """Converts the durations to steps. `dataset_size` is None if the dataset has no length."""
        require_at_least("batch_size", batch_size, 1)
        require_at_most("batch_size", batch_size, 10_000_000)
        ruler = Ruler(
            batch_size, self._epoch_length(dataset_size), self.last_batch, tokens_per_record
        )
        ruler = with_ramp(ruler, ramp) if ramp else ruler
        if ruler.trained_per_epoch == 0:
            raise UserError(
                f"schedule.last_batch=drop would drop everything: an epoch has "
                f"{ruler.records_per_epoch} records, fewer than batch_size={batch_size}.\n"
                "Lower batch_size, lengthen the epoch, or use schedule.last_batch=carry."
            )
        total_steps = self._total_steps(ruler)
        seconds = wall_seconds("schedule.checkpoint_every", self.checkpoint_every)

        def event(name: str) -> Event:
            text = "never" if seconds and name == "checkpoint_every" else getattr(self, name)
            every = None if text == "never" else parse_duration(f"schedule.{name}", text)
            return make_event(every, ruler, total_steps)

        events = event("validate_every"), event("checkpoint_every"), event("log_every")
        return Plan(ruler, total_steps, *events, seconds, self.validate_first)

    def _epoch_length(self, dataset_size: int | None) -> int | None:
        if self.kind == "by_records":
            if self.records_per_epoch is None:
                raise UserError("schedule=by_records needs schedule.records_per_epoch=N.")
            require_at_least("schedule.records_per_epoch", self.records_per_epoch, 1)
            return self.records_per_epoch
        if self.records_per_epoch is not None:
            raise UserError(
                f"schedule.records_per_epoch has no meaning under schedule={self.kind}.\n"
                "Add schedule=by_records."
            )
        if self.kind == "by_dataset" and dataset_size is None:
            raise UserError(
                "schedule=by_dataset needs the training set's length, and this one has none.\n"
                "Use schedule=by_records schedule.records_per_epoch=N, or schedule=by_batches."
            )
        return dataset_size if self.kind == "by_dataset" else None

    def _total_steps(self, ruler: Ruler) -> int:
        length = parse_duration("schedule.length", self.length)
        if length.unit == "%":
            raise UserError(
                f"{length}, but % is a share of the run's length itself.\n"
                "Write it in epochs, batches or records."
            )
        records = in_records(length, ruler)
        steps = int(length.amount) if records is None else ruler.step_reaching(records)
        if ruler.positions(steps).stop > MOST_RECORDS:
            raise UserError(f"{length} is past the limit of 2^60 records. Shorten it.")
        return steps
