"""The bar of `progress=True`. It is imported only then, because tqdm is slow to import."""

from __future__ import annotations

from tqdm import tqdm


class ProgressBar(tqdm):  # type: ignore[misc,type-arg,unused-ignore]
    """Use it in a `with` block, which closes it."""

    # Python drops a Ctrl-C that lands in a finalizer, so tqdm's gives way to a C function that
    # does nothing.
    __del__ = object.__init__
