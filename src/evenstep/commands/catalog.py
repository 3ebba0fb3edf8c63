"""Every command, in the order in which `--help` lists them."""

from evenstep.commands import (
    check,
    diff,
    evaluate,
    export,
    fork,
    import_config,
    new,
    plan,
    predict,
    profile,
    replay,
    report,
    resume,
    show,
    train,
    upgrade,
)

COMMANDS = {
    "train": train.COMMAND,
    "plan": plan.COMMAND,
    "resume": resume.COMMAND,
    "fork": fork.COMMAND,
    "eval": evaluate.COMMAND,
    "predict": predict.COMMAND,
    "export": export.COMMAND,
    "show": show.COMMAND,
    "replay": replay.COMMAND,
    "diff": diff.COMMAND,
    "check": check.COMMAND,
    "profile": profile.COMMAND,
    "report": report.COMMAND,
    "import": import_config.COMMAND,
    "new": new.COMMAND,
    "upgrade": upgrade.COMMAND,
}
