"""The pattern language of rule files: expressions such as `Relu(BiasAdd(MatMul(x, w), b))`."""

import ast
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Name:
    """Another entry of the pattern, or an input from outside. `_` is anything."""

    name: str
    starred: bool = False  # stands for a list with one input a part


@dataclass(frozen=True)
class Call:
    op: str
    args: tuple[Term, ...] | None  # None: any inputs


@dataclass(frozen=True)
class Port:
    term: Term
    port: int | None  # None: the number of the part


@dataclass(frozen=True)
class Choice:
    options: tuple[Term, ...]


@dataclass(frozen=True)
class Literal:
    value: Any


Term = Name | Call | Port | Choice | Literal

_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_LONGEST = 2000


def _tree(text: str) -> ast.expr:
    """Only ever walked, never executed."""
    try:
        if len(text) > _LONGEST:
            raise ValueError(f"it is longer than {_LONGEST} characters")
        return ast.parse(f"({text})", mode="eval").body
    except SyntaxError, RecursionError, MemoryError:
        raise ValueError(f"cannot parse {text!r}") from None


def parse(text: str) -> Term:
    """Raises ValueError for anything outside the language."""
    return _term(_tree(text))


def _term(tree: ast.expr) -> Term:
    match tree:
        case ast.Name(name):
            return Name(name)
        case ast.Starred(ast.Name(name)):
            return Name(name, starred=True)
        case ast.Call(ast.Name(op), [ast.Constant(value)], []) if value is Ellipsis:
            return Call(op, None)
        case ast.Call(ast.Name(op), args, []):
            return Call(op, tuple(map(_term, args)))
        case ast.Subscript(inner, ast.Constant(int(port))):
            return Port(_term(inner), port)
        case ast.Subscript(inner, ast.Name("part")):
            return Port(_term(inner), None)
        case ast.BinOp(left, ast.BitOr(), right):
            return Choice((_term(left), _term(right)))
        case ast.Constant(int() | float()) | ast.List() | ast.UnaryOp(ast.USub(), ast.Constant()):
            return Literal(ast.literal_eval(tree))
    raise ValueError(f"{ast.unparse(tree)!r} is not an op, a name or a number")


def walk(term: Term) -> Iterator[Term]:
    yield term
    match term:
        case Call(_, inner) | Choice(inner):
            for child in inner or ():
                yield from walk(child)
        case Port(child, _):
            yield from walk(child)


def evaluate(text: str, numbers: Mapping[str, int]) -> int:
    """Whole-number arithmetic such as `rows // parts + 1`."""

    def value(tree: ast.expr) -> int:
        match tree:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name) if name in numbers:
                return numbers[name]
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return int(_OPERATORS[type(op)](value(left), value(right)))
        raise ValueError(f"cannot work out {ast.unparse(tree)!r}")

    return value(_tree(text))
