"""Our entry in FLA's registry of backends."""

from contextvars import ContextVar
from functools import partial
from importlib import import_module
from typing import Any

from .._fallback import Function, report, serve
from .._rebinding import Replacements

# FLA asks a backend first, and then calls it. We only know by trying, so a refused call is dispatched again.
_refused: ContextVar[bool] = ContextVar("refused", default=False)


def register_backend(functions: Replacements) -> None:
    from fla.backends import BaseBackend, register

    class Kernlane(BaseBackend):  # type: ignore[misc]
        backend_type = "kernlane"
        priority = 2  # the lowest wins, and FlashKDA has 3

    for module, named in functions.items():
        for name, ours in named.items():
            dispatcher = getattr(import_module(module), name)
            verifier = _verify_conv if name == "causal_conv1d_fwd" else _verify
            implementation = partial(serve, ours, partial(_dispatch_past_us, dispatcher))
            register(dispatcher, backend=Kernlane, verifier=verifier)(implementation)


def _verify(*args: Any, **kwargs: Any) -> tuple[bool, str | None]:
    return (False, "kernlane refused the call") if _refused.get() else (True, None)


def _verify_conv(x: Any, *args: Any, **kwargs: Any) -> tuple[bool, str | None]:
    """FLA calls this one inside its autograd function, where grad mode is off even in training."""
    if x.requires_grad:
        report("causal_conv1d_fwd", reason := "x requires grad")
        return False, reason
    return _verify()


def _dispatch_past_us(dispatcher: Function, /, *args: Any, **kwargs: Any) -> Any:
    token = _refused.set(True)
    try:
        return dispatcher(*args, **kwargs)
    finally:
        _refused.reset(token)
