site_name: evenstep
use_directory_urls: false  # so that the pages open without a server
theme:
  name: readthedocs
  highlightjs: false  # it would come from the network
extra_css: [site.css]
markdown_extensions: [tables, fenced_code]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start: index.md
  - tutorial.md
  - Data: [files.md, tables.md, text.md, data.md, samplers.md, loaders.md, stores.md]
  - Your code: [own-code.md, extending.md, models.md, library.md]
  - Train: [schedules.md, recipes.md, language.md, runs.md]
  - Scale: [launching.md, gpus.md, large.md, exact.md]
  - Compare and finish: [sweeps.md, scaling.md, using.md, sharing.md]
  - Fix and switch: [troubleshooting.md, debugging.md, moving.md, upgrading.md]
  - Why: [idea.md, checks.md, performance.md, architecture.md]
  - Reference: [commands.md, config.md, api.md, refused.md, hydra.md, limits.md]
