"""A sweeper plugin that launches the seeds 0 and 1."""

from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper


class TwoSeeds(Sweeper):
    def setup(self, *, hydra_context, task_function, config):
        self.launcher = Plugins.instance().instantiate_launcher(
            hydra_context=hydra_context, task_function=task_function, config=config
        )

    def sweep(self, arguments):
        return self.launcher.launch([[*arguments, f"seed={n}"] for n in (0, 1)], initial_job_idx=0)


ConfigStore.instance().store(
    "two_seeds", {"_target_": f"{__name__}.TwoSeeds"}, "hydra/sweeper", provider="toy"
)
