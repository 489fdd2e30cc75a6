"""Hugging Face models, from tiny configs."""

import copy
import io
import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import haframe_fast as hf
from tests.adoption.checks import CLASSES, TAXONOMY, assert_close, gradient, train, whole_loss
from tests.examples.libraries import require
from tests.support import relative_error

transformers, peft = require("transformers"), require("peft")
Classifier = transformers.AutoModelForSequenceClassification

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
SETTINGS = {
    "bert": {**SIZES, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "distilbert": {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 16},
    "roberta": SIZES,
    "qwen2": {**SIZES, "num_key_value_heads": 1},
    "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2},
}
WORDS = ["[PAD]", *"abcdefghijk"]
TOKENS = torch.tensor([[1, 2, 3, 4], [5, 6, 0, 0], [7, 8, 9, 0], [10, 11, 1, 5]])
BATCH = {"input_ids": TOKENS, "attention_mask": (TOKENS != 0).long()}
LABELS = torch.tensor([0, 4, 2, 1])


def tiny(family, auto=Classifier, **settings):
    settings = {"vocab_size": len(WORDS), "pad_token_id": 0, **SETTINGS[family], **settings}
    return auto.from_config(transformers.AutoConfig.for_model(family, **settings))


def with_lora(model, **settings):
    settings = {"task_type": "SEQ_CLS", "r": 2, "target_modules": "all-linear", **settings}
    return peft.get_peft_model(model, peft.LoraConfig(**settings))


def adopted(family, lora=None, taxonomy=TAXONOMY):
    """A model and its layer. `lora` is None, or whether PEFT comes "before" or "after" the adoption."""
    torch.manual_seed(0)
    model = tiny(family)
    model = with_lora(model) if lora == "before" else model
    layer = hf.replace_head(model, taxonomy)
    return with_lora(model) if lora == "after" else model, layer


SERVE_ALONE = """
import json, sys
sys.modules["haframe_fast"] = None  # importing it now fails
import torch, transformers
results = []
for folder in sys.argv[2:]:
    opened = transformers.AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
    assert not any(opened[1].values()), opened[1]
    logits = opened[0](**{key: torch.tensor(value) for key, value in json.loads(sys.argv[1]).items()}).logits
    results.append([logits.tolist(), transformers.pipeline("text-classification", folder)("a b c d")[0]])
print(json.dumps(results))
"""


@pytest.mark.slow
def test_trained_models_serve_without_the_package(tmp_path):
    tokenizers = require("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer, expected = transformers.PreTrainedTokenizerFast(tokenizer_object=words), {}
    for family, lora in [*((family, None) for family in SETTINGS), ("qwen2", "after")]:
        model, folder = adopted(family, lora)[0], str(tmp_path / f"{family} {lora}")
        train(model, lambda model=model: model(**BATCH, labels=LABELS).loss)
        expected[folder] = model(**BATCH).logits
        (model.merge_and_unload() if lora else model).save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    batch = json.dumps({key: value.tolist() for key, value in BATCH.items()})
    served = json.loads(subprocess.check_output([sys.executable, "-c", SERVE_ALONE, batch, *expected]))
    for (logits, answer), (folder, wanted) in zip(served, expected.items(), strict=True):
        assert_close(torch.tensor(logits), wanted)
        tokens = transformers.AutoTokenizer.from_pretrained(folder)("a b c d", return_tensors="pt").input_ids
        score, label = Classifier.from_pretrained(folder)(tokens).logits[0].softmax(0).max(0)
        assert answer == {"label": CLASSES[label], "score": pytest.approx(score.item(), abs=1e-5)}


@pytest.mark.parametrize("lora", [None, "before", "after"])
@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "qwen2"])
def test_the_loss_is_the_whole_loss(family, lora):
    model, layer = adopted(family, lora)
    layer.alpha = 0.3
    output = model.eval()(**BATCH, labels=LABELS)
    assert list(output)[:2] == ["loss", "logits"]
    expected = whole_loss(layer, model(**BATCH).logits, LABELS, alpha=0.3)
    assert_close(output.loss, expected)
    assert relative_error(gradient(model, output.loss), gradient(model, expected)) < 1e-4
    assert (layer.feature_bias is None) == (family == "qwen2")
    assert (model.num_labels, model.config.id2label[3], model.config.label2id["oak"]) == (5, "oak", 3)


