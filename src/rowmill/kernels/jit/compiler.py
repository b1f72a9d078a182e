"""From emitted code to a function's address, through the disk cache."""

import hashlib
import logging
import os
import threading
from collections.abc import Callable

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from rowmill.kernels.jit import cache, code, host

_log = logging.getLogger("rowmill.kernels")
_engines: list[llvm.ExecutionEngine] = []  # each owns the memory of one kernel

# LLVM is not thread-safe. A fork waits for the lock, so that no child inherits half a compilation.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def _machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = host.target()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.flags, opt=3, jit=True
    )


def _machine_code(source: str) -> bytes:
    machine = _machine()
    module = llvm.parse_assembly(source)
    module.data_layout = str(machine.target_data)
    module.verify()
    # The kernels spell out their vectors and unrolling; more of either only slows compilation.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def build(
    name: str, emit: Callable[..., None], arguments: int, result: ir.Type | None = None
) -> int:
    """Compile `result name(int64, ...)`, whose body `emit` writes, and return its address.

    The cache's key is the emitted code itself, so no edit anywhere can bring back a stale kernel.
    """
    with _lock:
        module = ir.Module()
        module.triple = host.target().triple
        signature = ir.FunctionType(result or ir.VoidType(), [code.I64] * arguments)
        function = ir.Function(module, signature, name)
        function.attributes.add("nounwind")
        with code.emitting(function):
            emit(*map(code.Value, function.args))
        source = str(module)

        identity = (llvmlite.__version__, host.target().cpu, host.target().flags, source)
        entry = f"{name}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}.o"
        machine_code = cache.read(entry)
        if machine_code is None:
            _log.debug("compiling %s", entry)
            machine_code = _machine_code(source)
            cache.write(entry, machine_code)

        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
        engine.finalize_object()
        _engines.append(engine)
        return engine.get_function_address(name)
