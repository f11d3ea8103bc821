"""The project's rules for what a result counts as. All pure."""

import datetime
from dataclasses import dataclass, replace

from kernlane.config.settings import KnownFailure, Settings
from kernlane.config.targets import Target
from kernlane.model.results import Result, State


@dataclass(frozen=True)
class Policy:
    settings: Settings
    target: Target
    today: datetime.date

    def judge(self, result: Result) -> Result:
        if result.undeclared_skip and self.settings.fail_undeclared_skips:
            reason = (
                f"undeclared skip: {result.message}\n\nSay what the test needs with @pytest.mark.requires."
            )
            result = replace(result, state=State.FAILED, message=reason)
        known = max(self._known_failures(result.id), key=lambda known: known.expires, default=None)
        if known is None or not (result.state.is_bad or result.state is State.PASSED):
            return result
        if result.state is State.PASSED:
            return noted(result, f"passes, but is listed as a known failure: {known.link}")
        if result.shared_teardown_failed:
            return result  # Any test that used the fixture may be the cause.
        if self.today > known.expires:
            return noted(result, f"known failure, expired on {known.expires}: {known.link}")
        return noted(
            replace(result, state=State.XFAILED), f"known failure until {known.expires}: {known.link}"
        )

    def _known_failures(self, test_id: str) -> list[KnownFailure]:
        return [
            known
            for known in self.settings.known_failures
            if (known.target or self.target.name).lower() == self.target.name
            and (known.stack or self.target.stack).lower() == self.target.stack
            and known.covers(test_id)
        ]


def as_flaky(first: Result) -> Result:
    """A pass on a retry keeps the first try's message and output, which are what there is to debug."""
    return noted(replace(first, state=State.FLAKY), f"passed on a retry, after it was {first.state}")


def noted(result: Result, note: str) -> Result:
    return replace(result, message=f"{note}\n{result.message}".strip())
