import contextlib
import io
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.commands import TEST_PLUGIN, reference, shell, train, words
from support.jobs import ONE_SHAPE, TRANSLATION, WAV2VEC

from fairseq_tpu.cli import doctor
from fairseq_tpu.cli.main import main
from fairseq_tpu.config.options import PluginConfig
from fairseq_tpu.parity import logs
from fairseq_tpu.parity.verdict import compare
from fairseq_tpu.training import rawloss


def line(update, loss, size=100, rank=None):
    ending = f" sample_size={size}" * (size is not None) + f" rank={rank}" * (rank is not None)
    return f"RAWLOSS @ {update} tensor({loss:.4f}, device='xla:0'){ending}\n"


def log_of(*losses, **options):
    return logs.parse(line(n, loss, **options) for n, loss in enumerate(losses, 1))


noise = st.sampled_from(
    [
        "",
        "2026-01-02 03:04:05 | ",
        "\x1b[32m[rank0]:\x1b[0m ",
        "epoch 001:  4%|▍ | 5/99 [00:01<00:20]\r",
    ]
)


@given(
    st.lists(st.tuples(st.integers(1, 10**6), noise), min_size=3, max_size=9),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([1, 3]),
    st.data(),
)
def test_what_surrounds_the_lines_does_not_matter(
    tmp_path_factory, entries, ending, replicas, data
):
    def lines(update, loss, prefix):
        ranks = range(replicas) if replicas > 1 else [None]
        return "".join(prefix + line(update, loss, rank=rank)[:-1] + ending for rank in ranks)

    stopped_at = data.draw(st.integers(0, len(entries)))
    text = "".join(lines(n, 0.5, "") for n in range(1, stopped_at + 1))
    text += "".join(lines(n, *entry) for n, entry in enumerate(entries, 1))
    last = lines(len(entries) + 1, 7, "")
    text += last[: data.draw(st.integers(0, len(last) - len(ending) - 1))]
    path = tmp_path_factory.getbasetemp() / "log"
    path.write_bytes(text.encode())
    read = {n: (sum(u.losses), sum(u.sample_sizes)) for n, u in logs.read(path).updates.items()}
    assert read == {n: (loss * replicas, 100 * replicas) for n, (loss, _) in enumerate(entries, 1)}


SAVED = "2026-01-02 03:04:05 | INFO | fairseq.checkpoint_utils | Saved checkpoint\n"


def test_another_threads_logging_cannot_split_a_line():
    class Contested(io.StringIO):
        def write(self, text):
            return super().write(text + SAVED)

    with contextlib.redirect_stdout(Contested()) as stream:
        rawloss.print_update(PluginConfig(), 7, [1.5, 2.0], [60, 42], "xla:0")
    assert stream.getvalue().replace(SAVED, "|") == f"{line(7, 3.5, 102)}|"


@pytest.mark.parametrize("rank", [None, 3])
def test_a_glued_log_line_adds_no_digits(rank):
    whole = line(7, 3.5, 102, rank)
    assert logs.parse([whole[:-1] + SAVED, "\n"]) == logs.parse([whole])


def test_lines_without_rank_or_order_are_paired_by_size():
    gpus, tpus = (
        logs.parse(line(100, loss, size=None) for loss in losses)
        for losses in ([30, 10, 20], [10.01, 20, 30])
    )
    assert compare(gpus, tpus, 2e-3).passed
    assert compare(gpus, tpus, 1e-4).largest == pytest.approx(1e-3, rel=0.01)
    assert compare(gpus, logs.parse([line(100, 60)]), 1e-9).passed


def test_unranked_lines_may_cross_an_updates_end():
    entries = [(1, 10), (1, 20), (2, 30), (2, 40)]
    ordered, crossed = (
        logs.parse(line(*entries[n], size=None) for n in order)
        for order in ([0, 1, 2, 3], [0, 2, 1, 3])
    )
    assert compare(ordered, crossed, 0).passed


def test_verdicts_and_causes():
    verdict = compare(log_of(10, 20, 30, 40), log_of(10, 20.001, 33, 44), 1e-4)
    assert (verdict.passed, verdict.first_divergence) == (False, 3)
    assert (verdict.largest, verdict.median) == pytest.approx(
        (1 / 11, (1 / 11 + 5e-5) / 2), rel=1e-3
    )
    assert "different batches" in compare(log_of(10), log_of(10, size=99), 1).cause
    assert "no update in common" in compare(log_of(10), log_of(), 1).cause
    assert (
        "second run's loss is not finite at update 2"
        in compare(log_of(10), log_of(10, float("nan")), 1).cause
    )
    noisy = logs.parse(
        ["{'model': {'dropout': 0.1}, 'fairseq_tpu': {'parity': False}}\n", line(1, 11)]
    )
    assert "add --parity" in compare(log_of(10), noisy, 1e-4).cause


CRASH = "Traceback (most recent call last):\n"
DONE = "INFO | fairseq_cli.train | done training in 3.0 seconds\n"


