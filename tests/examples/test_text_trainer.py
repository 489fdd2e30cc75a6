"""The Hugging Face example, on a pretrained model that it downloads."""

import copy
import csv
import json
import subprocess
import sys

import pytest
import torch

import haframe_fast as hf
from tests.support import relative_error

pytestmark = pytest.mark.slow

WORDS = {
    "dog": ["puppy", "beagle", "terrier", "poodle"],
    "cat": ["kitten", "tabby", "siamese cat", "tomcat"],
    "fruit": ["apple", "banana", "mango", "peach"],
    "bread": ["baguette", "toast", "bagel", "loaf"],
}
ROWS = [(f"{start} {word}", name) for name in WORDS for word in WORDS[name] for start in ("a", "my")]
EDGES = [
    ("all", "pet"),
    ("all", "food"),
    ("pet", "dog"),
    ("pet", "cat"),
    ("food", "fruit"),
    ("food", "bread"),
]
SERVE_ALONE = """
import json, sys
sys.modules["haframe_fast"] = None  # importing it now fails
import transformers
print(json.dumps(transformers.pipeline("text-classification", sys.argv[1], device="cpu")(sys.argv[2:])))
"""


@pytest.fixture(scope="module")
def transformers(require):
    require("accelerate")
    return require("transformers")


def test_the_saved_model_serves_without_the_package(transformers, example, tmp_path):
    for name, rows in {
        "texts.csv": [("text", "label"), *ROWS],
        "tree.csv": [("parent", "child"), *EDGES],
    }.items():
        with (tmp_path / name).open("w", newline="") as file:
            csv.writer(file).writerows(rows)
    arguments = [tmp_path / "texts.csv", tmp_path / "tree.csv", "--output", tmp_path, "--epochs", 4]
    arguments += ["--accumulate", 1, "--learning-rate", 3e-4]
    trainer = example("train_text_trainer.py")["main"](list(map(str, arguments)))
    texts, names = zip(*ROWS)
    served = json.loads(
        subprocess.check_output([sys.executable, "-c", SERVE_ALONE, tmp_path / "model", *texts])
    )
    assert tuple(row["label"] for row in served) == names
    trained = torch.tensor(trainer.predict(trainer.train_dataset).predictions).softmax(1).amax(1)
    assert [row["score"] for row in served] == pytest.approx(trained.tolist(), abs=1e-4)

    trainer.model.model.save_pretrained(tmp_path / "unfolded")
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "unfolded")


@pytest.mark.parametrize("count", [32, 27])
def test_accumulated_batches_give_the_loss_and_gradient_of_one(transformers, example, tmp_path, count):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.BertConfig(
        vocab_size=20, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **sizes
    )
    frame = hf.build_frame(hf.Taxonomy.from_edges(EDGES), gamma=2.0)
    model = example("train_text_trainer.py")["WithFrameLoss"](
        transformers.BertForSequenceClassification(config), frame
    )
    tokens, labels = torch.randint(20, (count, 5)), torch.randint(4, (count,))
    settings = transformers.TrainingArguments(
        tmp_path,
        max_steps=1,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=4,
        optim="sgd",
        learning_rate=1.0,
        max_grad_norm=0,
        remove_unused_columns=False,
        report_to="none",
        use_cpu=True,
    )
    rows = [{"input_ids": row, "labels": label} for row, label in zip(tokens, labels)]
    stepped, layer = copy.deepcopy(model), model.model.classifier
    reported = transformers.Trainer(stepped, settings, train_dataset=rows).train().training_loss

    features = torch.nn.functional.linear(model.model.bert(tokens).pooler_output, *layer.parameters())
    loss = hf.fixed_frame_loss(features, labels, frame, layer.alpha)
    grad = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])
    before, after = (torch.nn.utils.parameters_to_vector(each.parameters()) for each in (model, stepped))
    assert reported == pytest.approx(loss.item(), rel=1e-5)
    assert relative_error(before - after, grad) < 1e-5

    resumed = transformers.Trainer(model, settings, train_dataset=rows)
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(model.model.classifier.feature_weight, stepped.model.classifier.feature_weight)
