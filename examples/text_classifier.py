"""From CSV files to a decision in onnxruntime: accept with at most 5% errors, and flag off-topic text.

    python examples/text_classifier.py val.csv

The file has a column of film reviews and a column of labels, positive or negative, and several hundred rows.
It needs the `transformers` and `onnx` extras.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import transformers
from tokenizers import Tokenizer

import uqconvert as uq

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = [
    "a warm , funny and wholly engaging film .",
    "it 's not bad , but it 's not quite good either .",
    "what is the interest rate on my savings account",
]


def ship(name: str, val: Path, folder: Path, max_error: float = 0.05) -> Path:
    net = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    model = uq.calibrate(uq.convert(net, "source"), val, max_error=max_error)
    uq.save(model, folder / "sentiment.safetensors")
    uq.export(model, folder / "sentiment.onnx", decisions=True)
    return folder / "sentiment.onnx"


def decide(path: Path, texts: list[str]) -> list[dict[str, Any]]:
    """This needs neither torch nor uqconvert: the export holds its tokenizer."""
    session = onnxruntime.InferenceSession(path)
    about = json.loads(session.get_modelmeta().custom_metadata_map["uqconvert"])
    tokenizer, settings = Tokenizer.from_str(about["tokenizer.json"]), about["preprocessing"]
    tokenizer.enable_padding(pad_id=settings["pad_id"])
    tokenizer.enable_truncation(settings["max_length"])
    encoded = tokenizer.encode_batch(texts)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    batch = {name: np.array([getattr(each, fields[name]) for each in encoded]) for name in settings["inputs"]}
    outputs = zip(texts, *session.run(["probs", "accepted", "is_ood"], batch), strict=True)
    return [
        {
            "text": text,
            "class": about["class_names"][probs.argmax()],
            "accepted": bool(accepted),
            "is_ood": bool(is_ood),
        }
        for text, probs, accepted, is_ood in outputs
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("val", type=Path)
    print(*decide(ship(MODEL, parser.parse_args().val, Path()), TEXTS), sep="\n")
