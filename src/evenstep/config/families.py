"""Finds the jobs of a sweep that differ only in keys which act through the plan."""

import hashlib
import json
from collections import defaultdict
from dataclasses import replace

from evenstep.config import identity
from evenstep.config.job import Job
from evenstep.config.settings import read_settings
from evenstep.config.trees import Config, flatten
from evenstep.names import is_under

PLAN_KEYS = ("schedule.length", "lr")


def in_families(jobs: list[Job]) -> list[Job]:
    """Each with its `family`, and after those of its members that are shorter."""
    families = defaultdict(list)
    for job in jobs:
        families[_digest(job, PLAN_KEYS)].append(job)
    ordered = []
    for family in families.values():
        family.sort(key=lambda job: read_settings(job).rough_plan().total_steps)
        members = list(map(_member, family)) if len(family) > 1 else []
        ordered += [replace(job, family=members) for job in family]
    return ordered


def _member(job: Job) -> Config:
    length, curve = job.config["schedule"]["length"], job.config["lr"]
    return {"folder": job.folder, "digest": _digest(job), "length": length, "lr": curve}


def _digest(job: Job, but: tuple[str, ...] = ()) -> str:
    """Of the resolved config, so that a key which repeats the length sets two jobs apart."""
    ignored = (*identity.NOT_IN_A_JOB, *but)
    values = {key: v for key, v in flatten(job.config).items() if not is_under(key, ignored)}
    values |= {"keep_every": job.config["checkpoint"].get("keep_every"), "env": job.env}
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]
