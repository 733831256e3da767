"""A numba type for a ROWS x LANES block of float32 that lives in vector registers.

numba vectorises single loops only, which leaves pairwise kernels waiting on memory. With a block
in registers, each value that is loaded serves a whole row or column of results. A block of one row
suits element-wise work with many operands, which would not fit in the registers otherwise.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, models, overload, register_model

FEATURES = config.CPU_FEATURES or codegen.get_host_cpu_features()
IS_WIDE = "+avx512f" in FEATURES
HAS_PAIRS = IS_WIDE and "+avx512bf16" in FEATURES
ROWS, LANES = (8, 32) if IS_WIDE else (6, 16)
AHEAD = 1024  # floats

_INT = ir.IntType(64)
_VECTOR, _BITS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)


class Registers(types.Type):
    def __init__(self, rows: int = ROWS) -> None:
        self.rows = rows
        super().__init__(f"Registers{rows}")


@register_model(Registers)
class _RegistersModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Registers) -> None:
        super().__init__(manager, kind, ir.ArrayType(_VECTOR, kind.rows))


def _repeat(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(None), value, _INT(0))
    return builder.shuffle_vector(first, first, _BITS(None))


def _call(builder: Any, name: str, result: Any, *arguments: Any, **flags: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}")
    return builder.call(function, arguments, **flags)


def _math(builder: Any, name: str, *vectors: Any, **flags: Any) -> Any:
    return _call(builder, f"{name}.v{LANES}f32", _VECTOR, *vectors, **flags)


def _prefetch(builder: Any, address: Any) -> None:
    at = builder.bitcast(address, cgutils.voidptr_t)
    _call(builder, "prefetch.p0", ir.VoidType(), at, *map(ir.IntType(32), (0, 2, 1)))


def _lanewise(emit: Callable) -> Callable:
    """Code for an operation on blocks, from `emit(builder, *vectors)`."""

    def generate(context: Any, builder: Any, signature: Any, blocks: Any) -> Any:
        rows = [
            [builder.extract_value(block, row) for block in blocks]
            for row in range(signature.return_type.rows)
        ]
        return cgutils.pack_array(builder, [emit(builder, *vectors) for vectors in rows])

    return generate


def _unary(emit: Callable) -> Any:
    return intrinsic(lambda _, a: (a(a), _lanewise(emit)))


def _binary(symbol: Callable, instruction: str) -> None:
    emit = _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b))
    apply = intrinsic(lambda _, a, b: (a(a, b), emit))
    overload(symbol)(
        lambda a, b: (lambda a, b: apply(a, b)) if isinstance(a, Registers) and a == b else None
    )


def _sign(builder: Any, a: Any) -> Any:
    zero = _VECTOR(None)
    unit = _math(builder, "copysign", _VECTOR([1.0] * LANES), a)
    return builder.select(builder.fcmp_ordered("==", a, zero), zero, unit)


def _as_exponent(builder: Any, a: Any) -> Any:
    """The float whose exponent field is the lowest bits of this one."""
    return _on_bits(builder, "shl", a, 23)


def _on_bits(builder: Any, instruction: str, a: Any, b: Any) -> Any:
    """An integer instruction on the bits of floats. `b` may be a number."""
    b = _BITS([b] * LANES) if isinstance(b, int) else builder.bitcast(b, _BITS)
    return builder.bitcast(getattr(builder, instruction)(builder.bitcast(a, _BITS), b), _VECTOR)


def _to_bfloat16(builder: Any, a: Any) -> Any:
    """The nearest float whose lower half is zero; of two, the even one."""
    is_odd = _on_bits(builder, "and_", _on_bits(builder, "lshr", a, 16), 1)
    raised = _on_bits(builder, "add", _on_bits(builder, "add", a, 0x7FFF), is_odd)
    return _on_bits(builder, "and_", raised, -0x10000)


def _rsqrt(builder: Any, a: Any) -> Any:
    root = _math(builder, "sqrt", a, fastmath=("fast",))
    return builder.fdiv(_VECTOR([1.0] * LANES), root, flags=("fast",))


_binary(operator.add, "fadd")
_binary(operator.sub, "fsub")
_binary(operator.mul, "fmul")
_binary(operator.truediv, "fdiv")
sign, rsqrt, as_exponent = _unary(_sign), _unary(_rsqrt), _unary(_as_exponent)
to_bfloat16 = _unary(_to_bfloat16)
absolute = _unary(lambda builder, a: _math(builder, "fabs", a))
sqrt = _unary(lambda builder, a: _math(builder, "sqrt", a))


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    return a(a, b, c), _lanewise(lambda builder, *abc: _math(builder, "fmuladd", *abc))


@intrinsic
def pair(_: Any, a: Any, b: Any) -> Any:
    """Two values that are exact in bfloat16, in the bits of one float."""

    def emit(builder: Any, a: Any, b: Any) -> Any:
        return _on_bits(builder, "or_", a, _on_bits(builder, "lshr", b, 16))

    return a(a, b), _lanewise(emit)


class _BrainFloat(ir.Type):
    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BrainFloat)

    def __hash__(self) -> int:
        return hash(_BrainFloat)

    def _to_string(self) -> str:
        return "bfloat"


@intrinsic
def multiply_add_pairs(_: Any, a: Any, b: Any, c: Any) -> Any:
    """c plus the dot product of each `pair` of a with that of b."""

    def emulate(builder: Any, a: Any, b: Any, c: Any) -> Any:
        for half in ("shl", 16), ("and_", -0x10000):
            c = _math(
                builder, "fmuladd", *(_on_bits(builder, half[0], x, half[1]) for x in (a, b)), c
            )
        return c

    def emit(builder: Any, *abc: Any) -> Any:
        operand, halves = ir.VectorType(_BrainFloat(), 32), []
        for start in 0, 16:
            lanes = ir.VectorType(ir.IntType(32), 16)(list(range(start, start + 16)))
            a, b, c = (builder.shuffle_vector(x, x, lanes) for x in abc)
            a, b = builder.bitcast(a, operand), builder.bitcast(b, operand)
            halves.append(_call(builder, "x86.avx512bf16.dpbf16ps.512", c.type, c, a, b))
        return builder.shuffle_vector(*halves, _BITS(list(range(LANES))))

    return a(a, b, c), _lanewise(emit if HAS_PAIRS else emulate)


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """In each lane. A NaN is not less."""

    def emit(builder: Any, a: Any, b: Any, *either: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", a, b), *either)

    return a(a, b, then, otherwise), _lanewise(emit)


def _reducer(name: str, *first: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, blocks: Any) -> Any:
        arguments = *first, builder.extract_value(blocks[0], 0)
        function = f"vector.reduce.{name}.v{LANES}f32"
        return _call(
            builder,
            function,
            ir.FloatType(),
            *arguments,
            fastmath=("reassoc", "nnan")[: 2 - len(first)],
        )

    return intrinsic(lambda _, row: (types.float32(row), generate))


total, largest = _reducer("fadd", ir.FloatType()(0)), _reducer("fmax")  # of a block of one row


@intrinsic
def full(_: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.pack_array(builder, [_repeat(builder, arguments[0])] * ROWS)

    return Registers()(types.float32), generate


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """One row of a value."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.pack_array(builder, [_repeat(builder, arguments[0])])

    return Registers(1)(types.float32), generate


