"""What turns a recording into a model's input. A feature extractor is stored as its settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from uqconvert.data.audio import HIGHEST_RATE, LOWEST_RATE, Recording
from uqconvert.data.audio_sources import list_recordings
from uqconvert.data.preprocessing import checks
from uqconvert.data.preprocessing.base import Preprocessing
from uqconvert.data.preprocessing.text import MASK
from uqconvert.errors import MAX_PROBE_ELEMENTS, UQError, brief
from uqconvert.messages import listing, warn
from uqconvert.options import require_extra


class Extractor(NamedTuple):
    """The network's name for what it makes, whether that has one length, and the settings that it may be given."""

    input_name: str
    is_fixed: bool
    settings: tuple[str, ...]


TYPE = "feature_extractor_type"
EXTRACTORS = {
    "WhisperFeatureExtractor": Extractor(
        "input_features", True, ("feature_size", "hop_length", "chunk_length", "n_fft")
    ),
    "ASTFeatureExtractor": Extractor(
        "input_values", True, ("num_mel_bins", "max_length", "do_normalize", "mean", "std")
    ),
    "Wav2Vec2FeatureExtractor": Extractor("input_values", False, ("do_normalize",)),
    "SeamlessM4TFeatureExtractor": Extractor(
        "input_features", False, ("feature_size", "num_mel_bins", "stride")
    ),
}
# A file's settings must not be able to ask for all the memory.
_LARGEST_SETTING, _LONGEST_CLIP = 8192, 600
# The first layers of a network cannot take less than this.
_SHORTEST_CLIP = 0.25