def test_a_model_is_not_saved_under_the_names_of_a_former_layer(tmp_path):
    model, layer = adopted("bert")
    frame = hf.build_frame(hf.Taxonomy.from_paths(["rock", "tree > fir", "pet > cat"]), gamma=2.0)
    expected = model.eval()(**BATCH).logits[:, [4, 2, 0]]
    model.classifier = layer.with_frame(frame)
    with pytest.raises(ValueError, match=r"replace_head\(model, frame\)"):
        model.save_pretrained(tmp_path)
    hf.replace_head(model, frame)
    model.config.id2label[0] = "a rock"
    model.save_pretrained(tmp_path)
    served = Classifier.from_pretrained(tmp_path)
    assert list(served.config.id2label.values()) == ["a rock", "fir", "cat"]
    assert_close(served(**BATCH).logits, expected)


def test_every_way_to_give_labels():
    model, layer = adopted("bert")
    loss, logits = model(**BATCH, labels=LABELS, return_dict=False)
    assert_close(loss, whole_loss(layer, logits, LABELS))
    assert model(TOKENS, BATCH["attention_mask"], None, None, None, LABELS).loss == loss
    assert model(**BATCH, labels=LABELS[:, None]).loss == loss
    mixed = torch.eye(5)[LABELS] * 0.5 + 0.1
    assert_close(model(**BATCH, labels=mixed).loss, whole_loss(layer, logits, mixed))
    with pytest.raises(ValueError, match="not for several labels"):
        model(**BATCH, labels=torch.ones(4, 5))


def test_a_token_classifier_ignores_padding():
    model = tiny("bert", transformers.AutoModelForTokenClassification)
    layer, labels = hf.replace_head(model, TAXONOMY), torch.where(TOKENS == 0, -100, TOKENS % 5)
    output = model(**BATCH, labels=labels)
    assert_close(output.loss, whole_loss(layer, output.logits, labels))


@pytest.mark.parametrize("kind", ["vit without labels", "distilled deit", "timm convolution"])
def test_image_classifiers(kind, tmp_path):
    if kind == "timm convolution":
        require("timm")
        config = transformers.TimmWrapperConfig(architecture="dla46_c")
    elif kind == "distilled deit":
        architectures = ["DeiTForImageClassificationWithTeacher"]
        config = transformers.DeiTConfig(image_size=32, architectures=architectures, **SIZES)
    else:
        config = transformers.ViTConfig(image_size=32, num_labels=0, **SIZES)
    auto, images = transformers.AutoModelForImageClassification, torch.randn(4, 3, 32, 32)
    model = auto.from_config(config).eval()
    layer = hf.replace_head(model, TAXONOMY)
    output = model(images, labels=LABELS)
    assert_close(output.loss, whole_loss(layer, output.logits, LABELS))
    model.save_pretrained(tmp_path)
    assert_close(auto.from_pretrained(tmp_path)(images).logits, output.logits)


def test_a_head_as_wide_as_the_labels_keeps_its_hidden_layer():
    model = tiny("roberta", num_labels=16)
    assert hf.replace_head(model, TAXONOMY) is model.classifier.out_proj
    assert type(model.classifier.dense) is torch.nn.Linear


def test_class_names_carry_the_logits():
    names = ["oak", "rock", "dog", "cat", "fir"]
    model = tiny("bert", id2label=dict(enumerate(names)))
    logits, config = model(**BATCH).logits, model.config
    hf.replace_head(model, TAXONOMY)
    assert_close(model(**BATCH).logits, logits[:, [names.index(name) for name in CLASSES]])
    assert list(config.id2label.values()) == names  # another model may share it
    assert model.bert.config is model.config

    model = tiny("bert", id2label=dict(enumerate([*names[:4], "elm"])))
    with pytest.raises(ValueError, match="'cat' is the model's label 3 and the frame's 0"):
        hf.replace_head(model, TAXONOMY, keep_logits=True)


