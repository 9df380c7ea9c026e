import base64
import dataclasses
import json
import re
import shutil
import signal
import wave
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.commands import as_program, command, replayed
from support.pages import Page
from support.processes import Process
from support.short_music import short_music
from support.songs import write_midi, write_tune
from support.toy import assert_identical, checkpoints, events, summary
from torch.distributions import Normal, kl_divergence

import stoker
from stoker.kit.exporting import export
from stoker.kit.lineage import Lineage
from stoker.kit.parent import Parent
from stoker.recipes.music.config import PRESETS, Config
from stoker.recipes.music.data.keys import parse_key
from stoker.recipes.music.data.midi.reading import read_song
from stoker.recipes.music.data.phrases import END, Phrase, collate
from stoker.recipes.music.data.prepare import Piece
from stoker.recipes.music.data.sequences import collate_slots
from stoker.recipes.music.data.song import Meter, Track, transposed
from stoker.recipes.music.data.splits import prepare
from stoker.recipes.music.model.generation import _Draft, compose
from stoker.recipes.music.model.latents import repertoire_of
from stoker.recipes.music.model.losses import Reconstruction, prior_loss
from stoker.recipes.music.model.network import Composer
from stoker.recipes.music.model.request import Request
from stoker.recipes.music.train import _take_over
from stoker.runs.model_folder import open_model

SMALL = [
    "--width",
    32,
    "--layers",
    1,
    "--prior-width",
    80,
    "--prior-layers",
    1,
    "--batch-size",
    16,
    "--precision",
    "fp32",
]


def read(path):
    return read_song(path, Counter())


@pytest.fixture(scope="module")
def songs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("music") / "songs"
    for number in range(30):
        write_tune(folder / ("slow", "quick")[number % 2] / f"{number}.mid", number, (2, 8)[number % 2])
    return folder


@pytest.fixture(scope="module")
def run(songs):
    flags = ["--steps", 360, "--epochs", 1, 8, 1, 5, "--lr", 0.02, "--prior-lr", 0.02]
    command("train", "music", songs, *SMALL, *flags, "--out", songs.parent / "run")
    return songs.parent / "run"


@pytest.fixture(scope="module")
def flow(run, songs):
    flags = ["--init", run, "--freeze-vae", "--head", "flow", "--steps", 100, "--prior-lr", 0.02]
    command("train", "music", songs, *SMALL, *flags, "--out", songs.parent / "flow")
    return songs.parent / "flow"


def test_four_stages_learn_to_reconstruct_and_beat_random_latents(run, flow):
    found = summary(run)
    assert [stage["name"] for stage in found["stages"]] == ["infilling", "autoencoder", "vae", "prior"]
    assert len(events(run, "train")) == 360
    assert found["metrics"]["duration_f1"] > 0.9
    assert set(found["tables"]["track"]) == {"track 1", "track 2"}
    for songs in (summary(own)["tables"]["3 songs"] for own in (run, flow)):
        assert songs["model"]["frechet"] < songs["random latents"]["frechet"]


@short_music()
def briefly(*words):
    as_program(*words)


@short_music()
def test_killed_in_its_last_stage_and_resumed_the_recipe_gives_an_identical_model(songs, tmp_path):
    train = [
        "train",
        "music",
        songs,
        *SMALL,
        "--steps",
        24,
        "--epochs",
        4,
        4,
        4,
        11,
        "--sigma-reparam",
        "--out",
    ]
    command(*train, tmp_path / "whole")
    command(*train, tmp_path / "run", "--stop-after", "5 steps", code=75)
    process = Process(briefly, "resume", tmp_path / "run", "--checkpoint-every", 1)
    process.until(lambda: any("stage4-step2" in path.name for path in checkpoints(tmp_path / "run")))
    assert process.kill() == -signal.SIGKILL
    command(*train, tmp_path / "run")
    assert_identical(tmp_path / "run", tmp_path / "whole")


