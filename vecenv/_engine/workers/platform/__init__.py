"""All that differs between operating systems. Both files define the same names."""

import sys

if sys.platform == "win32":
    from vecenv._engine.workers.platform import windows as system
else:
    from vecenv._engine.workers.platform import posix as system

__all__ = ["system"]
