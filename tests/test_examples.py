"""The scripts run, and tiny versions of their stages train as plain PyTorch does and survive a kill."""

import dataclasses
import functools
import multiprocessing
import os
import re
import runpy
import signal
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers
from schedulefree import AdamWScheduleFree
from support.commands import write_jsonl
from support.plain import assert_close, fit
from support.processes import succeed
from support.toy import assert_identical, events, history
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import default_collate

import stoker
from examples import diffusion, gan, lora, small_gpt
from stoker.engine.data.sampler import StepSampler
from stoker.engine.data.seeds import derive

EXAMPLES = Path(__file__).parents[1] / "examples"
STEPS, BATCH_SIZE, KILLED_AT = 20, 4, 11


def llama(vocabulary=32):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=vocabulary, **sizes))


def tiny(name):
    """The example's own model and stage."""
    torch.manual_seed(0)
    images, ids = torch.rand(30, 1, 4, 4) * 2 - 1, torch.randint(32, [30, 9])
    if name == "diffusion":
        return diffusion.Denoiser((1, 4, 4), 8, 1), diffusion.stage(images, images[:4], STEPS, BATCH_SIZE)
    if name == "gan":
        return gan.GAN((1, 4, 4), 8), gan.stage(images, STEPS, BATCH_SIZE)
    if name == "small_gpt":
        rows = small_gpt.Windows(ids.flatten().numpy(), 8)
        return small_gpt.GPT(32, 8, 8, 1, 2), small_gpt.stage(rows, None, STEPS, BATCH_SIZE)
    cut = [row[: 4 + number % 6] for number, row in enumerate(ids.tolist())]
    rows = [{"input_ids": row, "labels": [-100, -100, *row[2:]]} for row in cut]
    return lora.with_adapter(llama()), lora.stage(rows, rows, STEPS, BATCH_SIZE)


def adamw_groups(model, weight_decay):
    """Stoker decays only the matrices of linear layers."""
    matrices = {layer.weight for layer in model.modules() if isinstance(layer, torch.nn.Linear)}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [
        {"params": [p for p in trained if p in matrices], "weight_decay": weight_decay},
        {"params": [p for p in trained if p not in matrices], "weight_decay": 0},
    ]


def descend(model, optimizer, loss, clip=1.0):
    model.zero_grad()
    (loss.total / loss.weight if isinstance(loss, stoker.Mean) else loss).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
    optimizer.step()


def moving_average(model, decay):
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay))
    averaged.update_parameters(model)  # it starts as the first weights
    return averaged


def plain_lora(model, batches):
    optimizer = torch.optim.AdamW(adamw_groups(model, 0.01), lr=1e-3)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 0, STEPS - 1)
    for index, batch in enumerate(batches):
        descend(model, optimizer, model(**batch).loss)
        if index:  # the first step is the warm-up
            schedule.step()


def plain_diffusion(model, batches):
    optimizer, averaged = torch.optim.AdamW(adamw_groups(model, 0.01), lr=2e-3), moving_average(model, 0.995)
    for batch in batches:
        descend(model, optimizer, diffusion.loss(model, batch))
        averaged.update_parameters(model)
    model.load_state_dict(averaged.module.state_dict())


def plain_gan(model, batches):
    critic = torch.optim.Adam(model.critic.parameters(), lr=1e-3, betas=(0.5, 0.999))
    generator = torch.optim.Adam(model.generator.parameters(), lr=5e-4, betas=(0.5, 0.999))
    averaged = moving_average(model.generator, 0.99)
    for batch in batches:
        descend(model, critic, gan.critic_loss(model, batch, stoker.Step(0, 1)), clip=torch.inf)
        descend(model, generator, gan.generator_loss(model, next(batches)), clip=torch.inf)
        averaged.update_parameters(model.generator)
    model.generator.load_state_dict(averaged.module.state_dict())


def plain_gpt(model, batches):
    optimizer = AdamWScheduleFree(adamw_groups(model, 0.1), lr=5e-3, betas=(0.9, 0.99), warmup_steps=1)
    optimizer.train()
    for batch in batches:
        descend(model, optimizer, small_gpt.loss(model, batch))
    optimizer.eval()


PLAIN = {"lora": plain_lora, "diffusion": plain_diffusion, "gan": plain_gan, "small_gpt": plain_gpt}


def train_until_killed(name, out):
    def on_event(event):
        if (event["event"], event["step"]) == ("train", KILLED_AT):
            os.kill(os.getpid(), signal.SIGKILL)

    runtime = stoker.Runtime(device="cpu", precision="fp32", checkpoint_every=4)
    stoker.fit(*tiny(name), out, runtime=runtime, on_event=on_event)


def kill_each(folder):
    """In forks of one process, so that peft is imported once."""
    for name in PLAIN:
        child = multiprocessing.get_context("fork").Process(
            target=train_until_killed, args=(name, folder / name)
        )
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGKILL


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    succeed(kill_each, folder := tmp_path_factory.mktemp("killed"))
    return folder


