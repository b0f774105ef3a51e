import pytest
import transformers
from support import hub
from support.commands import train
from support.hub import command
from support.jobs import ADAM, DECODER, ENCODER, FCONV, PRE_NORM

pytestmark = pytest.mark.slow

JOB = "--cpu --batch-size 32 --disable-validation --num-workers 0"
MODEL = f"--arch transformer {ENCODER} {DECODER} {ADAM} --dropout 0"
LEARNED = "--encoder-learned-pos --decoder-learned-pos"


@pytest.mark.parametrize(
    ("flags", "architecture"),
    [
        ("--share-all-embeddings", "FSMT"),
        ("--share-decoder-input-output-embed", "FSMT"),
        (f"{PRE_NORM} --share-all-embeddings", "M2M100"),
        (PRE_NORM, "M2M100"),
    ],
)
def test_it_translates_there_as_in_fairseq(flags, architecture, pairs, text, tmp_path, capsys):
    train(pairs, MODEL, flags, JOB, "--max-update 18 --save-dir", tmp_path, plugin="")
    said = command(capsys, "export", tmp_path / "checkpoint_last.pt", "--out", tmp_path / "out")
    assert f"{architecture}ForConditionalGeneration" in said
    ours, task = hub.stock_model(tmp_path / "checkpoint_last.pt")
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    lines = (text / "test.en").read_text().splitlines()
    assert tokenizer(lines).input_ids == hub.binarized(pairs / "test.en-es.en")
    assert tokenizer.decode(tokenizer(lines[0]).input_ids, skip_special_tokens=True) == lines[0]

    ids = tokenizer(lines[0], return_tensors="pt").input_ids
    written = theirs.generate(ids, num_beams=1, min_length=6, max_length=7)[:, :-1]
    logits = ours(ids, None, written)[0]
    hub.assert_close(logits, theirs(ids, decoder_input_ids=written, use_cache=False).logits)
    logits[..., task.target_dictionary.eos()] = -1e9
    assert logits.argmax(dim=-1)[0, :-1].tolist() == written[0, 1:].tolist()


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (f"{MODEL} --encoder-normalize-before", "without --decoder-normalize-before"),
        (f"{MODEL} {LEARNED}", "without --layernorm-embedding"),
        (FCONV, "--arch fconv"),
    ],
)
def test_what_has_no_counterpart_is_named(flags, named, pairs, tmp_path, capsys):
    train(pairs, flags, JOB, "--max-update 1 --save-dir", tmp_path, plugin="")
    checkpoint = tmp_path / "checkpoint_last.pt"
    assert named in command(capsys, "export", checkpoint, "--out", tmp_path / "out", fails=True)
    assert not list(tmp_path.glob("*out*"))


@pytest.mark.parametrize("tags", ["", "--lang-tok-replacing-bos-eos"])
def test_a_multilingual_model_is_framed_as_its_task_frames_it(tags, text, tmp_path, capsys):
    splits = ("--train", text / "test", "--valid", text / "test", "--out", tmp_path / "data")
    command(capsys, "prepare pairs --lang-pairs en-es --vocab-size 200", splits)
    task = f"--task translation_multi_simple_epoch --encoder-langtok src --decoder-langtok {tags}"
    lists = (
        "--lang-pairs",
        tmp_path / "data/pairs.txt",
        "--lang-dict",
        tmp_path / "data/langs.txt",
    )
    job = (tmp_path / "data", task, lists, MODEL, PRE_NORM, JOB, "--max-update 1 --save-dir")
    train(job, tmp_path, plugin="")
    _, task = hub.stock_model(tmp_path / "checkpoint_last.pt")
    task.load_dataset("valid")
    fed = task.dataset("valid").collater([task.dataset("valid")[0]])["net_input"]

    moved = (tmp_path / "data").rename(tmp_path / "moved")
    out = tmp_path / "out"
    command(capsys, "export", tmp_path / "checkpoint_last.pt", "--data", moved, "--out", out)
    lines = (text / "test.en").read_text().splitlines()
    assert (
        fed["src_tokens"][0].tolist()
        in transformers.AutoTokenizer.from_pretrained(out)(lines).input_ids
    )
    search = transformers.GenerationConfig.from_pretrained(out)
    start = list(filter(None, [search.decoder_start_token_id, search.forced_bos_token_id]))
    assert fed["prev_output_tokens"][0, : 1 if tags else 2].tolist() == start
