"""Transformers' models and its Trainer. `benchmarks/muon_groups.py` goes through all the models."""

import copy
import inspect

import pytest
import torch
from helpers import OPTIMIZERS

import headway

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SMALL = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def build(name, **settings):
    import transformers

    kind = getattr(transformers, name)
    return kind(kind.config_class(**settings))


def left_to_adam(model):
    groups = [group for group in headway.muon_groups(model) if not group["orthogonalize"]]
    named = (x for g in groups for x in zip(g["param_names"], g["params"], strict=True))
    return {name for name, x in named if x.squeeze().ndim > 1 and "embed" not in name}


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("Wav2Vec2ForCTC", {}, {"lm_head.weight"}),
        (
            "GPT2ForTokenClassification",
            {},
            {"transformer.wte.weight", "transformer.wpe.weight", "classifier.weight"},
        ),
        (
            "BartForSequenceClassification",
            {},
            {"model.shared.weight", "classification_head.out_proj.weight"},
        ),
        (
            "DeiTForImageClassificationWithTeacher",
            {},
            {"cls_classifier.weight", "distillation_classifier.weight"},
        ),
        ("MixtralForCausalLM", SMALL, {"lm_head.weight"}),
        (
            "MambaForCausalLM",
            {"num_hidden_layers": 1},
            {"backbone.layers.0.mixer.A_log", "backbone.layers.0.mixer.conv1d.weight"},
        ),
    ],
)
def test_only_tables_heads_and_the_like_are_left_to_adam(name, settings, expected):
    with torch.device("meta"):
        assert left_to_adam(build(name, num_labels=7, **settings)) == expected


def test_adapters_are_orthogonalized_except_on_an_embedding():
    import peft

    config = peft.LoraConfig(r=3, target_modules=["embed_tokens", "k_proj", "up_proj"])
    model = peft.get_peft_model(build("LlamaForCausalLM", **SMALL), config)
    hidden, _ = headway.muon_groups(model)
    adapters = {name for name, x in model.named_parameters() if x.requires_grad}
    assert adapters & {*hidden["param_names"]} == {x for x in adapters if "embed" not in x}


def trainer_for(model, folder, **arguments):
    from transformers import Trainer, TrainingArguments

    arguments = {"learning_rate": 0.01, "weight_decay": 0.3, "adam_epsilon": 1e-3} | arguments
    arguments |= {"adam_beta1": 0.7, "adam_beta2": 0.8, "max_steps": 3, "save_strategy": "no"}
    tokens = torch.randint(32, (16, 8), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": x, "labels": x} for x in tokens]
    return Trainer(model, TrainingArguments(folder, use_cpu=True, **arguments), train_dataset=data)


def test_without_the_trend_a_trainer_ends_where_its_own_adamw_does(tmp_path):
    model = build("LlamaForCausalLM", **SMALL)
    ours, theirs = trainer_for(model, tmp_path), trainer_for(copy.deepcopy(model), tmp_path)
    headway.use_in_trainer(ours, headway.AdamWT, trend=False)
    for trainer in ours, theirs:
        trainer.train()
    torch.testing.assert_close(model.state_dict(), theirs.model.state_dict())


@pytest.mark.parametrize("name", sorted({"Muon", *(name for name, _ in OPTIMIZERS.values())}))
def test_every_optimizer_gets_the_training_arguments(name, tmp_path):
    trainer = trainer_for(build("MixtralForCausalLM", **SMALL), tmp_path)
    headway.use_in_trainer(trainer, kind := getattr(headway, name))
    groups = trainer.create_optimizer().param_groups
    of = {name: group for group in groups for name in group["param_names"]}
    assert of.keys() == dict(trainer.model.named_parameters()).keys()
    assert {group["lr"] for group in groups} == {0.01}
    assert all(x["weight_decay"] == 0.3 * ("norm" not in key) for key, x in of.items())
    prefix = "adamw_" * (name == "Muon")
    if f"{prefix}betas" in inspect.signature(kind).parameters:
        assert {(x[f"{prefix}betas"], x[f"{prefix}eps"]) for x in groups} == {((0.7, 0.8), 1e-3)}
    if "Muon" in name:
        assert not any(
            of[x]["orthogonalize"] for x in ("lm_head.weight", "model.embed_tokens.weight")
        )
        assert of["model.layers.0.mlp.experts.down_proj"]["stacked"]


def test_settings_that_would_be_ignored_are_refused(tmp_path):
    model = build("LlamaForCausalLM", **SMALL)
    with pytest.raises(ValueError, match="lr comes from TrainingArguments"):
        headway.use_in_trainer(trainer_for(model, tmp_path), headway.MuonT, lr=0.1)
    with pytest.raises(ValueError, match="optim_args"):
        headway.use_in_trainer(trainer_for(model, tmp_path, optim_args="a=1"), headway.MuonT)