@pytest.mark.parametrize("name", PLAIN)
def test_an_example_trains_as_a_plain_loop_and_after_a_kill_gives_equal_bits(name, killed, tmp_path):
    (model, stage), random_states = tiny(name), {}

    def noting_randomness(task, model, batch, step):
        if torch.is_grad_enabled():
            random_states.setdefault(step.index, torch.get_rng_state())
        return task.loss_at(step, model, batch)

    def batches():
        sampler = StepSampler(tasks, BATCH_SIZE, derive(0, stage.name), order=stage.order)
        for index in range(STEPS):
            task = tasks[(sample := sampler.at(index)).task]
            torch.set_rng_state(random_states[index])
            yield (task.collate or default_collate)([task.rows[row] for row in sample.rows])

    tasks = {
        key: dataclasses.replace(task, loss=functools.partial(noting_randomness, task))
        for key, task in stage.known_tasks.items()
    }
    fit(model, dataclasses.replace(stage, task=tasks), tmp_path)
    PLAIN[name](plain := tiny(name)[0], batches())
    assert_close(model, plain)
    with pytest.raises(AssertionError):  # an average moves little, but more than the tolerance
        assert_close(model, tiny(name)[0], 1e-4)

    assert_identical(fit(*tiny(name), killed / name), model)
    assert events(killed / name, "resume")[0]["step"] in (4, 8)
    assert history(killed / name) == history(tmp_path)


def names_in_the_manual(name):
    model, stage = tiny(name)
    task = next(iter(stage.known_tasks.values()))
    given = {
        "model": model,
        "rows": task.rows,
        "val": task.rows,
        "steps": 2,
        "AdamWScheduleFree": AdamWScheduleFree,
    }
    return vars(globals()[name]) | given | {"answer": lambda *_: "text", "tokenizer": None, "question": ""}


def test_the_manuals_short_forms_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```py\n(.*?)```", (EXAMPLES.parent / "docs" / "moving.md").read_text(), re.DOTALL)
    for name, block in zip(PLAIN, blocks[1::2], strict=True):
        exec(block, names_in_the_manual(name))
    assert len([*tmp_path.glob("runs/*/model")]) == 4


@pytest.mark.parametrize("name", ["own_model.py", "two_stages.py"])
def test_an_example_learns(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    metrics = runpy.run_path(str(EXAMPLES / name))["result"].metrics
    assert metrics["loss"] < 0.6  # guessing among ten digits scores 2.3


def test_optuna_prunes_a_run_and_goes_on(tmp_path, monkeypatch):
    import optuna

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(optuna.Trial, "should_prune", lambda trial: trial.number > 0)
    first, *others = runpy.run_path(str(EXAMPLES / "optuna_search.py"))["study"].trials
    assert first.value == events("runs/search/0", "eval")[-1]["metrics"]["loss"]
    assert {trial.state.name for trial in others} == {"PRUNED"}
    assert events("runs/search/1", "train")[-1]["step"] < events("runs/search/0", "train")[-1]["step"]


@pytest.fixture
def script(tmp_path, monkeypatch, capsys):
    def run(module, arguments):
        monkeypatch.setattr(sys, "argv", ["script", *arguments.split(), "--steps", "2", "--out", "run"])
        module.main()
        return events("run", "watch")[-1], capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.parametrize(("module", "arguments"), [(diffusion, "images.npy"), (gan, "")])
def test_a_script_draws_pictures(script, module, arguments):
    np.save("images.npy", np.random.default_rng(0).integers(256, size=(20, 3, 4, 6), dtype=np.uint8))
    watched, _ = script(module, arguments)
    assert Path("run", watched["images"]["samples"]).exists()


def test_the_gpt_script_writes_the_texts_tokens_and_continues_a_prompt(script):
    Path("text.txt").write_text(text := "".join(f"The line {n} ends in é.\n" for n in range(400)), "utf-8")
    watched, printed = script(small_gpt, "text.bin --from-text text.txt")
    assert tokenizers.Tokenizer.from_file("text.json").decode(np.fromfile("text.bin", np.uint16)) == text
    assert watched["texts"]["text"].startswith(" The") and printed.startswith(" The")


def test_the_lora_script_scores_the_answers_and_its_result_loads_with_peft(script):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate("abcdefQA.")}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "Q {{ messages[0].content }} A"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token=".", chat_template=template
    )
    for part in (tokenizer, llama(9)):
        part.save_pretrained("base")
    write_jsonl(Path("pairs.jsonl"), [{"question": "b c", "answer": "d e f"}] * 8)
    watched, printed = script(lora, "pairs.jsonl --model base --val-rows 2")
    assert printed.strip() == watched["texts"]["answer"].strip()
    tuned = peft.PeftModel.from_pretrained(llama(9), "run/model")
    ids = torch.tensor([tokenizer.encode("Q b c A d e f .")])
    expected = tuned(input_ids=ids, labels=ids.masked_fill(torch.arange(8) < 4, -100)).loss.item()
    first, *_, last = (event["metrics"]["loss"] for event in events("run", "eval"))
    assert abs(last - expected) < abs(first - expected) / 2