@dataclass(frozen=True)
class AudioPreprocessing(Preprocessing):
    """One channel at `sample_rate`, of at most `seconds`. `extractor` has the settings of one of `EXTRACTORS`.

    Without one the network takes the samples, padded to `seconds`: [batch, samples], or with `channel_axis`
    [batch, 1, samples]. `ignored` are columns of a table that hold no target.
    """

    kind = "audio"
    batch_size = 8

    sample_rate: int = 16_000
    seconds: float = 30.0
    extractor: dict[str, Any] | None = None
    channel_axis: bool = False
    ignored: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        checks.set_fields(self, ignored=checks.column_names("ignored", self.ignored))
        if type(self.sample_rate) is not int or not LOWEST_RATE <= self.sample_rate <= HIGHEST_RATE:
            raise checks.invalid(
                "sample_rate", self.sample_rate, f"a whole number from {LOWEST_RATE:,} to {HIGHEST_RATE:,}"
            )
        longest = self.window or min(_LONGEST_CLIP, MAX_PROBE_ELEMENTS // 2 // self.sample_rate)
        if not checks.is_number(self.seconds) or not _SHORTEST_CLIP <= self.seconds <= longest:
            raise checks.invalid("seconds", self.seconds, f"a number from {_SHORTEST_CLIP} to {longest:g}")

    @classmethod
    def of(cls, settings: dict[str, Any], assets: Mapping[str, bytes]) -> Self:
        return cls(**checks.known_settings(settings, cls))

    @cached_property
    def form(self) -> Extractor | None:
        if (settings := self.extractor) is None:
            return None
        if not isinstance(settings, dict) or str(settings.get(TYPE)) not in EXTRACTORS:
            raise checks.invalid("extractor", settings, f"the settings of one of {listing(EXTRACTORS)}")
        form = EXTRACTORS[settings[TYPE]]
        for name, value in settings.items():
            is_small = isinstance(value, int | float) and abs(value) <= _LARGEST_SETTING
            if name != TYPE and not (name in form.settings and is_small):
                raise checks.invalid(
                    f"extractor's {name!r:.40}",
                    value,
                    f"numbers up to {_LARGEST_SETTING} for {listing(form.settings)}",
                )
        frames = settings.get("chunk_length", 0) * self.sample_rate / max(settings.get("hop_length", 160), 1)
        if frames * (settings.get("n_fft", 400) + settings.get("feature_size", 80)) > MAX_PROBE_ELEMENTS:
            raise checks.invalid("extractor", settings, "settings that make a smaller spectrogram")
        return form

    @property
    def window(self) -> float | None:
        """The seconds that the extractor pads or cuts to, if it does."""
        return None if self.form is None else window_of(self.extractor or {})

    @property
    def has_one_length(self) -> bool:
        return self.form is None or self.form.is_fixed

    @cached_property
    def _extract(self) -> Any:
        require_extra("transformers", "This model's audio features", "transformers")
        import transformers

        settings = dict(self.extractor or {})
        return getattr(transformers, settings.pop(TYPE))(sampling_rate=self.sample_rate, **settings)

    def features(self, samples: np.ndarray) -> Tensor:
        """The input for at most `seconds` of samples, without a batch axis. Where its length varies, time comes first."""
        least = round(self.sample_rate * (self.seconds if self.form is None else _SHORTEST_CLIP))
        samples = np.pad(samples, (0, max(least - len(samples), 0)))
        if self.form is None:
            return torch.from_numpy(samples[None] if self.channel_axis else samples)
        extract = self._extract
        try:
            found = extract(
                samples, sampling_rate=self.sample_rate, pad_to_multiple_of=None, return_tensors="pt"
            )
        except (ValueError, TypeError, RuntimeError, ZeroDivisionError) as error:
            raise UQError(
                f"The feature extractor fails: {brief(error)}.",
                "Pass the one that the network was trained with.",
            ) from error
        return found[self.form.input_name][0].float()

    def prepared(self, recording: Recording) -> Any:
        """One example, in the form that `batch` takes."""
        return self.features(recording.samples(self.sample_rate)[: round(self.seconds * self.sample_rate)])

    def measured(self, recordings: Sequence[Recording], seconds: Sequence[float]) -> None:
        """Warn of what the `seconds` that these recordings last mean for them."""
        if cut := [
            each.name for each, length in zip(recordings, seconds, strict=True) if length > self.seconds
        ]:
            warn(
                f"{len(cut)} of {len(recordings)} recordings are longer than the model's {self.seconds:g} seconds, "
                f"and were cut: {listing(cut, 5)}."
            )

    def shares_batch(self, seconds: float, other: float) -> bool:
        """Whether recordings of these lengths are scored together. Padding would change a network's answers."""
        return self.has_one_length or seconds == other

    def __call__(self, recordings: Any) -> Any:
        """A recording, a list of them, a folder or a table of paths, as one batch."""
        found = list_recordings(recordings, "test", transcribed=False, labelled=False).recordings
        self.measured(found, [each.seconds(self.sample_rate) for each in found])
        return self.batch(list(map(self.prepared, found)))

    def batch(self, examples: Sequence[Any]) -> Any:
        """The examples as one padded batch, which has a mask only where the lengths differ."""
        if self.form is None:
            return torch.stack(list(examples))
        lengths, padded = (
            torch.tensor(list(map(len, examples))),
            pad_sequence(list(examples), batch_first=True),
        )
        mask = torch.arange(padded.shape[1]) < lengths[:, None]
        return {self.form.input_name: padded} | ({} if mask.all() else {MASK: mask.int()})

    def without_padding(self, batch: Any) -> list[Any]:
        if (
            self.form is None
            or self.form.is_fixed
            or not isinstance(batch, Mapping)
            or batch.keys() != {self.form.input_name, MASK}
        ):
            return [batch]
        name = self.form.input_name
        return [{name: row[mask != 0][None]} for row, mask in zip(batch[name], batch[MASK], strict=True)]

    def example(self) -> Any:
        noise = np.random.default_rng(0).normal(0, 0.1, (2, round(min(self.seconds, 0.5) * self.sample_rate)))
        return AudioPreprocessing.batch(self, [self.features(row) for row in noise.astype(np.float32)])

    def describe(self) -> str:
        through = f", through {self.extractor[TYPE]}" if self.extractor else ""
        return f"recordings of at most {self.seconds:g} seconds, as one channel at {self.sample_rate:,} Hz{through}"


def window_of(extractor: Mapping[str, Any]) -> float | None:
    """In seconds. Whisper's extractor counts those, and AST's counts frames of 10 ms."""
    if "Whisper" in extractor[TYPE]:
        return extractor.get("chunk_length", 30)
    return extractor.get("max_length", 1024) / 100 if EXTRACTORS[extractor[TYPE]].is_fixed else None
