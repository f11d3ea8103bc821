"""Spare Triton's interpreter the bookkeeping that it repeats for every operation.

Its type checks stay, and results keep their bits, but for subnormal bf16 inputs, which Triton gets wrong.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache
from typing import Any

# These are internals, so any other version is left alone.
KNOWN_VERSIONS = ("3.6.0", "3.7.1")


@cache
def speed_up_interpreter() -> None:
    """Call this once TRITON_INTERPRET is set, since it imports Triton."""
    import triton
    from triton.language import core
    from triton.runtime import interpreter

    if triton.__version__ not in KNOWN_VERSIONS:
        return
    _patch_language_once_a_launch(interpreter)
    _share_block_types(core)
    _share_tensor_shapes(core)
    _broadcast_only_unequal_shapes(interpreter.TritonSemantic)
    _widen_bf16_by_a_shift(interpreter)
    interpreter._get_np_dtype = _remembered(interpreter._get_np_dtype, key=lambda dtype: dtype.name)
    # It redoes each 32-bit sum and product in 64 bits, for an assertion that it then never makes.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_language_once_a_launch(interpreter: Any) -> None:
    """Triton patches its whole language again for every device function that is called."""
    launch, patch_language = interpreter.GridExecutor.__call__, interpreter._patch_lang
    patched: set[str] = set()

    def launch_afresh(*args: Any, **kwargs: Any) -> Any:
        patched.clear()
        return launch(*args, **kwargs)

    def patch_once(function: Callable[..., Any]) -> Any:
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch_language(function)

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launch_afresh, patch_once


def _share_block_types(core: Any) -> None:
    block = core.block_type
    block.with_element_ty = _remembered(block.with_element_ty, key=lambda old, new: (old.name, new.name))
    block.to_ir = _remembered(block.to_ir, key=lambda dtype, builder: (dtype.name, builder))


def _share_tensor_shapes(core: Any) -> None:
    """All of a tensor but its handle follows from its type."""
    initialize, fields = core.tensor.__init__, {}

    def from_fields(tensor: Any, handle: Any, type: Any) -> None:
        if type.name not in fields:
            initialize(tensor, None, type)
            fields[type.name] = vars(tensor).copy()
        tensor.__dict__ = fields[type.name] | {"handle": handle}

    core.tensor.__init__ = from_fields


def _broadcast_only_unequal_shapes(semantic: Any) -> None:
    broadcast = semantic.broadcast_impl_value

    def unless_equal(self: Any, left: Any, right: Any) -> Any:
        if (
            left.type.is_block()
            and right.type.is_block()
            and left.type.shape.values == right.type.shape.values
        ):
            return left, right
        return broadcast(self, left, right)

    semantic.broadcast_impl_value = unless_equal


def _widen_bf16_by_a_shift(interpreter: Any) -> None:
    """A bf16 is the high half of an fp32. Triton's general conversion takes dozens of passes."""
    convert = interpreter._convert_float

    def shift_or_convert(bits: Any, source: Any, target: Any, rounding: Any) -> Any:
        if source.is_bf16() and target.is_fp32():
            return bits.view("uint16").astype("uint32", order="C") << 16
        return convert(bits, source, target, rounding)

    interpreter._convert_float = shift_or_convert


def _remembered(function: Callable[..., Any], key: Callable[..., Hashable]) -> Callable[..., Any]:
    """`functools.cache` will not do, since most of Triton's types have no hash."""
    results = {}

    def recall(*args: Any) -> Any:
        if (name := key(*args)) not in results:
            results[name] = function(*args)
        return results[name]

    return recall
