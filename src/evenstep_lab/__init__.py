"""Yours to edit: models, datasets, tasks and augmentations. `conf/` names them by `_target_`."""
