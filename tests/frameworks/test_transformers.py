import pickle
from importlib import import_module
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import abele
import poptorch
from abele.integrations import dynamo

pytestmark = pytest.mark.long

WORDS = {"vocab_size": 50, "initializer_range": 0.5, "pad_token_id": 0}
ENDLESS = WORDS | {"bos_token_id": 1, "eos_token_id": None}
STATIC = {"max_new_tokens": 20, "cache_implementation": "static"}


def gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_positions=64, n_embd=16, n_layer=1, n_head=2, **ENDLESS)
    return transformers.GPT2LMHeadModel(config).eval()


def llama():
    torch.manual_seed(0)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(
        hidden_size=16, intermediate_size=32, num_hidden_layers=2, **heads, **ENDLESS
    )
    return transformers.LlamaForCausalLM(config).eval()


def generated(model, seed, **options):
    torch.manual_seed(seed)
    prompts = torch.randint(2, 50, (2, 5))
    prompts[0, : seed + 1] = 0
    return model.generate(prompts, attention_mask=prompts != 0, **options)


def assert_same_tokens(model, fast, **options):
    for seed in range(2):
        expected = generated(model, seed, **options)
        assert len(expected[:, 5:].unique()) > 3
        assert torch.equal(generated(fast, seed, **options), expected)


def test_generate_gives_eagers_greedy_tokens(backend):
    fast = abele.compile(model := gpt2(), strict=True)
    assert_same_tokens(model, fast, **STATIC)
    assert abele.explain(fast).compiled_calls >= 36, abele.explain(fast)


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"num_beams": 2}], ids=str)
def test_llama_with_each_way_of_choosing_tokens(options):
    fast = abele.compile(model := llama(), strict=True)
    assert_same_tokens(model, fast, **STATIC, **options)
    assert abele.explain(fast).compiled_calls >= 34, abele.explain(fast)


def test_a_static_cache_may_come_from_the_models_settings():
    fast = abele.compile(model := gpt2(), strict=True)
    model.generation_config.cache_implementation = "static"
    assert_same_tokens(model, fast, max_new_tokens=8)
    assert abele.explain(fast).compiled_calls >= 12, abele.explain(fast)


def test_a_growing_cache_runs_eagerly_and_says_so():
    fast = abele.compile(model := gpt2())
    with pytest.warns(abele.EagerWarning, match="cache_implementation"):
        assert_same_tokens(model, fast, max_new_tokens=8)
    assert abele.explain(fast).captures == 0
    with pytest.raises(abele.CaptureError, match="cache_implementation"):
        generated(abele.compile(model, strict=True), 0, max_new_tokens=8)


def test_generate_through_peft_names_a_cure_that_works():
    config = LoraConfig(
        task_type="CAUSAL_LM", r=2, target_modules=["v_proj"], init_lora_weights=False
    )
    model = get_peft_model(llama(), config).eval()
    with pytest.warns(abele.EagerWarning, match="get_base_model"):
        assert_same_tokens(model, abele.compile(model), **STATIC)
    fast = abele.compile(model.get_base_model(), strict=True)
    assert_same_tokens(model, fast, **STATIC)
    assert abele.explain(fast).compiled_calls >= 36, abele.explain(fast)


def classifier():
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(dim=16, n_layers=1, n_heads=2, hidden_dim=32, **WORDS)
    return transformers.DistilBertForSequenceClassification(config)


def with_lora():
    config = LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["q_lin", "v_lin"])
    return get_peft_model(classifier(), config)


def padded(rows):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    labels = torch.tensor([row["labels"] for row in rows])
    batch = {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}
    return transformers.BatchEncoding(batch)


def trainer_for(model, folder, lengths=(6,), **options):
    """It makes 32 calls of `training_step`."""
    generator = torch.Generator().manual_seed(0)
    texts = [
        torch.randint(1, 50, (lengths[n % len(lengths)],), generator=generator) for n in range(32)
    ]
    rows = [{"input_ids": ids, "labels": n % 2} for n, ids in enumerate(texts)]
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        num_train_epochs=2,
        learning_rate=1e-3,
        adam_epsilon=1e-4,
        logging_steps=4,
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    return transformers.Trainer(model, arguments, padded, train_dataset=rows, eval_dataset=rows)


def assert_alike(eager, ours):
    torch.testing.assert_close(
        ours.model.state_dict(), eager.model.state_dict(), rtol=1e-4, atol=2e-5
    )
    logs = [
        [
            x[key]
            for x in trainer.state.log_history
            for key in ("loss", "grad_norm", "learning_rate", "eval_loss")
            if key in x
        ]
        for trainer in (eager, ours)
    ]
    assert logs[0] and logs[1] == pytest.approx(logs[0], rel=1e-3)


def train_both(build, **options):
    (eager := trainer_for(build(), "eager", **options)).train()
    (ours := abele.compile(trainer_for(build(), "ours", **options), strict=True)).train()
    assert_alike(eager, ours)
    return abele.explain(ours)


