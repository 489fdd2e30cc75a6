"""Fine-tune a text classifier with Hugging Face's Trainer and the whole HAFrame loss.

    python examples/train_text_trainer.py TEXTS.csv TAXONOMY --output runs/text

TEXTS.csv has the columns `text` and `label`, a class name. OUTPUT/model then serves without this package:

    transformers.pipeline("text-classification", "runs/text/model")
"""

from __future__ import annotations

import argparse
import csv
from pathlib import Path

import transformers

import haframe_fast as hf


def main(argv: list[str] | None = None) -> transformers.Trainer:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("texts", type=Path)
    parser.add_argument("taxonomy", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--gamma", type=float, default=3.0)
    parser.add_argument("--epochs", type=float, default=3)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--accumulate", type=int, default=4, help="batches in a step")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    args = parser.parse_args(argv)

    with args.texts.open(encoding="utf-8-sig", newline="") as file:
        texts, names = zip(*((row["text"], row["label"]) for row in csv.DictReader(file)))
    taxonomy = hf.Taxonomy.read(args.taxonomy, classes=sorted(set(names)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    rows = [
        {**tokenizer(text, truncation=True), "labels": label}
        for text, label in zip(texts, taxonomy.encode(names).tolist())
    ]

    transformers.set_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(args.model)
    hf.replace_head(model, taxonomy, gamma=args.gamma)
    settings = transformers.TrainingArguments(
        output_dir=str(args.output),
        num_train_epochs=args.epochs,
        per_device_train_batch_size=args.batch_size,
        gradient_accumulation_steps=args.accumulate,
        learning_rate=args.learning_rate,
        report_to="none",
    )
    trainer = transformers.Trainer(model, settings, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    trainer.save_model(str(args.output / "model"))
    return trainer


if __name__ == "__main__":
    main()
