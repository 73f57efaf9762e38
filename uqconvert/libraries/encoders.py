"""A head for a transformers encoder that has none."""

import inspect
from typing import Any

from torch import Tensor, nn


def encoder_with_head(encoder: Any, outputs: int, pooled: bool) -> "EncoderWithHead":
    cls = ImageEncoderWithHead if encoder.main_input_name == "pixel_values" else TextEncoderWithHead
    return cls(encoder, outputs, pooled)


def width_of(encoder: Any) -> int | None:
    config = encoder.config
    return getattr(config, "hidden_size", None) or (getattr(config, "hidden_sizes", None) or [None])[-1]


class EncoderWithHead(nn.Module):
    def __init__(self, encoder: Any, outputs: int, pooled: bool) -> None:
        super().__init__()
        if "add_pooling_layer" in inspect.signature(type(encoder).__init__).parameters:
            encoder.pooler = None
        self.encoder, self.pooled = encoder, pooled
        self.classifier = nn.Linear(width_of(encoder) or 0, outputs).to(encoder.device, encoder.dtype)

    @property
    def config(self) -> Any:
        return self.encoder.config


class ImageEncoderWithHead(EncoderWithHead):
    """A linear layer on the encoder's pooled output or, where it has none, on its first token."""

    main_input_name = "pixel_values"

    def forward(self, pixel_values: Tensor) -> Tensor:
        output = self.encoder(pixel_values=pixel_values)
        pooled = getattr(output, "pooler_output", None)
        return self.classifier(output[0][:, 0] if pooled is None else pooled.flatten(1))


class TextEncoderWithHead(EncoderWithHead):
    """A linear layer on each token or, with `pooled`, on the mean of a text's tokens, as sentence encoders pool."""

    main_input_name = "input_ids"

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, token_type_ids: Tensor | None = None
    ) -> Tensor:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        x = self.encoder(input_ids=input_ids, attention_mask=attention_mask, **types)[0]
        if not self.pooled:
            return self.classifier(x)
        if attention_mask is None:
            return self.classifier(x.mean(1))
        weights = attention_mask.to(x.dtype)
        return self.classifier((x * (weights / weights.sum(1, keepdim=True)).unsqueeze(-1)).sum(1))
