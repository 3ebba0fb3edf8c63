"""`evenstep average`."""

import argparse
import shlex
from contextlib import ExitStack, closing
from pathlib import Path

from evenstep.commands.command import Command
from evenstep.errors import UserError, require_at_least


def average(options: argparse.Namespace, arguments: list[str]) -> int:
    from evenstep.checkpoints.files import Checkpoints, read_checkpoint
    from evenstep.checkpoints.weight_files import is_average, write_average
    from evenstep.config.experiment import build_experiment
    from evenstep.config.factory import Factory
    from evenstep.config.request import read_request
    from evenstep.config.saved import SavedRun
    from evenstep.distributed.ranks import Ranks, pick_device
    from evenstep.modules.roots import by_checkpoint_key
    from evenstep.storage import writing_output
    from evenstep.tools import average as tool
    from evenstep.tracking.run_folder import command

    require_at_least("--last", options.last, 1)
    require_at_least("--steps", options.steps or 0, 0)
    out = Path(options.out).expanduser().absolute()
    if not out.parent.is_dir() or (out.exists() and not is_average(out)):
        raise UserError(f"--out {options.out} must be a new file, in a folder that exists.")
    overrides = [word for word in options.sources if "=" in word and not Path(word).exists()]
    sources = tool.find_sources([s for s in options.sources if s not in overrides], options.last)
    runs = [SavedRun.open(options.run)] if options.run else []
    runs += {source.run.folder.path: source.run for source in sources if source.run}.values()

    with ExitStack() as stack:
        experiment = None
        if runs:
            job = runs[0].same_run(read_request(overrides + arguments))[0]
            stack.enter_context(job.in_workdir())
            tool.check_same_holdout(runs)
            device = pick_device("cpu" if job.config["launch"]["device"] == "cpu" else "auto")
            factory = stack.enter_context(closing(Factory(job, Ranks(device=device))))
            stack.enter_context(factory.torch_switches())
            experiment = build_experiment(factory)
        modules = by_checkpoint_key(experiment.modes.roots) if experiment else {}
        weights = tool.mean_weights(sources, modules)
        if tool.has_statistics(weights) and options.steps != 0:
            if experiment is None:
                raise UserError(
                    "the model has BatchNorm, whose statistics must be taken anew from data.\nName "
                    "a run of that model with --run RUN, or keep their mean with --steps 0."
                )
            saved = read_checkpoint(Checkpoints(runs[0].folder.path).named("last"), verify=False)
            records = tool.renew_statistics(experiment, weights, saved, options.steps)
            print(f"BatchNorm's statistics are taken anew from {records:,} training records.")
    with writing_output(out):
        write_average(out, weights, [source.path for source in sources])
    print(f"The average of {len(sources)} checkpoints is in {options.out}")
    if runs:
        scoring = command("eval", runs[0].folder)
        print(f"To score it: {scoring} --checkpoint {shlex.quote(options.out)}")
    return 0


COMMAND = Command(
    average,
    "SOURCE... --out FILE [overrides]",
    "Average checkpoints: a run's last ones, or a soup of several runs.",
    {
        "sources": {"metavar": "SOURCE", "nargs": "+", "help": "a run, or a checkpoint's file"},
        "--out": {"metavar": "FILE", "required": True, "help": "such as average.pt"},
        "--last": {"type": int, "default": 1, "metavar": "N", "help": "so many of each run (1)"},
        "--steps": {
            "type": int,
            "help": "batches for BatchNorm's statistics (one pass); 0 keeps their mean",
        },
        "--run": {"help": "whose data gives those statistics (default: the first source's)"},
    },
)
