"""PEFT adapters, which are merged into the weights of the model that they were trained on."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from uqconvert.checkpoints.libraries import transformers_models
from uqconvert.errors import UQError
from uqconvert.messages import listing
from uqconvert.options import require_extra

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "FEATURE_EXTRACTION": "AutoModel",
}
_YOURSELF = "Load it yourself with peft, and call uqconvert.convert."
_PREFIX = "base_model.model."


class Adapter:
    """The adapter in a `folder`. `base` and `revision` name the model that it was trained on."""

    def __init__(self, folder: Path) -> None:
        require_extra("peft", "A PEFT adapter", "peft")
        import peft

        self.folder = folder
        self._settings = json.loads((folder / ADAPTER_CONFIG).read_text(encoding="utf-8-sig"))
        self.base, self.revision = map(self._settings.get, ("base_model_name_or_path", "revision"))
        if not self.base:
            raise UQError(
                f"The adapter in {folder} names no base model.",
                f"Set base_model_name_or_path in its {ADAPTER_CONFIG}.",
            )
        # peft imports the modules that this setting names.
        if self._settings.get("megatron_config"):
            raise UQError(f"The adapter in {folder} sets megatron_config, which could run code.", _YOURSELF)
        if not any((folder / name).is_file() for name in ADAPTER_WEIGHTS):
            raise UQError(f"{folder} has no {ADAPTER_WEIGHTS[0]}.", "Check that the folder is complete.")
        self._config = peft.PeftConfig.from_pretrained(str(folder))
        if self._config.is_prompt_learning:
            raise UQError(
                f"The adapter in {folder} is a learned prompt, which no weights can hold.", _YOURSELF
            )
        self._weights = peft.load_peft_weights(str(folder), device="cpu")
        self.keys = {key.removeprefix(_PREFIX) for key in self._weights}

    def model_class(self, config: Any) -> Any:
        """The base may have been published with another head, as bert-base-uncased is."""
        if (task := self._settings.get("task_type")) in _CLASSES:
            with torch.device("meta"):
                return type(getattr(transformers_models.library(), _CLASSES[task]).from_config(config))
        named = (self._settings.get("auto_mapping") or {}).get("base_model_class")
        return transformers_models.model_class(named or config.architectures[0])

    def fit_config(self, config: Any) -> None:
        """Give `config` the size of the head that the adapter holds, if it holds one."""
        heads = ("classifier", "classifier.out_proj", "score")
        for key in (f"{_PREFIX}{head}.weight" for head in heads):
            if key in self._weights and self._weights[key].ndim == 2:
                config.num_labels = len(self._weights[key])

    def merged_into(self, net: nn.Module) -> Any:
        import peft

        wrapped = peft.get_peft_model(net, self._config)
        expected = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False)
        # peft would leave a missing weight as it starts, and pass over a spare one.
        missing = sorted(expected.keys() - self._weights.keys())
        with warnings.catch_warnings(action="ignore"):
            spare = [] if missing else peft.set_peft_model_state_dict(wrapped, self._weights).unexpected_keys
        # With bias="all", peft saves a head's bias under a second name too.
        spare = [
            key
            for key in spare
            if ".modules_to_save." not in key or key.replace(".modules_to_save", "") not in expected
        ]
        if missing or spare:
            raise UQError(
                f"The adapter in {self.folder} does not fit {self.base}: "
                f"{'missing' if missing else 'unexpected'}: {listing(missing or sorted(spare), 5)}.",
                "Check that it names the model that it was trained on.",
            )
        # peft froze the base, which would keep every method from it.
        return wrapped.eval().merge_and_unload().requires_grad_(True)
