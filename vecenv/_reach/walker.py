"""The walk over what objects hold, with the path that leads to each. It has no limit."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from vecenv._reach.objects import SCALARS, Contents, Path, contents_of, parts


def walk(
    roots: Mapping[Any, Any], look: Callable[[Any], Contents | None] = contents_of
) -> Iterator[tuple[Path, Any, Contents | None]]:
    """Each object that the roots lead to, once, nearest first. Scalars come wherever they stand.

    `look` gives an object's contents, or None if the walk is not to go into it.
    """
    seen: dict[int, Any] = {}
    pending = collections.deque[tuple[Path, Any]](((name,), root) for name, root in roots.items())
    while pending:
        path, value = pending.popleft()
        if type(value) in SCALARS:
            yield path, value, None
        elif id(value) not in seen:
            seen[id(value)] = value
            contents = look(value)
            yield path, value, contents
            if contents is not None:
                pending.extend(((*path, step), part) for step, part in parts(value, contents))
