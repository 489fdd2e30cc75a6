"""The Hugging Face example, on a pretrained model that it downloads."""

import pytest
import torch

from tests.examples.libraries import require
from tests.examples.texts import write_texts


@pytest.mark.slow
def test_it_learns_and_its_model_serves_in_a_pipeline(example, tmp_path):
    require("accelerate")
    transformers = require("transformers")
    texts, names = zip(*write_texts(tmp_path, ["a", "my"]))
    arguments = [tmp_path / "texts.csv", tmp_path / "taxonomy.csv", "--output", tmp_path, "--epochs", 4]
    arguments += ["--accumulate", 1, "--learning-rate", 3e-4]
    trainer = example("train_text_trainer.py")["main"](list(map(str, arguments)))

    served = transformers.pipeline("text-classification", str(tmp_path / "model"), device="cpu")(list(texts))
    assert tuple(row["label"] for row in served) == names
    trained = torch.tensor(trainer.predict(trainer.train_dataset).predictions).softmax(1).amax(1)
    assert [row["score"] for row in served] == pytest.approx(trained.tolist(), abs=1e-4)