class _Place:
    """The block of a matrix that starts at (i, j). Rows past the end stand for the last one.

    With the columns that are `left`, the matrix's shape is not looked at.
    """

    def __init__(
        self,
        context: Any,
        builder: Any,
        kind: Any,
        arguments: Any,
        count: int = ROWS,
        left: Any = None,
    ) -> None:
        self.builder = builder
        matrix, i, j = arguments[:3]
        array = context.make_array(kind)(context, builder, matrix)
        height, width = cgutils.unpack_tuple(builder, array.shape)
        last = builder.sub(height, _INT(1))
        rows = [builder.add(i, _INT(row)) for row in range(count)]
        rows = [row if left else _call(builder, "smin.i64", _INT, row, last) for row in rows]
        self.starts = [
            cgutils.get_item_pointer(context, builder, kind, array, [row, j]) for row in rows
        ]
        self._left = left or builder.sub(width, j)
        # Masks are for a row's end alone: they are slow on AVX2, and on AMD's AVX-512.
        self._is_whole = builder.icmp_signed(">=", self._left, _INT(LANES))

    def load(self) -> list[Any]:
        builder, name, pointers = self.builder, f"masked.load.v{LANES}f32.p0", self._pointers()
        results = [cgutils.alloca_once(builder, _VECTOR) for _ in pointers]
        with builder.if_else(self._is_whole, likely=True) as (whole, cut_short):
            with whole:
                self._look_ahead()
                for at, result in zip(pointers, results, strict=True):
                    builder.store(builder.load(at, align=4), result)
            with cut_short:
                rest = *self._mask(), _VECTOR(None)
                for at, result in zip(pointers, results, strict=True):
                    builder.store(_call(builder, name, _VECTOR, at, *rest), result)
        return [builder.load(result) for result in results]

    def store(self, vectors: list[Any]) -> None:
        builder, pairs = self.builder, list(zip(vectors, self._pointers(), strict=True))
        with builder.if_else(self._is_whole, likely=True) as (whole, cut_short):
            with whole:
                self._look_ahead()
                for vector, at in pairs:
                    builder.store(vector, at, align=4)
            with cut_short:
                name, rest = f"masked.store.v{LANES}f32.p0", self._mask()
                for pair in pairs:
                    _call(builder, name, ir.VoidType(), *pair, *rest)

    def _look_ahead(self) -> None:
        """Single rows come in order, from more matrices at once than a processor can follow."""
        if len(self.starts) == 1:
            for lane in range(0, LANES, 16):
                _prefetch(self.builder, self.builder.gep(self.starts[0], [_INT(AHEAD + lane)]))

    def _mask(self) -> tuple[Any, Any]:
        """The alignment, and the lanes inside a row that is cut short."""
        builder, count = self.builder, _call(self.builder, "smax.i64", _INT, self._left, _INT(0))
        if IS_WIDE:
            bits = builder.sub(builder.shl(_INT(1), count), _INT(1))
            lanes = ir.VectorType(ir.IntType(1), LANES)
            inside = builder.bitcast(builder.trunc(bits, ir.IntType(LANES)), lanes)
        else:  # with no mask registers, bits would be moved into the lanes one by one
            counts = _repeat(builder, builder.trunc(count, _BITS.element))
            inside = builder.icmp_signed("<", _BITS(list(range(LANES))), counts)
        return ir.IntType(32)(4), inside

    def _pointers(self) -> list[Any]:
        return [self.builder.bitcast(start, _VECTOR.as_pointer()) for start in self.starts]


