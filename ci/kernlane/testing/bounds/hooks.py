"""Have Triton's interpreter tell the current `Launch` what it does."""

from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import triton.language as tl

from kernlane.testing.bounds.findings import racy_arguments
from kernlane.testing.bounds.launch import Launch, untagged
from kernlane.testing.bounds.overflows import Handle
from kernlane.testing.bounds.races import Kind
from kernlane.testing.internals import wrap_in_interpreter

Original = Callable[..., Any]

# For each of the builder's memory operations, the places of its pointers and of its mask among its arguments.
# Unmasked accesses, block pointers and tensor descriptors all come down to these.
_ACCESSES = {
    "create_masked_load": (Kind.LOAD, 0, 1),
    "create_masked_store": (Kind.STORE, 0, 2),
    "create_atomic_rmw": (Kind.ATOMIC, 1, 3),
    "create_atomic_cas": (Kind.ATOMIC, 0, None),
}
# For each operation that only rearranges lanes, the places of the values that it takes them from.
_MOVES = {
    "create_splat": (1,),
    "create_unsplat": (0,),
    "create_broadcast": (0,),
    "create_expand_dims": (0,),
    "create_reshape": (0,),
    "create_trans": (0,),
    "create_gather": (0,),
    "create_split": (0,),
    "create_cat": (0, 1),
    "create_join": (0, 1),
    "create_select": (1, 2),
}

_launch = Launch(None)  # The interpreter itself can run only one at a time.
_tags: dict[int, int] = {}  # By the `id` of each of its tensor arguments.


def install(interpreter: ModuleType) -> None:
    wrap_in_interpreter("GridExecutor.__call__", _run)
    wrap_in_interpreter("GridExecutor._init_args_hst", _name_arguments)
    wrap_in_interpreter("_implicit_cvt", _tag_argument)
    wrap_in_interpreter("TensorHandle.clone", _derive)
    if hasattr(interpreter, "BlockPointerHandle"):  # Triton 3.9 has no block pointers.
        wrap_in_interpreter("BlockPointerHandle.materialize_pointers", _spell_out_block)
    wrap_in_interpreter("TensorDescHandle.materialize_pointers", _spell_out_block)
    builder: dict[str, Callable[..., Any]] = {
        "set_grid_idx": _begin_program,
        "binary_op": _compute,
        "cast_impl": _convert,
        "create_addptr": _derive,
        "create_idiv": _derive,
        "create_bitcast": _derive,
        "create_ptr_to_int": _to_integer,
        "create_int_to_ptr": _to_pointer,
        **{name: partial(_access, *places) for name, places in _ACCESSES.items()},
        **{name: partial(_move, places) for name, places in _MOVES.items()},
    }
    for name, wrapper in builder.items():
        wrap_in_interpreter(f"InterpreterBuilder.{name}", wrapper)


def _run(run: Original, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    global _launch
    _launch = launch = Launch(executor.fn, frozenset(racy_arguments))
    try:
        return run(executor, *args, **kwargs)
    except Exception:
        if launch.error is None:
            raise
    finally:
        _launch = Launch(None)
        _tags.clear()
    # The interpreter wraps an error once for each function that it passes through.
    raise launch.error.with_traceback(None)


def _name_arguments(copy_to_host: Original, executor: Any, *arguments: Any) -> Any:
    args, kwargs = copy_to_host(executor, *arguments)
    for name, argument in [*zip(executor.arg_names, args, strict=False), *kwargs.items()]:
        for path, tensor in _tensors_in(name, argument):
            # `triton.reinterpret` wraps a tensor.
            _tags[id(tensor)] = _launch.tag(path, getattr(tensor, "base", tensor))
    return args, kwargs


def _tensors_in(name: str, argument: Any) -> Iterator[tuple[str, Any]]:
    if hasattr(argument, "data_ptr"):
        yield name, argument
    elif isinstance(argument, tuple):
        fields = getattr(argument, "__match_args__", None)  # Of a named tuple.
        for place, member in enumerate(argument):
            yield from _tensors_in(f"{name}.{fields[place]}" if fields else f"{name}[{place}]", member)
    elif hasattr(argument, "block_shape"):  # A tensor descriptor.
        yield from _tensors_in(name, argument.base)


def _tag_argument(convert: Original, argument: Any) -> Any:
    value = convert(argument)
    if tag := _tags.get(id(argument)):
        value.handle.data += np.uint64(tag)
    return value


def _begin_program(begin: Original, builder: Any, *program: int) -> None:
    begin(builder, *program)
    _launch.begin_program(program, builder.grid_dim)


def _access(
    kind: Kind, at: int, mask_at: int | None, access: Original, builder: Any, *args: Any, **kwargs: Any
) -> Any:
    pointers = args[at]
    width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
    _launch.check(kind, pointers, True if mask_at is None else args[mask_at].data, width)
    real = type(pointers)(untagged(pointers.data), pointers.dtype)
    return access(builder, *args[:at], real, *args[at + 1 :], **kwargs)


def _to_integer(convert: Original, builder: Any, pointers: Handle, dtype: Any) -> Handle:
    integers = convert(builder, type(pointers)(untagged(pointers.data), pointers.dtype), dtype)
    _launch.overflows.inherit(integers, [pointers])
    return integers


def _to_pointer(convert: Original, builder: Any, integers: Handle, dtype: Any) -> Handle:
    pointers = _derive(convert, builder, integers, dtype)
    pointers.data = _launch.tagged_by_storage(pointers.data)
    return pointers


def _compute(compute: Original, builder: Any, left: Handle, right: Handle, operation: Any) -> Handle:
    result = compute(builder, left, right, operation)
    _launch.overflows.computed(result, left, right, operation)
    return result


def _convert(convert: Original, builder: Any, source: Handle, dtype: Any) -> Handle:
    result = convert(builder, source, dtype)
    if dtype.scalar.is_int():  # NumPy holds bf16 and fp8 as integers too.
        _launch.overflows.converted(result, source)
    return result


def _derive(derive: Original, *args: Any) -> Handle:
    result = derive(*args)
    if _launch.overflows.seen:
        _launch.overflows.inherit(result, [each for each in args if type(each) is type(result)])
    return result


def _spell_out_block(spell_out: Original, block: Any, argument: Any) -> Any:
    pointers, mask = spell_out(block, argument)
    offsets = getattr(block, "offsets", argument)  # A descriptor gets them with each access.
    _launch.overflows.inherit(pointers, [block.base, *block.strides, *offsets])
    return pointers, mask


def _move(places: tuple[int, ...], move: Original, builder: Any, *args: Any) -> Any:
    results = move(builder, *args)
    if _launch.overflows.seen:

        def move_instead(*others: Handle) -> Any:
            swapped = dict(zip(places, others, strict=True))
            return move(builder, *(swapped.get(place, each) for place, each in enumerate(args)))

        _launch.overflows.moved(results, [args[place] for place in places], move_instead, tl.int64)
    return results
