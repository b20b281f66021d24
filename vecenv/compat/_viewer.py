"""The window of baselines' `render("human")`. The gym class that it used is gone."""

from __future__ import annotations

from typing import Any

from vecenv._wording import import_extra


class Viewer:
    """A pygame window that shows one picture at a time."""

    def __init__(self) -> None:
        self._pygame: Any = import_extra("pygame", "viewer")
        self.isopen = True

    def imshow(self, picture: Any) -> None:
        pygame = self._pygame
        surface = pygame.surfarray.make_surface(picture.swapaxes(0, 1))
        window = pygame.display.get_surface() or pygame.display.set_mode(surface.get_size())
        window.blit(surface, (0, 0))
        pygame.display.flip()
        self.isopen = not pygame.event.get(pygame.QUIT)

    def close(self) -> None:
        self.isopen = False
        self._pygame.display.quit()
