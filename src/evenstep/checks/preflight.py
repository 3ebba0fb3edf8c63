"""Checks that need the data or the model, made before the first step."""

from contextlib import suppress
from itertools import zip_longest
from typing import Any, cast

import torch
from torch import nn

from evenstep.attributes import find_inside
from evenstep.checks.combinations import check_combinations
from evenstep.checks.sharding import check_can_shard
from evenstep.clock import Plateau
from evenstep.config.experiment import Experiment
from evenstep.config.instantiate import target_of
from evenstep.config.trial import Trial, trial_forward
from evenstep.distributed.batch_norm import batch_norms
from evenstep.errors import SharedError, UserError
from evenstep.interfaces import class_name, original, overrides
from evenstep.modules.first_weights import is_on_meta
from evenstep.modules.roots import sparse_embeddings
from evenstep.refusals import refuse
from evenstep.serialization import without_numpy
from evenstep.sources.advice import listed
from evenstep.sources.kinds import unwrapped
from evenstep.sources.splits import checked_against
from evenstep.sources.text.token_files import TokenFiles
from evenstep.training import Callback
from evenstep.training.gpu import BATCH_NORMS
from evenstep.training.held_metrics import metrics_in
from evenstep.training.optimization import needs_closure
from evenstep.training.optimizer_specs import check_phases
from evenstep.training.task import can_evaluate, has_batch_loss, module_of, phases_of


def preflight(experiment: Experiment) -> None:
    """What one process can check alone. `evenstep plan` runs it too."""
    experiment.lr_curve(1)
    check_combinations(experiment.settings, list(experiment.modes.roots.values()))
    _check_optimizers(experiment)
    _check_scoring(experiment)
    _check_modules(experiment)
    _check_vocabulary(experiment)
    _check_task_weights(experiment)
    _check_mixing(experiment)
    _check_skip_steps(experiment)
    _check_sync_batchnorm(experiment)
    check_can_shard(experiment.modes.roots, experiment.blocks, experiment.factory)
    _check_batch_norm_on_one_record(experiment)


def check_ranks_agree(experiment: Experiment) -> None:
    ranks, probe = experiment.factory.ranks, None
    if ranks.world_size == 1:
        return
    with ranks.share_errors():
        probe = experiment.pipeline.loader.probe()
    first, *others = ranks.all_gather([probe, experiment.pipeline.fingerprint])
    if any(other != first for other in others):
        raise SharedError(
            "the ranks do not see the same records in the same order.\nThe dataset and the "
            "sampler must not split or seed themselves by rank: evenstep slices for them."
        )


def _check_optimizers(experiment: Experiment) -> None:
    grouping = experiment.grouping
    trained = {
        grouping.owners[p]: n[0] for p, n in reversed(grouping.names.items()) if p.requires_grad
    }
    check_phases(phases_of(experiment.task), grouping.specs, trained)
    for spec in grouping.specs.values():
        is_alone = len(grouping.specs) == 1 or phases_of(experiment.task)
        if needs_closure(target_of(spec.node, spec.key)) and not is_alone:
            raise UserError(
                f"{spec.key} needs a closure, and so cannot share a loss with other optimizers.\n"
                "Give the task a phase for each."
            )


def _check_scoring(experiment: Experiment) -> None:
    if isinstance(experiment.lr_curve, Plateau):
        if not experiment.validations:
            raise UserError(
                "lr=plateau follows the validation scores, and this run has none.\n"
                "Set dataset.val_fraction=0.1, or use another lr."
            )
        experiment.lr_curve.follow([], experiment.best.mode)
    if experiment.settings.test_at_end:
        if (test := experiment.factory.test_set()) is None or not can_evaluate(experiment.task):
            raise UserError("test_at_end=true needs a dataset.test, and a task with evaluate.")
        checked_against(experiment.splits.train, "test", test)


def _check_modules(experiment: Experiment) -> None:
    factory = experiment.factory
    for prefix, module in experiment.modes.roots.items():
        state, name = module.state_dict(), prefix or "model"
        without_numpy({name: state})
        try:
            module.load_state_dict(state)
        except RuntimeError as error:
            raise UserError(
                f"the {name} cannot load its own state_dict, so the run could not resume: {error}"
            ) from error
        on_gpus = factory.world_size > 1 and factory.ranks.device.type == "cuda"
        if on_gpus and sparse_embeddings(module):
            raise UserError(
                f"the {name} has an embedding with sparse=True, and NCCL cannot all-reduce sparse "
                "gradients.\nSet sparse=False, or launch.nproc=1."
            )


