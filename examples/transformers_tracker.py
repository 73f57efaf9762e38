"""Let TRADI follow transformers' Trainer, then calibrate and save the model.

python examples/transformers_tracker.py distilbert/distilbert-base-uncased-finetuned-sst-2-english train.csv val.csv runs/

Each table has the columns text and label, and a label is one of the model's class names.
"""

import sys
from pathlib import Path

import pandas as pd
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

import uqconvert as uq


def train(name: str, train_file: str, val_file: str, folder: str) -> Path:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = uq.convert(AutoModelForSequenceClassification.from_pretrained(name), "tradi")
    classes = [each.lower() for each in model.class_names]
    rows = [
        {**tokenizer(row.text, truncation=True), "labels": classes.index(row.label.lower())}
        for row in pd.read_csv(train_file).itertuples()
    ]
    trainer = Trainer(model, TrainingArguments(folder), train_dataset=rows, processing_class=tokenizer)
    model.attach(trainer.create_optimizer())  # The one line that the run needs.
    trainer.train()
    uq.save(uq.calibrate(model.eval(), val_file), file := Path(folder) / "classifier.tradi.safetensors")
    return file


if __name__ == "__main__":
    print(f"Saved {train(*sys.argv[1:])}")
