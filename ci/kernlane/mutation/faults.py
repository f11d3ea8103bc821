"""The faults that are put into device code. Each function here yields those that fit one node. All pure."""

import ast
import difflib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

# The place of `mask` among the arguments of each access.
_MASK_PLACES = {"load": 1, "store": 2} | {
    f"atomic_{name}": 2 for name in ("add", "and", "max", "min", "or", "xchg", "xor")
}
_GUARDS = ("mask", "boundary_check")
_OFF_BY_ONE = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}
_OPPOSITES: dict[type[ast.operator], ast.operator] = {ast.Add: ast.Sub(), ast.Sub: ast.Add()}
# These only check, print, or give the compiler a hint.
_NO_EFFECT = {"static_assert", "static_print", "device_assert", "device_print", "assume"}
_LOWER_PRECISION: dict[str, str | bool] = {"input_precision": "tf32", "allow_tf32": True}
_LOOPS = (ast.For, ast.While)

Node = ast.expr | ast.stmt


@dataclass(frozen=True)
class Fault:
    kind: str
    node: Node
    replacement: Node
    needs_card: bool = False  # The interpreter has no threads, and multiplies in full precision.


class DeviceFunction:
    def __init__(self, tree: ast.FunctionDef, language: str) -> None:
        self.tree = tree
        self.language = language  # Its file's name for `triton.language`.
        self.parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        self.nodes = [node for statement in tree.body for node in _working_nodes(statement)]

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """From the node's parent outwards."""
        while node in self.parents:
            yield (node := self.parents[node])

    @cached_property
    def strides(self) -> list[str]:
        return sorted({ast.unparse(node) for node in self.nodes if _is_stride(node)})

    def assignments(self, name: str) -> list[ast.Assign]:
        plain = [node for node in self.nodes if isinstance(node, ast.Assign)]
        return [node for node in plain if name in _names(node.targets[0])]


def faults_in(function: DeviceFunction) -> Iterator[Fault]:
    for node in function.nodes:
        for find in _FINDERS:
            yield from find(node, function)


def _dropped_masks(node: Node, _: DeviceFunction) -> Iterator[Fault]:
    if isinstance(node, ast.Call) and (place := _MASK_PLACES.get(_callee(node))):
        guards = [*node.args[place : place + 1], *(k.value for k in node.keywords if k.arg in _GUARDS)]
        if any(ast.unparse(guard) != "None" for guard in guards):
            kept = [k for k in node.keywords if k.arg not in (*_GUARDS, "other", "padding_option")]
            yield Fault("dropped mask", node, ast.Call(node.func, node.args[:place], kept))


def _loosened_masks(node: Node, _: DeviceFunction) -> Iterator[Fault]:
    match node:
        case ast.BinOp(left, ast.BitAnd(), right) if not isinstance(right, ast.Constant):
            yield Fault("loosened mask", node, left)
            # The terms of a longer chain are dropped one at a time, when its left part has its turn.
            if not (isinstance(left, ast.BinOp) and isinstance(left.op, ast.BitAnd)):
                yield Fault("loosened mask", node, right)
        case ast.Call(args=[left, _]) if _callee(node) in ("minimum", "maximum", "min", "max"):
            if isinstance(node.func, ast.Name) or _callee(node).endswith("imum"):  # `tl.max` is a reduction.
                yield Fault("lost clamp", node, left)


def _bounds_off_by_one(node: Node, _: DeviceFunction) -> Iterator[Fault]:
    match node:
        case ast.Compare(left, [operator], others) if other := _OFF_BY_ONE.get(type(operator)):
            yield Fault("off by one", node, ast.Compare(left, [other()], others))
        case ast.BinOp(left, ast.Add() | ast.Sub(), right) if _is_one(right):
            yield Fault("off by one", node, left)
        case ast.Call(args=[_, *_]) if _callee(node) in ("range", "static_range"):
            stop = node.args[:2][-1]
            yield Fault("off by one", stop, ast.BinOp(stop, ast.Sub(), ast.Constant(1)))


def _flipped_signs(node: Node, function: DeviceFunction) -> Iterator[Fault]:
    match node:
        case ast.BinOp(left, ast.Add() | ast.Sub(), right) if _is_arithmetic(left, right):
            # Any test notices an offset that is taken from a pointer, so that would only flatter the score.
            call = next((each for each in function.around(node) if not isinstance(each, ast.BinOp)), None)
            if not (
                isinstance(call, ast.Call) and _callee(call) in _MASK_PLACES and _begins(call.args, node)
            ):
                yield Fault("flipped sign", node, ast.BinOp(left, _OPPOSITES[type(node.op)], right))
        case ast.AugAssign(target, ast.Add() | ast.Sub(), value) if _is_arithmetic(target, value):
            yield Fault("flipped sign", node, ast.AugAssign(target, _OPPOSITES[type(node.op)], value))
        case ast.UnaryOp(ast.USub(), operand) if not _is_one(operand):  # Mostly the last axis.
            yield Fault("flipped sign", node, operand)