@intrinsic
def down(_: Any, matrix: Any, i: Any, j: Any) -> Any:
    """block[row, lane] = matrix[i + row, j]"""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        starts = _Place(context, builder, matrix, arguments).starts
        return cgutils.pack_array(builder, [_repeat(builder, builder.load(at)) for at in starts])

    return Registers()(matrix, types.intp, types.intp), generate


def _line_at(context: Any, builder: Any, kind: Any, arguments: Any) -> Any:
    data = context.make_array(kind)(context, builder, arguments[0]).data
    return builder.gep(builder.bitcast(data, _VECTOR.as_pointer()), [arguments[1]])


def _liner(rows: int) -> Any:
    """block[row, lane] = panel[i, lane], for a contiguous panel that is LANES wide."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = _line_at(context, builder, signature.args[0], arguments)
        return cgutils.pack_array(builder, [builder.load(start, align=4)] * rows)

    return intrinsic(lambda _, panel, i: (Registers(rows)(panel, types.intp), generate))


across, line = _liner(ROWS), _liner(1)


@intrinsic
def set_line(_: Any, panel: Any, i: Any, row: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = _line_at(context, builder, panel, arguments)
        builder.store(builder.extract_value(arguments[2], 0), start, align=4)

    return types.none(panel, types.intp, row), generate


def _loader(rows: int) -> Any:
    """block[row, lane] = matrix[i + row, j + lane], or 0 past the end of a contiguous row."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = _Place(context, builder, signature.args[0], arguments, rows)
        return cgutils.pack_array(builder, place.load())

    return intrinsic(
        lambda _, matrix, i, j: (Registers(rows)(matrix, types.intp, types.intp), generate)
    )


load, load_row = _loader(ROWS), _loader(1)


@intrinsic
def store(_: Any, matrix: Any, i: Any, j: Any, block: Any) -> Any:
    """The reverse of `load`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rows = cgutils.unpack_tuple(builder, arguments[3], block.rows)
        _Place(context, builder, matrix, arguments, block.rows).store(rows)

    return types.none(matrix, types.intp, types.intp, block), generate


@intrinsic
def load_some(_: Any, matrix: Any, i: Any, j: Any, count: Any) -> Any:
    """As `load_row`, for a row that ends after `count` more columns. A slice would cost more."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = _Place(context, builder, matrix, arguments, 1, arguments[3])
        return cgutils.pack_array(builder, place.load())

    return Registers(1)(matrix, types.intp, types.intp, types.intp), generate


@intrinsic
def store_some(_: Any, matrix: Any, i: Any, j: Any, count: Any, row: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        place = _Place(context, builder, matrix, arguments, 1, arguments[3])
        place.store([builder.extract_value(arguments[4], 0)])

    return types.none(matrix, types.intp, types.intp, types.intp, row), generate


@intrinsic
def transpose(_: Any, matrix: Any, i: Any, j: Any, panel: Any) -> Any:
    """panel[j + x, lane] = matrix[i + lane, j + x], for a square of LANES x LANES."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rows, half = _Place(context, builder, matrix, arguments, LANES).load(), LANES // 2
        order = [lane // 2 + lane % 2 * LANES for lane in range(LANES)]
        zips = [_BITS([x + k for x in order]) for k in (0, half)]
        for _ in range(half.bit_length()):  # log2(LANES) perfect shuffles make a transposition
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [builder.shuffle_vector(a, b, mask) for a, b in pairs for mask in zips]
        _Place(context, builder, panel, (arguments[3], arguments[2], _INT(0)), LANES).store(rows)

    return types.none(matrix, types.intp, types.intp, panel), generate


@intrinsic
def prefetch(_: Any, matrix: Any, i: Any, j: Any) -> Any:
    """Start to bring matrix[i, j] into the cache."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _prefetch(builder, _Place(context, builder, matrix, arguments, 1).starts[0])

    return types.none(matrix, types.intp, types.intp), generate


@intrinsic
def strided(_: Any, array: Any) -> Any:
    """The same array, typed as of any layout, so that a callee is compiled once for them all."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        context.nrt.incref(builder, array, arguments[0])
        return arguments[0]

    return array.copy(layout="A")(array), generate


@intrinsic
def floats_at(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(types.intp), generate