def test_training_is_eagers(backend):
    steps = train_both(classifier)
    assert steps["training_step"].compiled_calls == 30, steps
    assert steps["_clip_grad_norm"].compiled_calls == 30, steps
    assert steps["optimizer.step"].compiled_calls == 30, steps


def test_label_smoothing_with_another_optimizer():
    steps = train_both(classifier, label_smoothing_factor=0.2, optim="sgd", warmup_steps=4)
    assert steps["training_step"].compiled_calls == 30, steps
    assert steps["optimizer.step"].compiled_calls >= 29, steps


def test_a_second_run_goes_on_with_the_same_code():
    eager, ours = trainer_for(classifier(), "eager"), trainer_for(classifier(), "ours")
    for trainer in eager, abele.compile(ours, strict=True):
        for _ in range(2):
            torch.manual_seed(0)
            trainer.train()
    assert_alike(eager, ours)
    assert all(step.compiled_calls >= 60 for step in abele.explain(ours).values())
    assert b"abele" not in pickle.dumps(ours.optimizer.optimizer)


def test_as_the_trainers_torch_compile_backend(monkeypatch):
    import_module("abele.integrations.accelerate")
    graphs, make = [], dynamo.CompiledGraph
    monkeypatch.setattr(dynamo, "CompiledGraph", lambda *x: graphs.append(make(*x)) or graphs[-1])
    options = {"lengths": (4, 6), "save_steps": 16}
    (eager := trainer_for(with_lora(), "eager", **options)).train()
    (ours := trainer_for(with_lora(), "ours", torch_compile_backend="abele", **options)).train()
    assert_alike(eager, ours)
    assert sum(abele.explain(graph).compiled_calls for graph in graphs) >= 26
    resumed = trainer_for(with_lora(), "resumed", **options)
    resumed.train(resume_from_checkpoint="ours/checkpoint-16")
    assert_alike(ours, resumed)


def test_an_executor_of_poptorchs_names_the_cure():
    with pytest.raises(AttributeError, match=r"abele\.compile\(trainer\)"):
        trainer_for(poptorch.trainingModel(classifier()), "ours")
    executor = poptorch.inferenceModel(model := gpt2())
    with pytest.warns(abele.EagerWarning, match=r"generate runs eagerly.*abele\.compile"):
        assert_same_tokens(model, executor, max_new_tokens=8)


def test_lora_with_accumulation_and_evaluation():
    steps = train_both(with_lora, gradient_accumulation_steps=2, eval_strategy="epoch")
    assert steps["training_step"].compiled_calls >= 26, steps
    assert steps["prediction_step"].compiled_calls >= 28, steps
    assert steps["optimizer.step"].compiled_calls == 14, steps


def test_padding_that_varies():
    steps = train_both(classifier, lengths=(4, 6))
    assert steps["training_step"].compiled_calls >= 26, steps


def test_a_causal_model_is_trained():
    def rows_of(trainer):
        for row in trainer.train_dataset:
            row["labels"] = row["input_ids"].tolist()
        return trainer

    (eager := rows_of(trainer_for(llama(), "eager"))).train()
    (ours := abele.compile(rows_of(trainer_for(llama(), "ours")), strict=True)).train()
    assert_alike(eager, ours)
    assert abele.explain(ours)["training_step"].compiled_calls >= 28, abele.explain(ours)


def test_checkpoints_resume_with_and_without_abele():
    whole = abele.compile(trainer_for(classifier(), "whole", save_steps=16), strict=True)
    whole.train()
    assert not any(b"abele." in x.read_bytes() for x in Path("whole/checkpoint-16").iterdir())
    eager = trainer_for(classifier(), "eager")
    ours = abele.compile(trainer_for(classifier(), "ours"), strict=True)
    for trainer in eager, ours:
        trainer.train(resume_from_checkpoint="whole/checkpoint-16")
        assert_alike(whole, trainer)
    assert abele.explain(ours)["training_step"].compiled_calls == 14


def test_a_version_without_a_step_is_reported(monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "_clip_grad_norm")
    with pytest.warns(abele.EagerWarning, match="_clip_grad_norm runs eagerly.*this version"):
        abele.compile(trainer_for(classifier(), "ours"))


def test_generate_in_inference_mode():
    fast = abele.compile(model := llama(), strict=True)
    with torch.inference_mode():
        assert_same_tokens(model, fast, **STATIC)
    assert abele.explain(fast).compiled_calls >= 34, abele.explain(fast)


def test_predicting_with_generate_is_left_to_transformers():
    arguments = transformers.Seq2SeqTrainingArguments(use_cpu=True, predict_with_generate=True)
    trainer = abele.compile(transformers.Seq2SeqTrainer(llama(), arguments), strict=True)
    rows = [{"input_ids": [n + 2, 3]} for n in range(24)]
    assert trainer.predict(rows, max_new_tokens=2).predictions.shape[0] == 24
    assert not abele.explain(trainer)
