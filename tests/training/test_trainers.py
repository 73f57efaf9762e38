"""Converted models under Lightning and transformers' Trainer, with their default settings."""

import copy
import inspect
import math
import pickle

import lightning
import pytest
import text_models
import torch
import transformers
from method_table import FIRST_CASE_OF_METHOD
from networks import filled, labelled, mlp
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import uqconvert as uq
from examples import lightning_tracker, transformers_tracker

FOLLOWERS = ("tradi", "swag", "snapshot", "sgmcmc")
FINETUNE_ONLY = ("ensemble", "hmc", "laplace", "mcbn")
TRAINABLE = ["source", "joined", *(name for name in FIRST_CASE_OF_METHOD if name not in FINETUNE_ONLY)]
X, Y = labelled(filled(mlp()), (6,), 40)
IDS = torch.randint(6, 20, (40, 6), generator=torch.Generator().manual_seed(0))
TOKENS = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}


def converted(name, make=lambda seed: filled(mlp(), seed), example=X[:2], **more):
    if name == "joined":
        return uq.convert([make(0), make(1)], "ensemble", example_input=example)
    options = FIRST_CASE_OF_METHOD[name].options_for(make(0)) if name != "source" else {}
    return uq.convert(make(0), name, example_input=example, **options | more)


def bert(name, net=None, **options):
    net = net or text_models.network(num_hidden_layers=1)
    return converted(name, lambda _: net, {key: value[:2] for key, value in TOKENS.items()}, **options)


def rows_of(**columns):
    return [
        {"unused": "text", **dict(zip(columns, row, strict=True))}
        for row in zip(*columns.values(), strict=True)
    ]


def assert_same_run(resumed, unbroken, fresh, x):
    assert not all(map(torch.equal, unbroken.parameters(), fresh.parameters()))
    assert_close(resumed.state_dict(), unbroken.state_dict(), atol=1e-6, rtol=1e-5)
    assert_close(resumed.sample(x), unbroken.sample(x))


class Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def on_train_batch_start(self, *_):
        # Lightning's checkpoint holds no generator.
        torch.manual_seed(self.global_step)

    def training_step(self, batch):
        return self.model.loss(*batch)

    def validation_step(self, batch):
        self.log("val_loss", F.cross_entropy(self.model(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.model.parameters(), 0.01, momentum=0.9)
        self.model.attach(optimizer)
        return optimizer


def fit(module, folder, epochs, checkpoint=None):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = lightning.Trainer(max_epochs=epochs, default_root_dir=folder, accelerator="cpu", **quiet)
    data = TensorDataset(X, Y)
    trainer.fit(module, DataLoader(data, 8), DataLoader(data, 40), ckpt_path=checkpoint)
    return trainer


@pytest.mark.parametrize("name", TRAINABLE)
def test_lightning_trains_validates_and_resumes(name, tmp_path):
    # The draws' BatchNorm statistics come from the latest inputs, which no checkpoint holds.
    fresh = converted(name, **{"start": "head"} if name in ("tradi", "swag") else {})
    unbroken, first, resumed = (Module(copy.deepcopy(fresh)) for _ in range(3))
    expected = fit(unbroken, tmp_path / "a", 2).callback_metrics["val_loss"]
    checkpoint = fit(first, tmp_path / "b", 1).checkpoint_callback.best_model_path
    assert_close(fit(resumed, tmp_path / "b", 2, checkpoint).callback_metrics["val_loss"], expected)
    assert_same_run(resumed.model, unbroken.model, fresh, X)
    model = uq.calibrate(resumed.model.eval(), labelled(filled(mlp()), (6,), 60), detector="entropy")
    uq.save(model, tmp_path / "m.safetensors")
    loaded = uq.load(tmp_path / "m.safetensors", [mlp()] * (2 if name in ("joined", "duo") else 1))
    assert_close(loaded.predict(X).probs, model.predict(X).probs)
    assert loaded.predict(X).prediction_set is not None


def trainer_for(model, folder, rows, **settings):
    usual = {"num_train_epochs": 2, "learning_rate": 0.01, "use_cpu": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, **usual | {"report_to": []} | settings)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:8])
    model.attach(trainer.create_optimizer())
    return trainer


def check_resuming(fresh, rows, x, folder, **settings):
    """Seven steps end within the second epoch, and within a round of three members."""
    # Within an epoch, transformers 4 resumes no network exactly. Five steps end the first.
    steps = 5 if transformers.__version__.startswith("4.") else 7
    unbroken, resumed = (
        trainer_for(copy.deepcopy(fresh), folder, rows, save_steps=steps, eval_on_start=True, **settings)
        for _ in range(2)
    )
    unbroken.train()
    resumed.train(resume_from_checkpoint=str(folder / f"checkpoint-{steps}"))
    assert resumed.evaluate()["eval_loss"] == pytest.approx(unbroken.evaluate()["eval_loss"])
    assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), atol=1e-6, rtol=1e-5)
    if x is not None:
        assert_same_run(resumed.model, unbroken.model, fresh, x)
    return resumed


