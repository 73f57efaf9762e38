"""What a server takes on. Each limit is a flag of `uqconvert serve`."""

from dataclasses import dataclass

from uqconvert.options import check_options, option


@dataclass(frozen=True)
class Limits:
    max_megabytes: float = option(10.0, "The largest upload.", above=0)
    max_unpacked_megabytes: float = option(
        256.0,
        "The most that a request's files may unpack to, at 4 bytes a pixel or a sample of sound.",
        above=0,
    )
    max_inputs: int = option(64, "The most inputs in one request.", at_least=1)
    max_tokens: int = option(
        2**17, "The most tokens that the model reads of one request's texts.", at_least=1
    )
    max_queue: int = option(64, "The most requests that are held at once. Others get status 503.", at_least=1)
    max_upload_seconds: float = option(60.0, "The longest that an upload may take.", above=0)
    drift_window: int = option(1000, "How many of the latest inputs are tested for drift.", at_least=1)

    def __post_init__(self) -> None:
        check_options(self)