def test_generate_follows_its_flags_and_its_seed(run, tmp_path):
    flags = ["--bars", 9, "--key", "Eb major", "--tempo", 96, "--style", "Quick ", "--density", 0.9]
    for name, seed in zip("abcde", (1, 1, 2, 3, 4), strict=True):
        command("generate", run, *flags, "--seed", seed, "--out", tmp_path / f"{name}.mid")
    first, again, *others = ((tmp_path / f"{name}.mid").read_bytes() for name in "abcde")
    assert first == again and {*others} != {first}  # these songs are so plain that two seeds may give one
    song = read(tmp_path / "a.mid")
    assert (len(song.meters), song.tempo, [t.program for t in song.tracks]) == (9, 96, [73, 32])
    assert parse_key("Eb major").fraction_in_scale(song) > 0.9
    model = stoker.load(run)
    assert len(song.notes) > 1.5 * len(model.generate(bars=9, style="slow", density=0.1).notes)
    assert model.generate(bars=2, meter="7/8").meters == [Meter(7, 8)] * 2
    assert any(4 <= len(model.generate(seed=seed).meters) < 100 for seed in (1, 2, 3))  # it ends by itself


def test_generation_shows_a_prior_over_latents_what_training_does(flow, songs, monkeypatch):
    model, piece, seen = stoker.load(flow)._model, Piece.of(read(songs / "quick" / "1.mid")), []
    request = Request(model.setup.repertoire.template(piece), 1, piece.song)
    step = model.prior.step
    monkeypatch.setattr(model.prior, "step", lambda *given: seen.append(step(*given)) or seen[-1])
    compose(model, [request], 1, 0)
    with torch.no_grad():
        whole = model.prior.states(collate_slots([_Draft(model, request).slots]))
    torch.testing.assert_close(torch.stack(seen)[:25], whole[:25], atol=1e-4, rtol=0)


@torch.no_grad()
def test_the_logged_terms_are_torchs_and_add_up_to_the_loss(run, flow, songs):
    model, piece, step = stoker.load(flow)._model, Piece.of(read(songs / "quick/1.mid")), stoker.Step(0, 1)
    ticks = torch.tensor([96, 96, 72])
    bars = model.decoder.decode(torch.eye(64)[:3], ticks, 0 * ticks)
    batch = collate([Phrase(notes, int(length), 0) for notes, length in zip(bars, ticks, strict=True)])
    slots = collate_slots(
        [_Draft(model, Request(model.setup.repertoire.template(piece), 1, piece.song)).slots]
    )
    Reconstruction(mean_notes=2, smoothing=0, kl_weight=0)(model, batch, step)
    prior_loss(model, slots, step)
    (mean, log_variance), is_note = model.encoder(batch), batch.events[:, 0] != END
    pairs = zip(model.decoder(mean, batch), batch.events.T, strict=True)
    first, *notes = (F.cross_entropy(logits, true, reduction="none") for logits, true in pairs)
    expected = {
        "reconstruction": (first.sum() + (notes[0] + notes[1] + notes[2] / 4)[is_note].sum()) / (3 * 9),
        "kl": kl_divergence(Normal(mean, (log_variance / 2).exp()), Normal(0, 1)).mean(),
        "kind_loss": F.cross_entropy(model.prior.kinds(model.prior.states(slots))[:, 0], slots.kinds[:, 0]),
    }
    for name, value in expected.items():
        assert step.terms[name].value == pytest.approx(value.item(), rel=1e-4)
    for own, stage, weights in ((run, "vae", [1, 0.01]), (flow, "prior", [1, 0.25])):
        *_, last = (event for event in events(own, "train") if event["stage"] == stage)
        assert last["loss"] == pytest.approx(np.dot(weights, [*last["terms"].values()]), rel=1e-5)


def test_the_prior_is_told_the_meter_the_tempo_and_the_density(flow):
    model = stoker.load(flow)._model
    usual = dataclasses.replace(model.setup.repertoire.templates[0], meter=Meter(3, 4))
    changes = [{}, {"meter": Meter(6, 8)}, {"tempo": 33}, {"density": 0.123}]
    drafts = [_Draft(model, Request(dataclasses.replace(usual, **change), 1)) for change in changes]
    with torch.no_grad():
        first = model.prior.states(collate_slots([draft.slots for draft in drafts]))[0]
    assert ((first[1:] - first[0]).abs().amax(dim=1) > 1e-3).all()


