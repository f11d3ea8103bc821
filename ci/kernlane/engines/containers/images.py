"""Get an image: the one that is here, or else the registry's, or else a new one."""

import contextlib
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from kernlane.engines.containers.image_inputs import Recipe
from kernlane.engines.containers.mirror import CA_VARIABLE, INDEX_VARIABLE, read_mirror
from kernlane.engines.containers.runtime import Runtime
from kernlane.model.manifest import Image
from kernlane.util.errors import CannotRunError
from kernlane.util.subprocesses import Answer, follow, require
from kernlane.util.text import last_line, printable, say


@dataclass(frozen=True)
class Supply:
    runtime: Runtime
    registry: str | None
    cancelled: threading.Event

    def provide(self, recipe: Recipe) -> Image:
        return Image(recipe.name, self.fetch(recipe.name) or self._build(recipe), recipe.base, self.registry)

    def fetch(self, image: str) -> str | None:
        """The image's id, if it is here or can be pulled."""
        if (found := self.runtime.image_id(image)) or not self.registry:
            return found
        say(f"pulling {self.registry}/{image}")
        if not (pulled := self.runtime.pull(image, self.registry, self._perform)).ok:
            say(f"it could not be pulled: {last_line(pulled.text)}")
        return self.runtime.image_id(image)

    def push(self, image: str, registry: str) -> None:
        pushed = self.runtime.push(image, registry, self._perform)
        require(pushed, f"cannot push {registry}/{image}", f"check the registry, and log in to {registry}")

    def _build(self, recipe: Recipe) -> str:
        secrets = read_mirror().secrets()
        if lack := self.runtime.lacks_for_builds():
            raise CannotRunError(f"cannot build {recipe.name}: {lack}")
        say(f"building {recipe.name} with {self.runtime.name}")
        fix = f"see the output above; behind a mirror, give --base-image, {INDEX_VARIABLE} or {CA_VARIABLE}"
        require(self.runtime.build(recipe, secrets, self._perform), f"cannot build {recipe.name}", fix)
        if built := self.runtime.image_id(recipe.name):
            return built
        raise CannotRunError(
            f"{self.runtime.name} built {recipe.name} and did not keep it; check its builder"
        )

    def _perform(self, words: Sequence[str]) -> Answer:
        mirror = read_mirror()

        def show(line: str) -> str:
            shown = printable(mirror.redact(line))
            with contextlib.suppress(OSError):  # A closed terminal must not cost the build.
                print(f"  | {shown}", file=sys.stderr)
            return shown

        return follow(words, show, self.cancelled)
