"""Recordings of any format and length: reading, cutting, and `prepare audio`."""

import av
import demo_audio
import numpy as np
import pytest
import soundfile
from fairseq.data.audio.raw_audio_dataset import FileAudioDataset
from hypothesis import given
from hypothesis import strategies as st
from support.hub import command

from fairseq_tpu.families.speech.recordings import UnreadableError, read_blocks
from fairseq_tpu.families.speech.windows import cut_at_pauses, overlapping_windows

RATE = 16000


def tone(rate, seconds=1.0, pitch=440):
    return np.sin(2 * np.pi * pitch * np.arange(round(rate * seconds)) / rate)


def read(path):
    return np.concatenate(list(read_blocks(path, RATE)))


def write_aac(path, rate):
    with av.open(path, "w", format="mp4") as container:
        stream = container.add_stream("aac", rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(0.3 * tone(rate)[None].astype("f4"), "flt", "mono")
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])


@pytest.mark.parametrize(
    ("name", "rate", "gains", "subtype", "error"),
    [
        ("a.wav", 44100, [0.5, 0.1], "PCM_24", 1e-3),
        ("a.wav", 8000, [0.3], "ULAW", 2e-2),
        ("a.wav", 96000, [0.3] * 8, "FLOAT", 1e-3),
        ("take 10:30.flac", 22050, [0.6, 0, 0.3], None, 1e-3),
        ("a.mp3", 48000, [0.5, 0.1], None, 2e-2),
        ("a.ogg", 44100, [0.3], None, 2e-2),
    ],
)
def test_the_mean_of_the_channels_at_the_models_rate(tmp_path, name, rate, gains, subtype, error):
    soundfile.write(tmp_path / name, tone(rate)[:, None] * gains, rate, subtype)
    heard = read(tmp_path / name)
    # FFmpeg ends Vorbis one short block early.
    assert abs(len(heard) - RATE) <= (50 if name.endswith(".ogg") else 1)
    assert np.abs(heard[500:15000] - 0.3 * tone(RATE)[500:15000]).max() < error


def test_a_tone_above_the_new_rate_does_not_fold_back(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(48000, pitch=11000) / 2, 48000)
    assert np.abs(read(tmp_path / "a.wav")[500:-500]).max() < 1e-3


def test_a_clip_that_needs_no_change_has_fairseqs_samples(tmp_path):
    soundfile.write(tmp_path / "a.flac", tone(RATE) / 2, RATE)
    assert (
        read(tmp_path / "a.flac") == soundfile.read(tmp_path / "a.flac", dtype="float32")[0]
    ).all()


def test_joined_mp3s_of_two_rates_are_read_to_the_end(tmp_path):
    for rate in (44100, 48000):
        soundfile.write(tmp_path / f"{rate}.mp3", tone(rate) / 2, rate)
    parts = [(tmp_path / f"{rate}.mp3").read_bytes() for rate in (44100, 48000)]
    (tmp_path / "both.mp3").write_bytes(b"".join(parts))
    assert len(read(tmp_path / "both.mp3")) == pytest.approx(2 * RATE, rel=0.07)


def test_what_is_no_whole_recording(tmp_path):
    soundfile.write(tmp_path / "whole.flac", np.random.default_rng(0).random(50000), RATE)
    soundfile.write(tmp_path / "nan.wav", np.full(900, np.nan), RATE, "FLOAT")
    (tmp_path / "cut.flac").write_bytes((tmp_path / "whole.flac").read_bytes()[:40000])
    (tmp_path / "empty.wav").touch()
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile whole.flac\n")
    problems = {"cut.flac": "cut off", "nan.wav": "no numbers"}
    for name in (*problems, "empty.wav", "list.wav", "missing.wav"):
        with pytest.raises(UnreadableError, match=f"{name} .*{problems.get(name, 'cannot be')}"):
            read(tmp_path / name)


@pytest.mark.parametrize("name", ["cut.wav", "cut.mp3"])
def test_a_recording_that_ends_early_is_named(tmp_path, capsys, name):
    soundfile.write(path := tmp_path / name, tone(44100, 5), 44100)
    assert len(read(path)) >= 5 * RATE and "cut off" not in capsys.readouterr().err
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])
    assert len(read(path)) < 2 * RATE and f"{name} may be cut off" in capsys.readouterr().err


@given(st.integers(0, 9000), st.integers(1, 3000), st.integers(640, 1500), st.integers(0, 9))
def test_the_windows_frames_are_those_of_the_whole(length, block, size, seed):
    hop, reach = 10, 25

    def frames(samples):
        return [samples[n : n + reach].tolist() for n in range(0, len(samples) - reach + 1, hop)]

    sound = np.random.default_rng(seed).random(length, np.float32)
    blocks = np.split(sound, range(block, length, block))
    windows = list(overlapping_windows(0, blocks, size, hop, 100))
    assert [x for window in windows for x in frames(window.samples)[window.frames]] == frames(sound)
    assert max(len(window.samples) for window in windows) <= size
    assert [x.is_whole for x in windows] == [length <= size] * len(windows)
    at_once = overlapping_windows(0, [sound], size, hop, 100)
    assert [x.frames for x in at_once] == [x.frames for x in windows]


