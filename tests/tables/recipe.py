"""The manual's own functions for saving and resuming, so that the tests run what users copy."""

import re
from pathlib import Path

import jax

import jax_aclnn as ja

_PAGE = (Path(__file__).parents[2] / "docs/tables.md").read_text("utf-8")
_names = {"ja": ja, "jax": jax}
exec(re.search(r"^import json\n.*?(?=^manager = )", _PAGE, re.M | re.S)[0], _names)
open_manager, save, resume = (_names[name] for name in ("open_manager", "save", "resume"))