@pytest.mark.parametrize(
    ("updates", "ending", "cause"),
    [
        ([1], CRASH, "ends in an error after update 1"),
        ([1], "", "breaks off after update 1 of 189"),
        ([1], "RAWLOSS @ 2 ten", "breaks off after update 1 of 189"),
        (range(1, 189), "", "breaks off after update 188"),
        (range(1, 190), "error: the disk is full\n", "ends in an error after update 189"),
        ([50, 100], "", "breaks off after update 100"),
        ([50, 100, 150], "", None),
        (range(1, 189), "RAWLOSS @ 189 ten", None),
        (range(1, 21), DONE, None),
    ],
)
def test_a_run_that_did_not_get_there_fails(updates, ending, cause):
    whole, other = (
        log_of(*[10] * 189),
        logs.parse([*(line(n, 10) for n in updates), ending or "\n"]),
    )
    for verdict in (compare(whole, other, 1e-4), compare(other, whole, 1e-4)):
        assert verdict.passed == (cause is None)
        assert cause is None or cause in verdict.cause


def test_two_crashes_fail_unless_resumed_or_left_out(tmp_path):
    crashed, resumed = tmp_path / "crashed.log", tmp_path / "resumed.log"
    crashed.write_text(line(1, 10) + CRASH)
    resumed.write_text(line(1, 10) + CRASH + line(2, 9))
    assert main(words("parity", crashed, crashed)) == 1
    assert main(words("parity", resumed, resumed)) == 0
    assert main(words("parity --updates 1", crashed, resumed)) == 0
    assert main(words("parity --updates 2", crashed, resumed)) == 1


@pytest.mark.parametrize("sizes", [(90, 80), (100, 100), (None, None)])
@pytest.mark.parametrize(
    "notice", ["NOTE: gradient overflow detected, ignoring gradient", "AMP: skipping this batch."]
)
def test_an_overflow_is_named_as_the_cause(notice, sizes):
    first = line(1, 10, sizes[0] and 100)
    gpu = logs.parse([first, f"INFO | fairseq.trainer | {notice}\n", line(2, 30, sizes[1])])
    tpu = logs.parse([first, line(2, 20, sizes[0]), line(3, 30, sizes[1])])
    assert "first run dropped a batch after an fp16 overflow" in compare(gpu, tpu, 1e-2).cause


def test_a_notebooks_backend_does_not_stop_the_plot(tmp_path):
    log, plot = tmp_path / "a.log", tmp_path / "plot.png"
    log.write_text(line(1, 10))
    inline = {"MPLBACKEND": "module://matplotlib_inline.backend_inline"}
    shell("fairseq-tpu parity", log, log, "--plot", plot, env=inline)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_validation_losses_in_each_format():
    simple = (
        "INFO | valid | epoch 001 | valid on 'valid_en' subset | loss 7.538 | ppl 9 | "
        "num_updates 1\n"
    )
    as_json = '[valid][INFO] - {"epoch": 1, "valid_en_loss": "%s", "valid_en_num_updates": "1"}\n'
    ours = logs.parse([line(1, 10), simple])
    assert ours.validation == {("valid_en", 1): 7.538}
    precise = (logs.parse([line(1, 10), as_json % loss]) for loss in ("0.083001", "0.083999"))
    assert not compare(*precise, 1e-4).passed
    assert logs.parse([simple.replace("updates 1", "updates 1.2e+06")]).validation == {
        ("valid_en", 1200000): 7.538
    }
    assert compare(ours, logs.parse([line(1, 10), as_json % "7.539"]), 1e-5).passed
    assert (
        "'valid_en' at update 1"
        in compare(ours, logs.parse([line(1, 10), as_json % "7.6"]), 1e-4).cause
    )


def test_exit_status_json_and_plot(tmp_path, capsys):
    a, b, plot = tmp_path / "_a $x^$.log", tmp_path / "b.log", tmp_path / "plot.png"
    a.write_text(line(1, 1000) + line(2, 900))
    b.write_text(line(1, 1000) + line(2, 901))
    assert main(words("parity --tolerance 2e-3", a, b, "--plot", plot)) == 0
    assert capsys.readouterr().out.startswith("PASS")
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert main(words("parity", a, b, "--json")) == 1
    assert json.loads(capsys.readouterr().out)["first_divergence"] == 2
    assert main(words("parity", a, tmp_path / "gone.log")) == 2


def progress(update, form, loss=5.123, gnorm=0.812, wpb=3500.5):
    figures = {"loss": loss, "nll_loss": 1, "wpb": wpb, "bsz": 96, "num_updates": update}
    figures = {name: f"{value:g}" for name, value in {**figures, "gnorm": gnorm}.items()}
    if form == "json":
        return "INFO | train_inner | " + json.dumps({"epoch": 1, "update": 0.5, **figures}) + "\n"
    listed = ", ".join(f"{name}={value}" for name, value in figures.items())
    return f"[train_inner][INFO] - epoch 001:  {update} / 17 {listed}\n"