@pytest.mark.parametrize("name", [*FOLLOWERS, "abnn", "packed"])
def test_transformers_trains_evaluates_and_resumes(name, tmp_path):
    labels, settings = (IDS[:, 0] > 12).long(), {"optim": "sgd"} if name == "sgmcmc" else {}
    trainer = check_resuming(bert(name), rows_of(**TOKENS, labels=labels), TOKENS, tmp_path, **settings)
    found = trainer.predict(trainer.train_dataset)
    expected = trainer.model.predict(TOKENS).log_probs
    assert_close(torch.from_numpy(found.predictions), expected)
    assert found.metrics["test_loss"] == pytest.approx(F.nll_loss(expected, labels).item(), rel=1e-4)


def test_transformers_trains_a_plain_module_and_the_draws_statistics_catch_up(tmp_path):
    x, y = labelled(filled(mlp()), (6,), 640)
    check_resuming(
        converted("tradi"), rows_of(input=x, label=y), x, tmp_path, per_device_train_batch_size=128
    )


def test_a_language_model_with_tied_weights_trains_on_its_own_loss(tmp_path):
    config = transformers.GPT2Config(
        vocab_size=40, n_embd=16, n_layer=1, n_head=2, n_positions=40, bos_token_id=2, eos_token_id=3
    )
    fresh = uq.convert(transformers.GPT2LMHeadModel(config), "swag", tokenizer=text_models.tokenizer())
    trainer = check_resuming(fresh, rows_of(**TOKENS, labels=IDS), None, tmp_path)
    assert trainer.evaluate()["eval_loss"] < trainer.state.log_history[0]["eval_loss"]


def test_accumulated_gradients_give_the_steps_of_one_batch(tmp_path):
    rows, found = rows_of(input=X, labels=Y), []
    for size, steps in ((8, 1), (4, 2)):
        model = converted("swag", lambda _: filled(nn.Sequential(nn.Linear(6, 4))))
        settings = {"per_device_train_batch_size": size, "gradient_accumulation_steps": steps}
        trainer_for(model, tmp_path, rows, optim="sgd", max_grad_norm=0, **settings).train()
        found.append(model.state_dict())
    assert_close(*found)


@pytest.mark.parametrize("name", ["abnn", "mimo", "vi", "lp-bnn"])
def test_labels_give_the_method_s_whole_loss(name):
    first, second = (converted(name).train() for _ in range(2))
    torch.manual_seed(0)
    found = first(X, labels=Y)
    torch.manual_seed(0)
    assert_close(found.loss, second.loss(X, Y))
    assert found[0] is found["loss"] and found.logits.shape == (40, 4)


def test_the_logits_of_mixed_inputs_are_in_the_batch_s_order():
    model = converted("mimo", lambda _: filled(nn.Sequential(nn.Linear(6, 9), nn.Linear(9, 4)))).train()
    assert (model(X, labels=Y).logits.argmax(1) == model(X).argmax(1)).float().mean() > 0.7


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("task", ["tokens", "multilabel", "regression"])
def test_the_loss_is_the_source_s_for_other_tasks(task, training):
    quiet = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "num_hidden_layers": 1}
    make, labels = {
        "tokens": (lambda: text_models.tagger(**quiet), (IDS % 5).where(IDS > 8, -100)),
        "multilabel": (
            lambda: text_models.network(problem_type="multi_label_classification", **quiet),
            (IDS[:, :2] % 2).float(),
        ),
        "regression": (
            lambda: text_models.network(labels=["score"], problem_type="regression", **quiet),
            IDS[:, 0] / 10,
        ),
    }[task]
    found, expected = (
        each(**TOKENS, labels=labels) for each in (bert("source", make()).train(training), make())
    )
    as_logs = task == "tokens" and not training
    assert_close(found.logits, expected.logits.log_softmax(-1) if as_logs else expected.logits)
    is_gaussian = task == "regression" and training
    assert_close(found.loss, (expected.loss + math.log(2 * math.pi)) / 2 if is_gaussian else expected.loss)


def test_a_network_whose_input_is_called_labels_still_gets_it():
    class Conditional(nn.Sequential):
        def forward(self, x, labels):
            return super().forward(x) + labels[:, None]

    net, inputs = Conditional(nn.Linear(6, 4)), {"x": X, "labels": Y.float()}
    assert_close(uq.convert(net, "source", example_input=inputs).train()(**inputs), net(**inputs))


