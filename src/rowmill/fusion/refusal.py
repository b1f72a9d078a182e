"""The error for a model that cannot be fused."""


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
