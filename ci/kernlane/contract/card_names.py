"""Find the card in the name of one of SGLang's runners or suites. All pure."""

import difflib
import re
from collections.abc import Collection

_COUNT = re.compile(r"(?:^|-)(\d+)-gpu(?:-|$)")
_LIKE_A_CARD = re.compile(r"[a-z]{1,3}\d{2,}[a-z]?|[lt]4")
# Real cards whose names are within a character of a built-in target's.
_LOOKALIKES = re.compile(r"a10g?|a[348]0|b[34]0|l40|mi\d+[a-z]?|rtx(?:\d0\d0|(?:a|pro)?\d[05]00)[a-z]*")


def gpu_count(name: str) -> int:
    count = _COUNT.search(name.lower())
    return int(count[1]) if count else 1


def card_of_runner(runner: str, known: Collection[str]) -> str | None:
    """All that follows the count: `deepep-4-gpu-b200` has a b200, and `2-gpu` any card."""
    rest = _COUNT.split(runner.strip().lower())[-1]
    return _leading(rest, known) or rest or None


def card_of_suite(suite: str, known: Collection[str]) -> str | None:
    """A suite may also name a model, as `nightly-4-gpu-gb300-kimi-k25` does, or no card at all."""
    before, *rest = _COUNT.split(suite.lower(), maxsplit=1)
    after = rest[-1] if rest else ""
    named = (word for word in f"{after}-{before}".split("-") if word in known and re.search(r"\d", word))
    first = after.partition("-")[0]
    unknown = [first] if _LIKE_A_CARD.fullmatch(first) else re.findall(r"\bmi\d\w+", suite.lower())
    return next(named, None) or next(iter(unknown), None) or _leading(after, known)


def misspelling_of(card: str, known: Collection[str]) -> str | None:
    """The known name that was meant. `v100` is as near to `h100` as `hl00` is, but is another card."""
    if card in known or _LOOKALIKES.fullmatch(card):
        return None
    near = difflib.get_close_matches(card, known, n=len(known), cutoff=0.75)
    return next((name for name in near if _is_slip(card, name)), None)


def _is_slip(card: str, name: str) -> bool:
    if len(card) != len(name):
        return difflib.SequenceMatcher(None, card, name).ratio() >= 0.8
    changed = [(ours, theirs) for ours, theirs in zip(card, name, strict=True) if ours != theirs]
    one_letter = len(changed) == 1 and (name.isalpha() or changed[0][0].isdigit() != changed[0][1].isdigit())
    return one_letter or sorted(card) == sorted(name)


def _leading(words: str, known: Collection[str]) -> str | None:
    return max((name for name in known if f"{words}-".startswith(f"{name}-")), key=len, default=None)