@pytest.mark.parametrize("forms", [("simple", "json"), ("json", "simple")])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"loss": 5.124, "gnorm": 0.811}, None),
        ({"loss": 5.126}, "rounding"),
        ({"gnorm": 0.82}, "sudden jump"),
        ({"wpb": 3501}, "different batches: the sample sizes are wpb 3501 with bsz 96 and"),
        ({"loss": float("nan")}, "first run's loss is not finite at update 20"),
    ],
)
def test_a_plain_log_is_judged_beyond_its_rounding(forms, change, cause):
    gpu = logs.parse([progress(10, forms[0]), progress(20, forms[0], **change)])
    tpu = logs.parse([line(10, 99), progress(10, forms[1]), line(20, 98), progress(20, forms[1])])
    verdict = compare(*logs.on_common_ground(gpu, tpu), 1e-4)
    assert verdict.passed == (cause is None)
    assert cause is None or re.search(cause, verdict.cause)


def test_means_over_other_updates_are_not_compared():
    a, b = (logs.parse(progress(n, "json") for n in range(step, 21, step)) for step in (5, 10))
    assert "one --log-interval" in compare(*logs.on_common_ground(a, b), 1e-4).cause


@pytest.mark.slow
def test_the_log_of_fairseq_without_the_plugin(pairs, tmp_path, capsys):
    job = (pairs, TRANSLATION, "--max-tokens 300 --dropout 0 --max-update 12 --no-save")
    job += ("--log-interval 3 --num-workers 0",)
    stock = shell("fairseq-train", *job, "--cpu --update-freq 4 --log-format simple")
    (tmp_path / "gpu").write_text(stock.output)
    for replicas, status in ((4, 0), (3, 1)):
        (tmp_path / "ours").write_text(train(*job, reference(replicas)).output)
        assert main(words("parity", tmp_path / "gpu", tmp_path / "ours")) == status
    passed, failed = capsys.readouterr().out.split("FAIL")
    assert "updates compared:     4, from 3 to 12" in passed and "loss on valid" in passed
    assert "different batches" in failed


@pytest.mark.slow
def test_run_keeps_the_precision_and_says_what_it_left_out(pairs, tmp_path):
    job = (pairs, TRANSLATION, ONE_SHAPE, "--fp16 --dropout 0.3 --encoder-layerdrop 0.1")
    result = shell("fairseq-tpu parity --updates 3 --json --run", *job, "--disable-validation")
    verdict = json.loads(result.output[result.output.index("{") :])
    assert verdict["tolerance"] == 1e-2 > verdict["largest"] > 1e-5, "bf16 has run"
    assert [what.split()[0] for what in verdict["not_tested"]] == ["dropout", "layer", "fp16"]


@pytest.mark.slow
@pytest.mark.parametrize("part", ["output", "gradient"])
def test_run_names_a_faulty_layer(pairs, part):
    job = (
        pairs,
        TRANSLATION,
        ONE_SHAPE,
        TEST_PLUGIN,
        "--arch habitual --updates 4 --disable-validation",
    )
    result = shell("fairseq-tpu parity --run", *job, env={"HABIT": f"wrong_{part}"}, fails=True)
    # fc2 passes a wrong gradient on to fc1, whose own is the first to show it.
    layer = "fc2" if part == "output" else "fc1"
    assert f"first module whose {part} differs: decoder.layers.0.{layer} " in result.output


@pytest.mark.slow
def test_run_names_a_faulty_convolution_of_the_waveform(speech):
    job = (speech, WAV2VEC, TEST_PLUGIN, "--batch-size 1 --num-batch-buckets 1")
    job += ("--updates 2 --disable-validation",)
    result = shell("fairseq-tpu parity --run", *job, env={"HABIT": "wrong_convolution"}, fails=True)
    assert "output differs: feature_extractor.conv_layers.1.0 " in result.output


def test_doctor_gives_each_problem_its_fix(monkeypatch, capsys):
    monkeypatch.setenv("XRT_TPU_CONFIG", "localservice;0;localhost:51011")
    monkeypatch.setenv("XLA_USE_BF16", "0")
    monkeypatch.setitem(doctor._TESTED, "torch", "1.5.")
    assert main(words("doctor --no-self-test --json")) == 1
    fixes = {
        f["subject"]: f["fix"] for f in json.loads(capsys.readouterr().out)["findings"] if f["fix"]
    }
    assert fixes["XRT_TPU_CONFIG"] == "unset XRT_TPU_CONFIG"
    assert fixes["torch"].startswith("install torch==1.5.*")
    assert "XLA_USE_BF16" not in fixes


@pytest.mark.slow
def test_doctor_on_this_machines_own_devices():
    """On a TPU VM, this is the test that runs on the chips."""
    result = shell(
        "fairseq-tpu doctor",
        env={"PJRT_DEVICE": "TPU" if doctor.count_tpu_chips() else "CPU", "XLA_FLAGS": ""},
    )
    assert "5 updates on each device" in result.output
    assert result.output.endswith("ready to train\n")
