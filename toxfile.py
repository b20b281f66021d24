"""Lets tox find every Python that pyenv has installed, not only the active one."""

import os
from pathlib import Path

_pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
_folders = sorted(_pyenv.glob("versions/3.1[0-9]*/bin"))
os.environ["PATH"] = os.pathsep.join([os.environ["PATH"], *map(str, _folders)])
