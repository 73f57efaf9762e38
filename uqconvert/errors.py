"""The errors and warnings that a user can cause."""


class UQError(Exception):
    """The user's input is at fault. The message gives the `cause`, and then the `remedy`.

    try:
        model = uq.load("model.safetensors")
    except uq.UQError as error:
        print(error.cause, error.remedy)
    """

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause} {remedy}".strip())
        self.cause = cause
        self.remedy = remedy


class UQWarning(UserWarning):
    """The work went on, but the result may not be what the user wants. This turns such warnings into errors:

    warnings.simplefilter("error", uq.UQWarning)
    """


class FallbackError(Exception):
    """A fast path failed in strict mode, which the variable UQCONVERT_STRICT sets."""


def brief(error: BaseException, limit: int = 200) -> str:
    """Another library's error as one short line, to quote inside ours."""
    lines = str(error).strip().splitlines()
    return (lines[0][:limit] if lines else type(error).__name__).rstrip(".")
