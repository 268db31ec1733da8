"""What a damaged checkpoint raises."""


class CheckpointError(ValueError):
    """A checkpoint cannot be read as it stands. The message names the file and the tensor at fault."""

    @classmethod
    def about(cls, tensor: str, file: object, problem: str) -> "CheckpointError":
        return cls(f"{tensor} in {file}: {problem}")
