"""A thin layer over llvmlite's builder, so that a kernel reads like the loop that it emits.

A kernel is a Python function that runs once, at compile time. Arithmetic on a `Value` emits an
instruction; `with loop(...)` and `with when(...)` emit control flow. Python's own `if` and `for`
decide what is emitted, and so specialise and unroll.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()


class _BrainFloat(ir.Type):
    """This is bfloat16, which llvmlite lacks. It serves to call the processor's products."""

    def _to_string(self) -> str:
        return "bfloat"


BF16 = _BrainFloat()
INDEX_TYPES = {4: I32, 8: I64}
LINE = 64

_FLOAT_BITS = {F16: 16, F32: 32, F64: 64}
_builders: list[ir.IRBuilder] = []


@contextmanager
def emitting(function: ir.Function) -> Iterator[None]:
    """Direct all emission to `function`. The caller holds the compiler's lock."""
    _builders.append(ir.IRBuilder(function.append_basic_block()))
    try:
        yield
        if not builder().block.is_terminated:
            builder().ret_void()
    finally:
        _builders.pop()


def builder() -> ir.IRBuilder:
    return _builders[-1]


def vector(element: ir.Type, lanes: int) -> ir.Type:
    return ir.VectorType(element, lanes)


def _element(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _bits(kind: ir.Type) -> int:
    return _FLOAT_BITS.get(_element(kind)) or _element(kind).width


def _binary(integer: str, real: str = "", reflected: bool = False) -> Callable[..., "Value"]:
    def apply(self: "Value", other: "Operand") -> "Value":
        left, right = _unify(other, self) if reflected else _unify(self, other)
        if left.is_float:
            return Value(getattr(builder(), real)(left.ir, right.ir, flags=["contract"]))
        return Value(getattr(builder(), integer)(left.ir, right.ir))

    return apply


def _comparison(sign: str) -> Callable[..., "Value"]:
    def apply(self: "Value", other: "Operand") -> "Value":
        left, right = _unify(self, other)
        if not left.is_float:
            return Value(builder().icmp_signed(sign, left.ir, right.ir))
        compare = builder().fcmp_unordered if sign == "!=" else builder().fcmp_ordered
        return Value(compare(sign, left.ir, right.ir))

    return apply


class Value:
    """This is a run-time scalar or vector. `>>` shifts in zeros, and `//` and `%` are unsigned."""

    def __init__(self, instruction: ir.Value) -> None:
        self.ir = instruction
        self.type = instruction.type
        self.is_float = _element(self.type) in _FLOAT_BITS
        self.lanes: int = self.type.count if isinstance(self.type, ir.VectorType) else 0

    __add__ = __radd__ = _binary("add", "fadd")
    __mul__ = __rmul__ = _binary("mul", "fmul")
    __sub__, __rsub__ = _binary("sub", "fsub"), _binary("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _binary("", "fdiv"), _binary("", "fdiv", reflected=True)
    __floordiv__, __mod__ = _binary("udiv"), _binary("urem")
    __and__, __or__, __xor__ = _binary("and_"), _binary("or_"), _binary("xor")
    __lshift__, __rlshift__ = _binary("shl"), _binary("shl", reflected=True)
    __rshift__ = _binary("lshr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(sign) for sign in ("<", "<=", ">", ">="))
    __eq__: Any = _comparison("==")
    __ne__: Any = _comparison("!=")

    def __invert__(self) -> "Value":
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a run-time value cannot steer Python; use when() or select()")

    def outside(self, limit: "Operand") -> "Value":
        """Return whether this integer is negative or at least `limit`, in one comparison."""
        return Value(builder().icmp_unsigned(">=", self.ir, as_value(limit, self.type).ir))

    def _shaped(self, element: ir.Type) -> ir.Type:
        return vector(element, self.lanes) if self.lanes else element

    def to(self, element: ir.Type, signed: bool = True) -> "Value":
        """Convert each lane. A comparison's result becomes 0 or 1."""
        signed = signed and _element(self.type) != I1
        wider = _bits(element) > _bits(self.type)
        if element in _FLOAT_BITS:
            from_integer = "sitofp" if signed else "uitofp"
            how = ("fpext" if wider else "fptrunc") if self.is_float else from_integer
        elif self.is_float:
            how = "fptosi"
        else:
            how = ("sext" if signed else "zext") if wider else "trunc"
        return Value(getattr(builder(), how)(self.ir, self._shaped(element)))

    def view(self, element: ir.Type) -> "Value":
        """Return the same bits as another type of the same size."""
        return Value(builder().bitcast(self.ir, self._shaped(element)))

    def cast(self, kind: ir.Type) -> "Value":
        """Return the same bits as a vector with another number of lanes."""
        return Value(builder().bitcast(self.ir, kind))

    def lane(self, index: int) -> "Value":
        return Value(builder().extract_element(self.ir, I32(index)))

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """Pick lanes of this vector followed by `other`."""
        second = self if other is None else other
        return Value(builder().shuffle_vector(self.ir, second.ir, constants(I32, lanes).ir))


Operand = Value | int | float


def constants(element: ir.Type, numbers: Sequence[int | float]) -> Value:
    return Value(ir.Constant(vector(element, len(numbers)), list(numbers)))


def from_lanes(scalars: Sequence[Value]) -> Value:
    result = ir.Constant(vector(scalars[0].type, len(scalars)), ir.Undefined)
    for lane, scalar in enumerate(scalars):
        result = builder().insert_element(result, scalar.ir, I32(lane))
    return Value(result)


def as_value(operand: Operand, kind: ir.Type = I64) -> Value:
    """Give a Python number the type `kind`, and spread a scalar over the lanes of `kind`."""
    spread = isinstance(kind, ir.VectorType)
    if not isinstance(operand, Value):
        number = float(operand) if _element(kind) in _FLOAT_BITS else int(operand)
        return Value(ir.Constant(kind, [number] * kind.count if spread else number))
    if spread and not operand.lanes:
        empty = ir.Constant(vector(operand.type, 1), ir.Undefined)
        return Value(builder().insert_element(empty, operand.ir, I32(0))).shuffle([0] * kind.count)
    return operand


def _unify(left: Operand, right: Operand) -> tuple[Value, Value]:
    values = [operand for operand in (left, right) if isinstance(operand, Value)]
    kind = max(values, key=lambda value: value.lanes).type if values else I64
    return as_value(left, kind), as_value(right, kind)


def select(condition: Value, then: Operand, otherwise: Operand) -> Value:
    choices = _unify(then, otherwise)
    if condition.lanes:
        kind = vector(_element(choices[0].type), condition.lanes)
        choices = as_value(choices[0], kind), as_value(choices[1], kind)
    if (
        not condition.lanes and choices[0].lanes
    ):  # as a mask, which LLVM does not turn into a branch
        condition = as_value(condition, choices[0].type)
    return Value(builder().select(condition.ir, choices[0].ir, choices[1].ir))


def minimum(left: Value, right: Operand) -> Value:
    return select(left > right, right, left)


def maximum(left: Value, right: Operand) -> Value:
    return select(left < right, right, left)


def _declare(name: str, result: ir.Type, arguments: Sequence[ir.Type]) -> ir.Function:
    module = builder().module
    return module.globals.get(name) or ir.Function(module, ir.FunctionType(result, arguments), name)


def _suffix(kind: ir.Type) -> str:
    lanes = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
    return lanes + _element(kind).intrinsic_name


def intrinsic(name: str, *arguments: Value) -> Value:
    """Call `llvm.<name>`, whose result has the type of its first argument."""
    kind = arguments[0].type
    return external(f"llvm.{name}.{_suffix(kind)}", kind, *arguments)


def external(name: str, result: ir.Type, *arguments: Value) -> Value:
    """Call an intrinsic by its whole name."""
    function = _declare(name, result, [argument.type for argument in arguments])
    return Value(builder().call(function, [argument.ir for argument in arguments]))


def across_lanes(name: str, value: Value) -> Value:
    """Reduce a vector with `fadd`, `fmax` or `smax`."""
    element = _element(value.type)
    arguments = [element(-0.0), value.ir] if name == "fadd" else [value.ir]
    full_name = f"llvm.vector.reduce.{name}.{_suffix(value.type)}"
    function = _declare(full_name, element, [argument.type for argument in arguments])
    flags = ["reassoc"] if name == "fadd" else []
    return Value(builder().call(function, arguments, fastmath=flags))


def lane_bits(condition: Value) -> Value:
    """Return an integer with a bit for each lane of a comparison's result."""
    return Value(builder().zext(condition.cast(ir.IntType(condition.lanes)).ir, I64))


def bit_length(value: Value) -> Value:
    return 64 - intrinsic("ctlz", value, as_value(0, I1))


def pointer(address: Value, kind: ir.Type) -> ir.Value:
    return builder().inttoptr(address.ir, kind.as_pointer())


def load(address: Value, kind: ir.Type) -> Value:
    return Value(builder().load(pointer(address, kind), align=1))


def store(address: Value, value: Value) -> None:
    builder().store(value.ir, pointer(address, value.type), align=1)


def atomic(operation: str, address: Value, value: Operand) -> Value:
    """Update the int64 at `address`, and return what it held."""
    target = pointer(address, I64)
    return Value(builder().atomic_rmw(operation, target, as_value(value).ir, "monotonic"))


def call(address: Value, *arguments: Operand, result: ir.Type | None = None) -> Value:
    """Call the native function at `address`, whose parameters are all int64."""
    signature = ir.FunctionType(result or ir.VoidType(), [I64] * len(arguments))
    return Value(builder().call(pointer(address, signature), [as_value(a).ir for a in arguments]))


def clear(address: Value, size: Operand) -> None:
    kinds = [I8.as_pointer(), I8, I64, I1]
    memset = _declare("llvm.memset.p0.i64", ir.VoidType(), kinds)
    builder().call(memset, [pointer(address, I8), I8(0), as_value(size).ir, I1(0)])


def prefetch(address: Value, size: int = 1, write: bool = False) -> None:
    """Ask for the cache lines of `size` bytes. Any address is safe: a prefetch never faults."""
    function = _declare("llvm.prefetch.p0", ir.VoidType(), [I8.as_pointer(), I32, I32, I32])
    offsets = list(range(0, size, LINE))
    if size % LINE and LINE % size:  # such rows start anywhere, and may reach one line further
        offsets.append(size - 1)
    for offset in offsets:
        arguments = [pointer(address + offset, I8), I32(int(write)), I32(3), I32(1)]
        builder().call(function, arguments)


class Array:
    """These are numbers in memory, `stride` bytes apart. Integers are read and written as int64."""

    def __init__(self, address: Value, kind: ir.Type = I64, stride: Operand | None = None) -> None:
        self.address, self.kind = address, kind
        self.stride = _bits(kind) // 8 if stride is None else stride

    def at(self, index: Operand) -> Value:
        return self.address + as_value(index) * self.stride

    def __getitem__(self, index: Operand) -> Value:
        value = load(self.at(index), self.kind)
        return value if value.is_float else value.to(I64)

    def __setitem__(self, index: Operand, value: Operand) -> None:
        store(self.at(index), as_value(value, self.kind).to(self.kind))


def record(address: Value, index: Operand, fields: int) -> list[Value]:
    """Return the fields of one record in an array of int64 records."""
    words = Array(address + as_value(index) * (8 * fields))
    return [words[field] for field in range(fields)]


def _allocate(kind: ir.Type, count: int | None = None) -> ir.Value:
    current = builder().block
    builder().position_at_start(builder().function.entry_basic_block)
    slot = builder().alloca(kind, count)
    builder().position_at_end(current)
    return slot


def local_array(kind: ir.Type, count: int) -> Array:
    """Return uninitialised memory on the thread's stack."""
    return Array(Value(builder().ptrtoint(_allocate(kind, count), I64)), kind)


class Variable:
    """This is a value that changes across loops and branches. `.value` reads or assigns it."""

    def __init__(self, initial: Operand, kind: ir.Type = I64) -> None:
        initial = as_value(initial, kind)
        self._type = initial.type
        self._slot = _allocate(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(builder().load(self._slot))

    @value.setter
    def value(self, new: Operand) -> None:
        builder().store(as_value(new, self._type).ir, self._slot)


@contextmanager
def repeat(condition: Callable[[], Value]) -> Iterator[None]:
    """Emit `while condition():`."""
    test, body, done = (builder().append_basic_block() for _ in range(3))
    builder().branch(test)
    builder().position_at_end(test)
    builder().cbranch(condition().ir, body, done)
    builder().position_at_end(body)
    yield
    builder().branch(test)
    builder().position_at_end(done)


@contextmanager
def loop(begin: Operand, end: Operand, step: Operand = 1) -> Iterator[Value]:
    """Emit `for index in range(begin, end, step):`."""
    counter = Variable(begin)
    with repeat(lambda: counter.value < end):
        index = counter.value
        yield index
        counter.value = index + step


def in_groups(begin: Operand, end: Value, size: int) -> Iterator[list[Value]]:
    """Loop over indices `size` at a time, then singly. The caller's loop body is emitted twice.

    A loop whose stores go where its loads say is quicker if it does a group's loads first.
    """
    whole = end - (end - begin) % size
    with loop(begin, whole, size) as first:
        yield [first + step for step in range(size)]
    with loop(whole, end) as index:
        yield [index]


def when(condition: Value, likely: bool | None = None) -> Any:
    """Emit `if condition:`."""
    return builder().if_then(condition.ir, likely=likely)


def either(condition: Value, likely: bool | None = None) -> Any:
    """Emit `if` and `else`: `with either(c) as (then, otherwise):`, and a `with` for each."""
    return builder().if_else(condition.ir, likely=likely)