def test_cuts_fall_into_the_pauses_and_not_into_short_silences():
    rng = np.random.default_rng(0)
    spoken = [rng.normal(0, 0.2, int(seconds * RATE)) for seconds in rng.uniform(1, 3, 30)]
    for sentence in spoken:
        sentence[7000:8000] = 0
    sound = np.concatenate([x for one in spoken for x in (one, rng.normal(0, 0.01, 6000))])
    pieces = list(cut_at_pauses(np.array_split(sound, 500), 10 * RATE, 320, RATE))
    assert len(pieces) > 6 and (np.concatenate(pieces) == sound).all()
    assert all(2.5 * RATE <= len(piece) <= 10 * RATE for piece in pieces)
    assert all(0.005 < piece[-2000:].std() < 0.02 for piece in pieces)


def listed(data, *splits):
    """Each clip's stated length and its samples, as fairseq without the plugin reads them."""
    datasets = [FileAudioDataset(data / f"{split}.tsv", RATE) for split in splits]
    return [(x.sizes[n], x[n]["source"].numpy()) for x in datasets for n in range(len(x))]


def test_a_folder_of_whatever_people_have(tmp_path, capsys):
    (audio := tmp_path / "audio").mkdir()
    soundfile.write(audio / "ready.flac", 0.3 * tone(RATE), RATE)
    soundfile.write(audio / "a.wav", tone(44100)[:, None] * [0.5, 0.1], 44100)
    soundfile.write(audio / "a.mp3", 0.3 * tone(48000), 48000)
    write_aac(audio / "memo.m4a", 44100)
    write_aac(audio / "misnamed.mp3", RATE)
    (audio / "broken.wav").write_text("no sound")
    (audio / "cut.flac").write_bytes((audio / "ready.flac").read_bytes()[:3000])
    (tmp_path / "said").write_text("".join(f"{x.name}\t{x.stem}\n" for x in audio.iterdir()))
    # The second run must not take the first one's copies for recordings.
    for out in (audio / "one", audio / "two"):
        said = command(
            capsys, "prepare audio", audio, "--transcripts", tmp_path / "said", "--out", out
        )
        assert "broken.wav cannot be read" in said and "copied 4 recordings" in said
        assert "cut.flac is damaged" in said and "without a transcript" not in said
    clips = listed(out, "train", "valid")
    assert len(clips) == 5
    for size, samples in clips:
        assert RATE <= size == len(samples) < RATE + 2048, "AAC adds up to two frames"
        assert np.abs(np.fft.rfft(samples[:8000])).argmax() == 220
        assert samples[2000:14000].std() == pytest.approx(0.3 / 2**0.5, rel=0.1)
    names = [x.split("\t")[0] for x in (out / "train.tsv").read_text().splitlines()[1:]]
    words = [name.split("/")[-1].split(".")[0].upper() for name in names]
    assert (out / "train.wrd").read_text().split() == words
    (audio / "a.wav").rename(audio / "caf\udce9.wav")
    assert "rename it" in command(capsys, "prepare audio", audio, "--out", out / "x", fails=True)


def test_a_long_recording_is_cut_unless_it_has_a_transcript(tmp_path, capsys):
    demo_audio.write(tmp_path, 2)
    sound = demo_audio.say(" ".join(demo_audio.WORDS * 12), np.random.default_rng(0))
    soundfile.write(tmp_path / "audio/long.flac", sound, RATE)
    job = ("prepare audio", tmp_path / "audio", "--out")
    assert "cut 1 long recordings at pauses, into 2 clips" in command(capsys, job, tmp_path / "a")
    pieces = [soundfile.read(path)[0] for path in sorted((tmp_path / "a/audio").iterdir())]
    assert np.abs(np.concatenate(pieces) - sound).max() < 1e-4
    assert max(size for size, _ in listed(tmp_path / "a", "train", "valid")) <= 30 * RATE

    with (tmp_path / "transcripts.tsv").open("a") as file:
        file.write("long.flac\tCAT\n")
    labelled = ("--transcripts", tmp_path / "transcripts.tsv")
    assert "1 clips are over 30 seconds" in command(capsys, job, tmp_path / "b", labelled)
    assert "skipping 1 clips" in command(capsys, job, tmp_path / "c", labelled, "--max-seconds 9")
    assert [len(listed(tmp_path / x, "train", "valid")) for x in "bc"] == [3, 2]


def test_a_test_split_takes_only_from_training(clips, tmp_path, capsys):
    job = ("prepare audio", clips.parent / "audio", "--valid-percent 10 --out", tmp_path / "data")
    assert "stay below 100" in command(capsys, job, "--test-percent 90", fails=True)
    command(capsys, job, "--test-percent 20 --transcripts", clips.parent / "transcripts.tsv")

    def rows(data, split):
        manifest, words = ((data / f"{split}.{x}").read_text().splitlines() for x in ("tsv", "wrd"))
        return list(zip(manifest[1:], words, strict=True))

    train, valid, test = (rows(tmp_path / "data", x) for x in ("train", "valid", "test"))
    assert len(test) == 30 and valid == rows(clips, "valid")
    assert sorted(train + test) == rows(clips, "train")
