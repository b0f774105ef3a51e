"""Transcripts, manifests, labels and MP3s as they come."""

import zipfile
from argparse import Namespace

import numpy as np
import pytest
import soundfile
from fairseq.data.audio.raw_audio_dataset import FileAudioDataset
from fairseq.data.text_compressor import TextCompressionLevel, TextCompressor
from fairseq.models.wav2vec import Wav2Vec2Config, Wav2Vec2Model
from fairseq.tasks.audio_pretraining import AudioPretrainingConfig

from fairseq_tpu.data.batching.shapes import Shape
from fairseq_tpu.data.batching.steps import Batch
from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech import clips as clips_module
from fairseq_tpu.families.speech.clips import Clips
from fairseq_tpu.families.speech.preparing import prepare_audio
from fairseq_tpu.families.speech.tasks import TpuAudioPretrainingTask
from fairseq_tpu.families.speech.transcripts import read_transcripts
from fairseq_tpu.families.wav2vec2.sources import PretrainingSource

NAMES = ["one/a.1.flac", "one/b.wav", "two/b.wav", "two/cafe\u0301.wav"]


def transcripts(folder, content):
    (folder / "said").write_text(content.format(folder=folder), encoding="utf-8")
    return read_transcripts(folder / "said", folder / "audio", NAMES)


@pytest.mark.parametrize(
    "content",
    [
        *(f"{name}\tHi, you" for name in ("one/a.1", "a.1.flac", "a.1", "./one\\a.1.flac")),
        *(
            f"{start}/one/a.1.flac\tHi, you"
            for start in ("audio", "{folder}/audio", "{folder}/link")
        ),
        "{folder}/audio/one/a.1 Hi, you",
        "path\tsamples\ttext\na.1\t4000\tHi, you",
        "path, samples, text\na.1\t4000\tHi, you",
        "path,text\na.1\tHi, you",
        'path,samples,text\na.1.flac,4000,"Hi, you"',
        "client_id\tpath\tsentence\tup_votes\tage\nf00\ta.1.flac\tHi, you\t2\tteens",
        '"a.1"\t"0.25"\t"Hi, you"\t\r\t\t\t\r',
        "a.1|Hi, you",
        '{{"audio_filepath": "one/a.1.flac", "duration": 0.25, "text": "Hi, you"}}',
        '{{"id": "7", "audio": {{"path": "a.1.flac"}}, "sentence": "Hi, you"}}',
        '# Exported today\n# by us\nFile Name,Text\na.1,"Hi, you"',
        "A title\n\npath\ttext\na.1\tHi, you",
    ],
)
def test_ways_to_name_a_clip_and_its_text(tmp_path, content):
    (tmp_path / "audio").mkdir()
    (tmp_path / "link").symlink_to("audio")
    assert transcripts(tmp_path, content) == {"one/a.1.flac": "Hi, you"}