def test_the_large_preset_has_about_41m_parameters(run):
    setup = stoker.load(run)._model.setup
    sizes = {name: value for name, value in PRESETS["large"].items() if name in vars(setup)}
    model = Composer(dataclasses.replace(setup, **sizes))
    assert sum(parameter.numel() for parameter in model.parameters()) == pytest.approx(41e6, rel=0.03)


def test_a_prompt_stays_as_it_is_and_goes_on(run, songs, tmp_path):
    prompt = songs / "quick" / "1.mid"
    command(
        "generate",
        run,
        "--prompt",
        prompt,
        "--bars",
        4,
        "--out",
        tmp_path / "a.mid",
        "--picture",
        tmp_path / "a.png",
    )
    song = read(tmp_path / "a.mid")
    assert len(song.meters) == 16
    assert np.array_equal(song.first_bars(12).notes, read(prompt).notes)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_a_song_comes_back_in_its_own_key_and_two_bars_are_joined(run, songs, tmp_path):
    source, model = songs / "slow" / "0.mid", stoker.load(run)
    command("predict", run, source, "--out", tmp_path / "a.mid")
    back, original = read(tmp_path / "a.mid"), read(source)
    assert np.array_equal(back.notes, original.notes)
    encoded = model.encode(source)
    assert (encoded.latents.shape, encoded.sounding[0].tolist()) == ((12, 2, 64), [True, False])
    backwards = dataclasses.replace(encoded, latents=encoded.latents[::-1], sounding=encoded.sounding[::-1])
    assert model.decode(backwards).notes[0, 3] == original.notes[original.notes[:, 0] == 11][0, 3]
    command("predict", run, source, "--interpolate", 2, 3, "--bars", 5, "--out", tmp_path / "b.mid")
    joined = read(tmp_path / "b.mid").notes
    for bar, own in ((0, 1), (4, 2)):
        assert np.array_equal(
            joined[joined[:, 0] == bar, 1:], original.notes[original.notes[:, 0] == own, 1:]
        )


def test_a_new_head_trains_on_a_frozen_vae(run, songs, tmp_path):
    command(
        "train",
        "music",
        songs,
        *SMALL,
        "--init",
        run,
        "--freeze-vae",
        "--head",
        "mse",
        "--steps",
        3,
        "--out",
        tmp_path,
    )
    old, new = stoker.read_weights(run), stoker.read_weights(tmp_path)
    assert all(torch.equal(old[name], new[name]) for name in old if name.startswith(("encoder.", "decoder.")))
    scored = json.loads(command("evaluate", tmp_path, songs / "slow" / "0.mid", "--all-rows", "--json").out)
    assert scored["scored_on"]["rows"] == 23


def test_init_keeps_the_mambas_labels_when_a_style_is_added(run, songs, tmp_path):
    more, notes = shutil.copytree(songs, tmp_path / "songs"), []
    for number in range(3):
        write_tune(more / "added" / f"{number}.mid", number, 2, bars=3 + number)
    parent = stoker.load(run)._model
    repertoire = repertoire_of(prepare(more, Config(), Lineage())[0]["train"])
    child = Composer(dataclasses.replace(parent.setup, repertoire=repertoire))
    _take_over(child, Parent(run, "music"), Config(init=run), notes.append)
    assert repertoire.styles == ["added", *parent.setup.repertoire.styles] and not notes
    theirs, ours = parent.prior.labels.weight, child.prior.labels.weight
    assert torch.equal(torch.cat([ours[:1], ours[2:]]), theirs)
    deeper = Composer(dataclasses.replace(parent.setup, prior_layers=2))
    _take_over(deeper, Parent(run, "music"), Config(init=run), notes.append)
    assert "--prior-layers" in notes[0]


def test_evaluate_leaves_out_the_songs_that_the_model_trained_on(run, songs, tmp_path):
    trained = prepare(songs, Config(), Lineage())[0]["train"]
    for number in range(2):
        transposed(trained[number].song, 3).save(tmp_path / f"copy{number}.mid")
    assert "--all-rows" in command("evaluate", run, tmp_path, code=2).err
    write_tune(tmp_path / "new.mid", 0, 4, bars=3)
    done = command("evaluate", run / "model", tmp_path, "--json")
    assert "2 of 3 songs are left out" in done.err and "no full record" not in done.err
    moved = shutil.copytree(run / "model", tmp_path / "moved")
    assert "no full record" in command("evaluate", moved, tmp_path / "copy0.mid").err
    assert json.loads(done.out)["scored_on"]["rows"] == 5


