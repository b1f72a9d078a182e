"""Whether this process may run compiled code at all. Finding out loads no torch."""

import os
import warnings

from rowmill.kernels.jit import memory

is_portable = os.environ.get("ROWMILL_PORTABLE", "") not in ("", "0")
if not is_portable and not memory.can_become_executable():
    is_portable = True
    warnings.warn(
        "this process may not make memory executable (as under systemd's MemoryDenyWriteExecute or "
        "SELinux), so rowmill runs on plain torch operations, more slowly; set ROWMILL_PORTABLE=1 "
        "to choose that without a warning",
        stacklevel=1,
    )