def test_an_open_quote_swallows_no_line(tmp_path):
    assert transcripts(tmp_path, 'one/b\t"Yes\ntwo/b\t42\ncaf\xe9\tno"') == dict(
        zip(NAMES[1:], ['"Yes', "42", 'no"'], strict=True)
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("b.wav\tHi", "line 1: 'b.wav' could be one/b.wav or two/b.wav"),
        ("two/a.1.flac\tHi", "line 1: 'two/a.1.flac' is no clip"),
        ("/other/one/b.wav\tHi", "is no clip"),
        ("a.1\tHi\none/a.1.flac\tHo", "line 2: .* has a transcript already"),
        ("a.1.flac,1,000 people", "line 1: there are 2 columns"),
        ('{{"path": "a.1", "offset": 2, "text": "Hi"}}', "line 1 has an offset"),
        ("a.1.flac,Hi, you", "line 1: there are 2 columns"),
    ],
)
def test_no_text_goes_to_a_clip_by_a_guess(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        transcripts(tmp_path, content)


@pytest.fixture
def folder(tmp_path):
    for n in range(4):
        soundfile.write(tmp_path / f"{n}.wav", np.random.default_rng(n).random(4000), 16000)
    return tmp_path


def clips_of(folder, sizes, **options):
    lines = [str(folder), *(f"{n}.wav\t{size}" for n, size in enumerate(sizes))]
    (folder / "train.tsv").write_text("\n".join(lines))
    return load(folder / "train.tsv", **options)


def load(manifest, **options):
    return Clips(manifest, TextCompressor(TextCompressionLevel.none), sample_rate=16000, **options)


def test_an_mp3_whose_header_overstates_its_length(tmp_path):
    (tmp_path / "audio").mkdir()
    # Silent 108-byte frames of MPEG-2 layer III, with no Xing header to count them, behind a tag.
    frames = (b"\xff\xf3\x38\xc4" + bytes(104)) * 20
    for name in "ab":
        (tmp_path / f"audio/{name}.mp3").write_bytes(b"ID3\3\0\0\0\0\2\0" + bytes(256) + frames)
    stated, decoded = soundfile.info(tmp_path / "audio/a.mp3").frames, 20 * 576
    assert stated > decoded
    prepare_audio(tmp_path / "audio", tmp_path / "data", None, 50, 16000)
    manifest = tmp_path / "data/train.tsv"
    assert load(manifest).measured.tolist() == [decoded]
    for size in (decoded, stated):
        manifest.write_text(f"{tmp_path}/audio\na.mp3\t{size}\n")
        stock = FileAudioDataset(manifest, 16000)
        assert len(load(manifest)[0]["source"]) == len(stock[0]["source"]) == decoded


def test_a_manifest_from_a_spreadsheet_and_one_into_a_zip(folder):
    with zipfile.ZipFile(folder / "all.zip", "w") as archive:
        archive.write(folder / "1.wav", "1.wav")
    stored = f"all.zip:35:{(folder / '1.wav').stat().st_size}"
    (folder / "train.tsv").write_text(f'"{folder}"\t\r"0.wav"\t"4000.0"\t\r\r{stored}\t3999\r')
    (folder / "train.ltr").write_text("A |\rB |\r")
    clips = load(folder / "train.tsv")
    assert clips.measured.tolist() == [len(clips[n]["source"]) for n in range(2)] == [4000, 4000]
    assert clips.labels(folder / "train.ltr") == [b"A |", b"B |"]


@pytest.mark.parametrize(
    "content", ["", "0.wav\t4000\t\n", "0.wav\t4000\n1.wav\t4000\n", "0.wav\t0.25"]
)
def test_transcripts_without_text(folder, content):
    (folder / "said").write_text(content)
    with pytest.raises(UsageError, match=r"said has .*no text"):
        prepare_audio(folder, folder / "data", folder / "said", 50, 16000)


@pytest.mark.parametrize("ending", ["\n", " \n", "\n\n\n"])
def test_empty_labels_keep_their_clips(folder, ending):
    clips = clips_of(folder, [10, 4000, 4000, 4000], min_sample_size=100)
    (folder / "train.ltr").write_text(f"A |\n\nC |\n{ending}")
    assert clips.labels(folder / "train.ltr") == [b"", b"C |", b""]
    (folder / "train.ltr").write_text(f"A |\n\nB |\nC |\nD |\n{ending}")
    with pytest.raises(UsageError, match=r"has 5 lines.* the empty line 2 counts too"):
        clips.labels(folder / "train.ltr")


def test_one_understated_length_has_all_clips_measured(folder, monkeypatch):
    monkeypatch.setattr(clips_module, "_CHECKED_AT_START", 2)
    clips = clips_of(folder, stated := [3999, 3000, 4001, 4000])
    assert clips.measured.tolist() == [4000] * 4
    assert [clips.num_tokens(n) for n in range(4)] == stated, "fairseq batches by these"


def test_lengths_that_the_start_did_not_see(folder, monkeypatch, caplog):
    monkeypatch.setattr(clips_module, "_CHECKED_AT_START", 1)
    small = {"encoder_layers": 1, "encoder_embed_dim": 16, "encoder_attention_heads": 2}
    model = Wav2Vec2Model(
        Wav2Vec2Config(**small, conv_feature_layers="[(4, 40, 40)]", mask_length=2)
    )
    soundfile.write(folder / "1.wav", np.zeros(2000), 16000)
    soundfile.write(folder / "3.wav", np.zeros(50), 16000)
    source = PretrainingSource(clips_of(folder, [4000, 3000, 3999, 4000], pad=True), model, False)

    def padded(examples, room):
        batch, shape = Batch(np.array(examples), None), Shape(2, (room,))
        return source.pad(source.collate(batch, shape, (1,)), batch, shape)[0]

    assert padded([1, 2], 4000)["padding_counts"].tolist() == [54, 4]
    with pytest.raises(UsageError, match=r"line 4\) has at least 4000 samples, more than"):
        padded([1, 2], 3999)
    with pytest.raises(UsageError, match=r"line 5\) has only 50 samples"):
        padded([3], 4000)


def test_ctc_under_the_pretraining_task_names_the_right_one():
    task = TpuAudioPretrainingTask(AudioPretrainingConfig(labels="ltr"))
    with pytest.raises(UsageError, match="use --task audio_finetuning --labels ltr"):
        task.build_model(Namespace(arch="wav2vec_ctc"))
