"""A numba type for a ROWS x LANES block of float32 that lives in vector registers.

numba vectorises single loops only, which leaves pairwise kernels waiting on memory. With a block
in registers, each value that is loaded serves a whole row or column of results.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, models, overload, register_model

_features = config.CPU_FEATURES or codegen.get_host_cpu_features()
ROWS, LANES = (8, 32) if "+avx512f" in _features else (6, 16)

_INT = ir.IntType(64)
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_BLOCK = ir.ArrayType(_VECTOR, ROWS)


class Block(types.Type):
    def __init__(self) -> None:
        super().__init__("Block")


@register_model(Block)
class _BlockModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Block) -> None:
        super().__init__(manager, kind, _BLOCK)


def _repeat(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))


def _call(builder: Any, name: str, result: Any, *arguments: Any, **flags: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}")
    return builder.call(function, arguments, **flags)


def _math(builder: Any, name: str, *vectors: Any, **flags: Any) -> Any:
    return _call(builder, f"{name}.v{LANES}f32", _VECTOR, *vectors, **flags)


def _lanewise(emit: Callable) -> Callable:
    """Code for an operation on blocks, from `emit(builder, *vectors)`."""

    def generate(context: Any, builder: Any, signature: Any, blocks: Any) -> Any:
        rows = [[builder.extract_value(block, row) for block in blocks] for row in range(ROWS)]
        return cgutils.pack_array(builder, [emit(builder, *vectors) for vectors in rows])

    return generate


def _unary(emit: Callable) -> Any:
    return intrinsic(lambda _, a: (Block()(a), _lanewise(emit)))


def _binary(symbol: Callable, instruction: str) -> None:
    emit = _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b))
    apply = intrinsic(lambda _, a, b: (Block()(a, b), emit))
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == Block() else None)


def _sign(builder: Any, a: Any) -> Any:
    zero = _VECTOR(None)
    unit = _math(builder, "copysign", _VECTOR([1.0] * LANES), a)
    return builder.select(builder.fcmp_ordered("==", a, zero), zero, unit)


def _rsqrt(builder: Any, a: Any) -> Any:
    root = _math(builder, "sqrt", a, fastmath=("fast",))
    return builder.fdiv(_VECTOR([1.0] * LANES), root, flags=("fast",))


_binary(operator.add, "fadd")
_binary(operator.sub, "fsub")
_binary(operator.mul, "fmul")
sign, rsqrt = _unary(_sign), _unary(_rsqrt)
absolute = _unary(lambda builder, a: _math(builder, "fabs", a))
sqrt = _unary(lambda builder, a: _math(builder, "sqrt", a))


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    return Block()(a, b, c), _lanewise(lambda builder, *abc: _math(builder, "fmuladd", *abc))


@intrinsic
def full(_: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.pack_array(builder, [_repeat(builder, arguments[0])] * ROWS)

    return Block()(types.float32), generate


class _Place:
    """The block of a matrix that starts at (i, j). Rows past the end stand for the last one."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self.builder = builder
        kind, (matrix, i, j) = signature.args[0], arguments[:3]
        array = context.make_array(kind)(context, builder, matrix)
        height, width = cgutils.unpack_tuple(builder, array.shape)
        last = builder.sub(height, _INT(1))
        rows = [
            _call(builder, "smin.i64", _INT, builder.add(i, _INT(r)), last) for r in range(ROWS)
        ]
        self.starts = [
            cgutils.get_item_pointer(context, builder, kind, array, [row, j]) for row in rows
        ]
        lanes = ir.VectorType(_INT, LANES)(list(range(LANES)))
        self.inside = builder.icmp_signed("<", lanes, _repeat(builder, builder.sub(width, j)))

    def vectors(self) -> list[Any]:
        return [self.builder.bitcast(start, _VECTOR.as_pointer()) for start in self.starts]


@intrinsic
def down(_: Any, matrix: Any, i: Any, j: Any) -> Any:
    """block[row, lane] = matrix[i + row, j]"""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        starts = _Place(context, builder, signature, arguments).starts
        return cgutils.pack_array(builder, [_repeat(builder, builder.load(at)) for at in starts])

    return Block()(matrix, types.intp, types.intp), generate


@intrinsic
def across(_: Any, panel: Any, i: Any) -> Any:
    """block[row, lane] = panel[i, lane], for a contiguous panel that is LANES wide."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(panel)(context, builder, arguments[0]).data
        start = builder.gep(builder.bitcast(data, _VECTOR.as_pointer()), [arguments[1]])
        return cgutils.pack_array(builder, [builder.load(start, align=4)] * ROWS)

    return Block()(panel, types.intp), generate


@intrinsic
def load(_: Any, matrix: Any, i: Any, j: Any) -> Any:
    """block[row, lane] = matrix[i + row, j + lane], or 0 past the end of a contiguous row."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = _Place(context, builder, signature, arguments)
        rest = ir.IntType(32)(4), place.inside, _VECTOR(None)
        name = f"masked.load.v{LANES}f32.p0"
        rows = [_call(builder, name, _VECTOR, at, *rest) for at in place.vectors()]
        return cgutils.pack_array(builder, rows)

    return Block()(matrix, types.intp, types.intp), generate


@intrinsic
def store(_: Any, matrix: Any, i: Any, j: Any, block: Any) -> Any:
    """The reverse of `load`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = _Place(context, builder, signature, arguments)
        rest = ir.IntType(32)(4), place.inside
        for row, at in enumerate(place.vectors()):
            vector = builder.extract_value(arguments[3], row)
            _call(builder, f"masked.store.v{LANES}f32.p0", ir.VoidType(), vector, at, *rest)

    return types.none(matrix, types.intp, types.intp, block), generate


@intrinsic
def float_from_bits(_: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.FloatType())

    return types.float32(types.int32), generate
