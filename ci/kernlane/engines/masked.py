"""Keep the values that `pass_env` hands to the tests out of all that a run stores."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from kernlane.config.world import World
from kernlane.contract import layout
from kernlane.engines.base import Command
from kernlane.model.results import Result
from kernlane.util.errors import UsageError
from kernlane.util.masking import ORDER, Mask


@contextlib.contextmanager
def masking_logs(command: Command) -> Iterator[Command]:
    """Start and stop the command that this yields inside it. Its logs are masked on the way out."""
    names, folder = command.world.secrets, command.log.parent
    patterns = [command.log.name, layout.EVENTS, layout.WORKER_LOG.glob]
    order = {ORDER: json.dumps([names, str(folder), patterns])} if names else {}
    try:
        yield replace(command, env={**command.env, **order})
    finally:
        Mask(names).files(folder, patterns)


def masking_results(report: Callable[[Result], None], world: World) -> Callable[[Result], None]:
    if not world.secrets:
        return report
    mask = Mask(world.secrets)
    return lambda result: report(
        replace(result, message=mask.text(result.message), output=mask.text(result.output))
    )


def refuse_secret_ids(ids: Iterable[str], world: World) -> None:
    """An id cannot be masked, since it must find its test again."""
    mask = Mask(world.secrets)
    for test in ids:
        if name := mask.found_in(test):
            raise UsageError(
                f"the id {mask.text(test)} holds the value of {name}, which pass_env keeps secret; "
                f"give that parameter an id, or set {name} in env if it is no secret"
            )