@short_music()
def test_the_model_folder_and_the_card_hold_no_name_of_a_track_or_a_song(tmp_path):
    for number in range(6):
        song = read(write_tune(tmp_path / "songs" / f"secret {number}" / "secret.mid", 0, 2, bars=2 + number))
        tracks = [Track("by secret@example.org", 73, False), Track("Bass", 32, False)]
        dataclasses.replace(song, tracks=tracks, tempos=[(0, 97.531)]).save(
            tmp_path / "songs" / f"secret {number}" / "secret.mid"
        )
    command("train", "music", tmp_path / "songs", *SMALL, "--steps", 4, "--out", run := tmp_path / "run")
    export(open_model(run), None, tmp_path, "name", pushed=False, say=print)
    published = b"".join(path.read_bytes() for path in [*(run / "model").iterdir(), tmp_path / "README.md"])
    assert b"Bass" in published and b"secret" not in published and b"97.531" not in published


def test_the_predictor_warns_with_the_notes_that_the_command_prints(run, tmp_path):
    song = write_midi(tmp_path / "a.mid", [(0, [(0, 30, 60), (1, 1, 62), (2.09, 1, 64)])])
    printed = command("predict", run, song, "--out", tmp_path / "b.mid").err
    with pytest.warns(stoker.StokerWarning) as warned:
        stoker.load(run).predict([song])
    assert [str(warning.message) for warning in warned] == printed.splitlines()
    assert len(warned) == 2


@pytest.mark.parametrize("flag", ["--width", "--prior-width", "--layers", "--prior-layers"])
def test_a_huge_size_is_refused(songs, tmp_path, flag):
    assert "from 1 to" in command("train", "music", songs, flag, 2**40, "--out", tmp_path, code=2).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--key", "H minor"], "is no key"),
        (["--style", "quik"], 'Did you mean "quick"'),
        (["--density", 60], "from 0 to 1"),
        (["--bars", 10**6], "from 1 to 2000"),
        (["--meter", "4/3"], "is no meter"),
        (["--prompt", __file__], "not a MIDI file"),
        (["--picture", "a.txt"], "ends in .png"),
    ],
)
def test_a_bad_request_is_explained_and_writes_nothing(run, tmp_path, flags, message):
    assert message in command("generate", run, *flags, "--out", tmp_path / "a.mid", code=2).err
    assert not list(tmp_path.iterdir())


def test_the_report_has_piano_rolls_and_a_replay_names_songs(run, songs):
    assert len(Page(run).paths("notes")) == 4 * 2  # a real song and three new ones, of two tracks each
    places = replayed(run, summary(run)["stages"][-1]["steps"])
    assert all(re.fullmatch(rf"{songs}/\w+/\d+\.mid, from bar 1", place) for place in places)


@short_music()
def test_the_demo_learns_from_the_chorales_of_music21_and_its_hint_works(tmp_path, monkeypatch):
    demo = pytest.importorskip("stoker.recipes.music.demo", reason="needs the chorales extra")
    write_demo = demo.write_demo

    def shortened(folder):
        data, settings, example = write_demo(folder)
        return data, settings | {"steps": 8}, example

    monkeypatch.setattr(demo, "write_demo", shortened)
    monkeypatch.setattr(demo, "_CHORALES", 5)
    monkeypatch.chdir(tmp_path)
    done = command("demo", "music", "--precision", "fp32")
    assert "random latents" in done.out
    command(*done.err.split("Try it: stoker ")[1].split())
    assert len(read(tmp_path / "longer.mid").meters) > 8


def test_a_song_can_be_heard_as_a_file_and_in_the_report(run, tmp_path):
    command("generate", run, "--bars", 2, "--tempo", 120, "--meter", "4/4", "--out", tmp_path / "a.wav")
    with wave.open(str(tmp_path / "a.wav")) as sound:
        assert 4 <= sound.getnframes() / sound.getframerate() < 13  # a last note may be held
    sources = [base64.b64decode(own["src"].partition(",")[2]) for own in Page(run).attributes["audio"]]
    assert len(set(sources)) == 3 and all(own.startswith(b"RIFF") and any(own[44:]) for own in sources)
