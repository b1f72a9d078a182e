"""The forward kernel, with its two ways of working."""

from rowmill.kernels.jit.launch import Task, kernel
from rowmill.kernels.tables import gather, lookup


@kernel
def forward(
    variant: lookup.LookupVariant, single: bool, /, task: Task, arguments: lookup.LookupArguments
) -> None:
    """Pool all bags of one stack. Returns 1, with the output unfinished, if the input is bad.

    `single` needs as many ids as bags, and an offset, if any, for each bag. It also returns 1 if a
    bag does not hold just one id.
    """
    (gather.gather if single else lookup.pool)(variant, task, arguments)