def _check_vocabulary(experiment: Experiment) -> None:
    splits, model = experiment.splits, experiment.model
    with suppress(AttributeError, NotImplementedError):  # only transformers' models say theirs
        size = cast(Any, model).get_input_embeddings().num_embeddings
        for dataset in (splits.train, *splits.validated.values()):
            files = getattr(unwrapped(dataset)[0], "cache", None)
            if isinstance(files, TokenFiles) and files.largest >= size:
                raise UserError(
                    f"{listed(files.paths)} has tokens up to {files.largest:,}, and the model's "
                    f"vocabulary has {size:,}.\nSet '++model.config.vocab_size="
                    "${data:vocabulary_size}', or use the model that they were made for."
                )


def _check_task_weights(experiment: Experiment) -> None:
    task = experiment.task
    if module_of(task) is not None or overrides(task, Callback, "state_dict"):
        return
    metrics = list(metrics_in(original(task)).values())
    held = find_inside(original(task), lambda each: isinstance(each, nn.Module | torch.Tensor))
    for name, each in held.items():
        tensors = each.parameters() if isinstance(each, nn.Module) else [each]
        if any(t.requires_grad for t in tensors) and not any(each is m for m in metrics):
            refuse(
                "task_weights",
                f"{class_name(task)}'s {name} requires a gradient, but would be neither trained "
                "nor saved.\nTo train it, make the task a subclass of nn.Module, with "
                "super().__init__() first. If it is fixed, as a teacher is, call "
                "requires_grad_(False) on it.",
            )


def _check_skip_steps(experiment: Experiment) -> None:
    total = experiment.plan.total_steps
    for first, _ in experiment.settings.skip_steps:
        if first > total:
            raise UserError(f"skip_steps has step {first:,}, but the run has {total:,}. Remove it.")


def _check_mixing(experiment: Experiment) -> None:
    task = experiment.task
    mixes = experiment.pipeline.feed.augment.mixes_records or (
        task.mixes_records and not has_batch_loss(task)
    )
    if mixes and experiment.factory.world_size > 1 and experiment.settings.micro_batch_size is None:
        share = -(-experiment.settings.batch_size // experiment.factory.world_size)
        refuse(
            "ranks",
            "records are mixed or mined within a micro-batch, so the run would depend on the "
            f"number of ranks.\nFix its size, as in micro_batch_size={share}. A loss that "
            "compares records can see the whole batch, as encode and batch_loss.",
        )


def _check_sync_batchnorm(experiment: Experiment) -> None:
    if not experiment.settings.syncs_batchnorm or experiment.factory.world_size == 1:
        return
    for root in experiment.modes.roots.values():
        for name, layer in batch_norms(root).items():
            if isinstance(layer, torch.jit.ScriptModule) and layer.training:
                raise UserError(
                    f"{name} is TorchScript, so its statistics cannot be taken over the whole "
                    "batch.\nUse the plain module, or set micro_batch_size."
                )


def _check_batch_norm_on_one_record(experiment: Experiment) -> None:
    """BatchNorm cannot train on one value a channel. Only a trial shows if it would get one."""
    factory, pipeline, ruler = experiment.factory, experiment.pipeline, experiment.plan.ruler
    slicing = pipeline.stream.slicing
    sizes = [n for batch in ruler.batch_sizes for rank in slicing.sizes(batch) for n in rank]
    if experiment.settings.syncs_batchnorm:
        passes = (zip_longest(*slicing.sizes(batch), fillvalue=0) for batch in ruler.batch_sizes)
        sizes = [sum(together) for of_step in passes for together in of_step]
    if 1 not in sizes or not any(isinstance(m, BATCH_NORMS) for m in experiment.model.modules()):
        return
    if is_on_meta(experiment.model):
        return
    trial = Trial.copying(factory, experiment.model, experiment.task, "a micro-batch of one record")
    try:
        trial_forward(trial, pipeline, 1, sets_modes=True)
    except ValueError as error:
        if "process group" in str(error):  # a collective, which a trial cannot run
            return
        if "more than 1 value" not in str(error):
            raise
        is_short = all(1 not in rank for rank in slicing.sizes(ruler.batch_size))
        fix = "Use schedule.last_batch=carry or drop." if is_short else "Change either of them."
        cause = "schedule.last_batch=short" if is_short else "batch_size with micro_batch_size"
        raise UserError(
            f"{cause} leaves a micro-batch of one record on {slicing.world_size} rank(s), which "
            f"the model's BatchNorm cannot train on.\n{fix}"
        ) from error