def test_the_signature_names_the_inputs_and_outlasts_a_copy():
    model = pickle.loads(pickle.dumps(copy.deepcopy(bert("tradi"))))
    assert {"input_ids", "token_type_ids", "labels"} <= inspect.signature(model.forward).parameters.keys()


@pytest.mark.filterwarnings("error::uqconvert.UQWarning")
@pytest.mark.parametrize("name", FOLLOWERS)
def test_before_the_first_step_only_validation_goes_through(name):
    model = converted(name)
    with pytest.warns(uq.UQWarning, match="model.attach"):
        copy.deepcopy(model).train()(X, labels=Y)
    with torch.no_grad(), pytest.warns(uq.UQWarning, match="model.attach"):
        model(X)
    model.attach(torch.optim.SGD(model.parameters(), 0.1))
    with torch.no_grad():
        assert_close(model(X), filled(mlp())(X))
        with pytest.raises(uq.UQError, match="no spread"):
            model.predict(X)
    with pytest.raises(uq.UQError, match=r"model.train\(\)"):
        model(X)


def test_training_a_fitted_model_in_eval_mode_is_refused():
    model = uq.finetune(converted("tradi"), (X, Y), progress=False)
    model.attach(optimizer := torch.optim.SGD(model.parameters(), 0.1))
    F.cross_entropy(model(X), Y).backward()
    with pytest.raises(uq.UQError, match=r"model.train\(\)"):
        optimizer.step()


@pytest.mark.parametrize("name", FINETUNE_ONLY)
def test_a_method_that_a_loop_cannot_fit_says_so_at_once(name):
    model = converted(name)
    with torch.no_grad(), pytest.raises(uq.UQError, match="finetune"):
        model(X)
    with pytest.raises(uq.UQError, match="convert it afterwards"):
        model.train()(X, labels=Y)


def test_a_trainer_s_wrapped_optimizer_can_be_followed(tmp_path):
    model = converted("tradi")
    trainer = trainer_for(model, tmp_path, rows_of(input=X, labels=Y), max_steps=2)
    trainer.train()
    assert type(trainer.optimizer).__name__ == "AcceleratedOptimizer"
    model.attach(trainer.optimizer)
    trainer.train()
    assert model.sampler.gaussian.steps == 4


def test_a_new_head_counts_as_trained_after_a_step(tmp_path):
    model = converted("tradi", num_classes=5)
    trainer = trainer_for(model, tmp_path, rows_of(input=X, labels=Y), max_steps=1)
    assert model.record["untrained_head"]
    trainer.train()
    assert not model.record["untrained_head"]


def test_a_new_head_stays_trained_without_a_tracker_and_in_a_checkpoint():
    fresh = converted("mc-dropout", num_classes=5)
    model, restored = copy.deepcopy(fresh), copy.deepcopy(fresh)
    with torch.no_grad():
        model.loss(X, Y)
    restored.load_state_dict(model.state_dict())
    assert model.record["untrained_head"] and restored.record["untrained_head"]
    model.train()(X, labels=Y)
    restored.load_state_dict(model.state_dict())
    assert not model.record["untrained_head"] and not restored.record["untrained_head"]


def test_a_model_that_trains_in_a_loop_is_no_longer_data_free():
    model = uq.finetune(converted("abnn"), epochs=1, progress=False)
    assert model.record["data_free"]
    model.train().loss(X, Y)
    assert model.record["data_free"] is False


def test_gradient_checkpointing_is_refused_with_its_cause(tmp_path):
    trainer = trainer_for(
        converted("tradi"), tmp_path, rows_of(input=X, labels=Y), gradient_checkpointing=True
    )
    with pytest.raises(uq.UQError, match="outside its draw"):
        trainer.train()


def test_the_lightning_example(tmp_path):
    model = uq.load(lightning_tracker.train(tmp_path), base=lightning_tracker.network())
    p = model.predict(torch.tensor([[-1.0, -1.0], [1.0, 1.0], [3.0, 3.0]]))
    assert p.label[::2].tolist() == [0, 1] and p.entropy.argmax() == 1 and p.epistemic.min() > 0


def test_the_transformers_example(tmp_path):
    name = text_models.folder(tmp_path / "bert", text_models.network(num_hidden_layers=1))
    train, val = (
        text_models.write_csv(tmp_path / f"{size}.csv", text_models.reviews(size, size)) for size in (16, 60)
    )
    model = uq.load(transformers_tracker.train(*map(str, (name, train, val, tmp_path / "runs"))))
    p = model.predict(model.preprocess(["a good film", "the story was dull"]))
    assert model.sampler.gaussian.steps == 6 and p.prediction_set is not None
    assert model.sample(model.preprocess(["a good film"])).std(0).min() > 0