def settings(folder, **changes):
    fixed = {"per_device_train_batch_size": 8, "report_to": "none", "use_cpu": True, "disable_tqdm": True}
    return transformers.TrainingArguments(folder, **{**fixed, **changes})


def rows(count, shape=()):
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(1, len(WORDS), (count, 5), generator=generator)
    labels = torch.randint(5, (count, *shape), generator=generator)
    return tokens, labels


def dataset(tokens, labels):
    return [{"input_ids": row, "labels": label} for row, label in zip(tokens, labels)]


@pytest.mark.parametrize("case", ["bert", "qwen2", "lora", "tokens", "probabilities"])
def test_accumulated_batches_give_the_loss_and_gradient_of_one(case, tmp_path):
    model, layer = adopted("qwen2" if case == "qwen2" else "bert", "after" if case == "lora" else None)
    tokens, labels = rows(27)  # the last batch is short
    if case == "tokens":
        model = tiny("bert", transformers.AutoModelForTokenClassification)
        layer, labels = hf.replace_head(model, TAXONOMY), torch.where(tokens > 7, -100, rows(27, (5,))[1])
    if case == "probabilities":
        labels = torch.eye(5)[labels] * 0.5 + 0.1
    loss = whole_loss(layer, model(input_ids=tokens).logits, labels)
    grad, trained = gradient(model, loss), [each for each in model.parameters() if each.requires_grad]
    before = torch.nn.utils.parameters_to_vector(trained)

    step = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "save_strategy": "no"}
    arguments = settings(tmp_path, gradient_accumulation_steps=4, **step)
    result = transformers.Trainer(model, arguments, train_dataset=dataset(tokens, labels)).train()
    assert result.training_loss == pytest.approx(loss.item(), rel=1e-5)
    assert relative_error(before - torch.nn.utils.parameters_to_vector(trained), grad) < 1e-4


@pytest.mark.parametrize(("family", "lora"), [("bert", None), ("qwen2", None), ("roberta", "after")])
def test_a_resumed_run_equals_an_unbroken_one(family, lora, tmp_path):
    def run(checkpoint=None, taxonomy=TAXONOMY):
        model = adopted(family, lora, taxonomy)[0]
        arguments = settings(tmp_path, max_steps=4, save_steps=2, learning_rate=0.01)
        transformers.Trainer(model, arguments, train_dataset=dataset(*rows(32))).train(checkpoint)
        return model.eval()(**BATCH).logits

    whole = run()
    assert torch.equal(run(str(tmp_path / "checkpoint-2")), whole)
    if not lora:
        assert_close(Classifier.from_pretrained(tmp_path / "checkpoint-4")(**BATCH).logits, whole)
    other = hf.Taxonomy.from_paths(["pet > dog", "pet > cat", "tree > fir", "tree > oak", "rock"])
    with pytest.raises(hf.FrameError, match="with_frame"):
        run(str(tmp_path / "checkpoint-2"), other)


def test_trainer_may_not_replace_the_loss_unasked(tmp_path):
    arguments = settings(tmp_path, label_smoothing_factor=0.1)
    with pytest.raises(ValueError, match="give label_smoothing= to replace_head"):
        transformers.Trainer(adopted("bert")[0], arguments, train_dataset=dataset(*rows(8))).train()


@pytest.mark.parametrize("lora", ["before", "after"])
@pytest.mark.parametrize("family", ["roberta", "qwen2"])
def test_an_adapter_loads_into_a_plain_model(family, lora, tmp_path):
    model = adopted(family, lora)[0]
    train(model, lambda: model(**BATCH, labels=LABELS).loss)
    logits = model(**BATCH).logits
    model.save_pretrained(tmp_path)
    base = tiny(family, num_labels=5)
    base.base_model.load_state_dict(adopted(family)[0].base_model.state_dict())
    assert_close(peft.PeftModel.from_pretrained(base, tmp_path).eval()(**BATCH).logits, logits)


