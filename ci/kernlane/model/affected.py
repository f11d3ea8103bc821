"""What `--changed-since` decided."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Affected:
    since: str = ""  # The earlier run, if one was found.
    everything: str = ""  # Why no test could be left out, if none could.
    reasons: dict[str, str] = field(default_factory=dict)  # Otherwise, why each test runs.
    unaffected: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()

    def reason_for(self, test: str) -> str:
        return self.everything or self.reasons.get(test, "")

    @property
    def notes(self) -> tuple[str, ...]:
        if self.everything:
            return f"every test was run, because {self.everything}", *self.remarks
        if not self.reasons:
            return f"no test is affected by what has changed since {self.since}", *self.remarks
        return f"these are the tests affected by what has changed since {self.since}", *self.remarks
