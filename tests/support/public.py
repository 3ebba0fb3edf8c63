"""The public surface, as the manual lists it."""

import re

from support.runs import ROOT

_PAGE = (ROOT / "docs/api.md").read_text()
# Names by module. A heading names the module, and each heading under it one name.
PUBLIC = {
    section.partition("`")[0]: re.findall(r"^### `(\w+)", section, re.MULTILINE)
    for section in _PAGE.split("\n## `")[1:]
}