def test_a_head_that_peft_would_not_save_is_refused():
    with pytest.raises(ValueError, match="modules_to_save"):
        hf.replace_head(with_lora(tiny("bert"), task_type=None), TAXONOMY)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_saved_model_goes_back_into_an_adopted_one(dtype, tmp_path):
    model, other = tiny("bert").to(dtype), tiny("bert").to(dtype)
    layer, loaded = hf.replace_head(model, TAXONOMY), hf.replace_head(other, TAXONOMY)
    model.save_pretrained(tmp_path)
    other.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_close(loaded.feature_weight, layer.feature_weight)

    opened, logits = Classifier.from_pretrained(tmp_path), model(**BATCH).logits
    hf.replace_head(opened, TAXONOMY)
    assert opened.dtype == dtype
    assert relative_error(opened(**BATCH).logits, logits) < 16 * torch.finfo(dtype).eps


def test_copies_are_models_of_their_own():
    model, layer = adopted("bert")
    loss, file = model(**BATCH, labels=LABELS).loss, io.BytesIO()
    torch.save(model, file)
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    folded, logits = hf.fold_frame(model), model(**BATCH).logits
    layer.alpha = 0.0
    layer.reset_parameters()
    assert [each(**BATCH, labels=LABELS).loss for each in copies] == [loss, loss]
    assert type(folded) is transformers.BertForSequenceClassification
    assert_close(folded(**BATCH).logits, logits)


def test_a_model_behind_a_device_maps_hook_gets_the_loss():
    hooks, model = require("accelerate.hooks"), tiny("bert")
    hooks.add_hook_to_module(model, hooks.AlignDevicesHook("cpu"))
    layer = hf.replace_head(model, TAXONOMY)
    output = model(**BATCH, labels=LABELS)
    assert_close(output.loss, whole_loss(layer, output.logits, LABELS))


@pytest.mark.parametrize(
    ("auto", "settings", "options", "message"),
    [
        ("AutoModel", {}, {}, "BertModel is no classification model"),
        ("AutoModelForMaskedLM", {}, {}, "no classification model"),
        ("AutoModelForSequenceClassification", {"problem_type": "regression"}, {}, "problem_type"),
        ("AutoModelForSequenceClassification", {}, {"name": "bert.pooler"}, "the classifier is 'classifier'"),
    ],
)
def test_a_refusal_names_its_cause(auto, settings, options, message):
    with pytest.raises(ValueError, match=message):
        hf.replace_head(tiny("bert", getattr(transformers, auto), **settings), TAXONOMY, **options)


def test_prefix_tuning_gets_the_whole_loss():
    (model, layer), config = (
        adopted("bert"),
        peft.PrefixTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2),
    )
    plain = peft.get_peft_model(hf.fold_frame(model), config)
    model = peft.get_peft_model(model, config)
    model.prompt_encoder.load_state_dict(plain.prompt_encoder.state_dict())
    assert_close(model(**BATCH, labels=LABELS).loss, whole_loss(layer, plain(**BATCH).logits, LABELS))


def test_a_class_of_ones_own_is_served_by_its_config(tmp_path):
    class Tagger(transformers.BertPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.out, self.bert = torch.nn.Linear(16, config.num_labels), transformers.BertModel(config)
            self.post_init()

        def forward(self, input_ids, labels=None):
            return {"logits": self.out(self.bert(input_ids).pooler_output)}

    model = Tagger(tiny("bert").config)
    layer = hf.replace_head(model, TAXONOMY)
    model.save_pretrained(tmp_path)
    logits = Tagger.from_pretrained(tmp_path)(TOKENS)["logits"]
    assert_close(model(TOKENS, LABELS)["loss"], whole_loss(layer, logits, LABELS))


def test_a_head_whose_layers_follow_the_number_of_labels():
    def make(count):  # from ten labels on, it has a hidden layer
        config = transformers.LayoutLMv3Config(num_labels=count, vocab_size=20, **SIZES)
        return transformers.LayoutLMv3ForTokenClassification(config)

    model = make(2)
    assert hf.replace_head(model, TAXONOMY) is model.classifier
    with pytest.raises(ValueError, match="load it with num_labels=5"):
        hf.replace_head(make(10), TAXONOMY)
