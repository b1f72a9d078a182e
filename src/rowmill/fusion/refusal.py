"""Why a call is not fused."""


class UnsuitedError(Exception):
    """The kernels cannot take this call, so the model runs as before. Users never see this."""


class UnfusableError(NotImplementedError):
    """`what` completes "rm.fuse cannot compile ...", and `where` is a place in the user's code."""

    def __init__(self, what: str, where: str = "") -> None:
        super().__init__(what, where)
        self.what, self.where = what, where

    def __str__(self) -> str:
        return (
            f"rm.fuse cannot compile {self.what}\n  {self.where}\n"
            "The model is as it was before rm.fuse. Its other submodules can be fused one by one."
        )
