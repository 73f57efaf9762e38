"""A head for a transformers text encoder that has none."""

import inspect
from typing import Any

from torch import Tensor, nn


class EncoderWithHead(nn.Module):
    """A linear layer on each token or, with `pooled`, on the mean of a text's tokens, as sentence encoders pool."""

    main_input_name = "input_ids"

    def __init__(self, encoder: Any, outputs: int, pooled: bool) -> None:
        super().__init__()
        if "add_pooling_layer" in inspect.signature(type(encoder).__init__).parameters:
            encoder.pooler = None
        self.encoder, self.pooled = encoder, pooled
        self.classifier = nn.Linear(encoder.config.hidden_size, outputs).to(encoder.device, encoder.dtype)

    @property
    def config(self) -> Any:
        return self.encoder.config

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