def _swapped_strides(node: Node, function: DeviceFunction) -> Iterator[Fault]:
    """For the stride with the likest name, which is mostly another of the same tensor."""
    if _is_stride(node):
        owner, _, _ = (name := ast.unparse(node)).rpartition(".")
        others = [other for other in function.strides if other != name]
        siblings = [other for other in others if other.rpartition(".")[0] == owner]
        for other in difflib.get_close_matches(name, siblings or others, n=1, cutoff=0):
            yield Fault("swapped stride", node, ast.Name(other))


def _lost_updates(node: Node, function: DeviceFunction) -> Iterator[Fault]:
    match node:
        case ast.Expr(ast.Call() as call) if _callee(call) in _MASK_PLACES:
            yield Fault("lost update", node, ast.Pass())
        case ast.AugAssign(value=value) if not isinstance(value, ast.Tuple):
            yield Fault("lost update", node, ast.Pass())
        case ast.Assign([ast.Name(name)], value):
            if name in _names(value) or _is_carried(name, node, function):
                yield Fault("lost update", node, ast.Pass())


def _narrower_indices(node: Node, _: DeviceFunction) -> Iterator[Fault]:
    match node:
        case ast.Call(ast.Attribute(owner, "to" | "cast"), arguments, keywords):
            *values, dtype = [owner, *arguments, *(keyword.value for keyword in keywords)]
            if ast.unparse(dtype).endswith(".int64"):
                yield Fault("narrower index", node, values[-1])


def _narrower_accumulators(node: Node, function: DeviceFunction) -> Iterator[Fault]:
    """Round a product, or a sum that a loop carries in fp32, to fp16. Its type stays, so that it compiles."""

    def rounded(value: ast.expr) -> ast.expr:
        for dtype in ("float16", "float32"):
            value = ast.Call(ast.Attribute(value, "to"), [ast.Name(f"{function.language}.{dtype}")], [])
        return value

    match node:
        case ast.Call() if _callee(node) == "dot":
            yield Fault("narrower accumulator", node, rounded(node))
        case ast.AugAssign(ast.Name(name) as target, operator, value) if _is_summed(name, node, function):
            update = ast.Assign([target], rounded(ast.BinOp(target, operator, value)), lineno=0)
            yield Fault("narrower accumulator", node, update)
        case ast.Assign([ast.Name(name)], value) if name in _names(value):
            if _is_summed(name, node, function):
                yield Fault("narrower accumulator", value, rounded(value))


def _faults_of_a_card(node: Node, _: DeviceFunction) -> Iterator[Fault]:
    match node:
        case ast.Expr(ast.Call() as call) if _callee(call) == "debug_barrier":
            yield Fault("removed barrier", node, ast.Pass(), needs_card=True)
        case ast.Call() if _callee(node) == "dot":
            for keyword in node.keywords:
                lower = _LOWER_PRECISION.get((keyword.arg or "").lower())
                if lower and ast.unparse(keyword.value) != repr(lower):
                    yield Fault("lower dot precision", keyword.value, ast.Constant(lower), needs_card=True)


_FINDERS: tuple[Callable[[Node, DeviceFunction], Iterator[Fault]], ...] = (
    _dropped_masks,
    _loosened_masks,
    _bounds_off_by_one,
    _flipped_signs,
    _swapped_strides,
    _lost_updates,
    _narrower_indices,
    _narrower_accumulators,
    _faults_of_a_card,
)


def _working_nodes(node: ast.AST) -> Iterator[Node]:
    if isinstance(node, ast.Assert | ast.JoinedStr) or (
        isinstance(node, ast.Call) and _callee(node) in _NO_EFFECT
    ):
        return
    if isinstance(node, Node):
        yield node
    for child in ast.iter_child_nodes(node):
        yield from _working_nodes(child)


def _callee(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _is_one(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and repr(node.value) == "1"


def _is_stride(node: Node) -> bool:
    is_read = isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load)
    return is_read and "stride" in ast.unparse(node).rpartition(".")[2].lower()


def _is_arithmetic(left: ast.expr, right: ast.expr) -> bool:
    """Not a step of one, a longer tuple, or a pointer with its offset."""
    first = left
    while isinstance(first, ast.BinOp):
        first = first.left
    is_pointer = "ptr" in ast.unparse(getattr(first, "func", first)).lower()
    return not (is_pointer or _is_one(right) or isinstance(left, ast.Tuple) or isinstance(right, ast.Tuple))


def _begins(arguments: list[ast.expr], node: ast.expr) -> bool:
    """Whether the node is the start of the first argument."""
    return any((a.lineno, a.col_offset) == (node.lineno, node.col_offset) for a in arguments[:1])


def _is_carried(name: str, statement: ast.stmt, function: DeviceFunction) -> bool:
    """Whether the variable had a value before the loop that the statement is in."""
    loop = next((each for each in function.around(statement) if isinstance(each, _LOOPS)), None)
    scopes = set(function.around(statement))
    earlier = [each for each in function.assignments(name) if function.parents[each] in scopes]
    return loop is not None and any(each.lineno < loop.lineno for each in earlier)


def _is_summed(name: str, statement: ast.stmt, function: DeviceFunction) -> bool:
    values = [
        ast.unparse(each.value) for each in function.assignments(name) if each.lineno < statement.lineno
    ]
    is_fp32 = any("float32" in value or value == "0.0" for value in values)
    return is_fp32 and _is_carried(name, statement, function)
