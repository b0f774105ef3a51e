"""fairseq-generate, fairseq-interactive and --eval-bleu on the devices."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from support.commands import PLUGIN, run, train, words, xla
from support.generation import (
    assert_generates_as_stock,
    assert_same_output,
    counts_of,
    modules_of_searches,
)
from support.jobs import BART, FCONV, LM, SMOOTHED, TRANSLATION

from fairseq_tpu.machine.chips import parse_topology
from fairseq_tpu.planning import processes, report

pytestmark = pytest.mark.slow
BRIEF = "--cpu --max-tokens 512 --num-workers 0 --dropout 0 --disable-validation --log-interval 99"
FEW = "--batch-size 4 --max-len-b 20 --num-workers 0"


def trained(folder, *job, updates=40):
    train(*job, BRIEF, f"--max-update {updates} --save-dir", folder, plugin="")
    return folder / "checkpoint_last.pt"


@pytest.fixture(scope="module")
def model(pairs, tmp_path_factory):
    job = (pairs, TRANSLATION, "--decoder-layers 2 --lr 2e-2")
    return trained(tmp_path_factory.mktemp("translator"), *job, updates=150)


def test_a_nan_among_the_values_ends_the_command_as_in_stock(pairs, model, tmp_path):
    state = torch.load(model, weights_only=False)
    state["model"]["decoder.layers.0.self_attn.v_proj.bias"][0] = np.nan
    torch.save(state, tmp_path / "broken.pt")
    job = ("generate", pairs, FEW, "--path", tmp_path / "broken.pt")
    assert "AssertionError" in run(*job, "--cpu", fails=True).output
    said = run(*job, PLUGIN, xla(2), fails=True).output
    assert "computes NaNs" in said and "Traceback" not in said


def test_defaults_on_eight_devices_in_three_graphs_for_each_shape(pairs, model):
    job = (pairs, "--gen-subset valid --nbest 5 --path", model)
    ours = assert_generates_as_stock(*job, devices=8)
    counts = counts_of(ours)
    assert counts["sentences"] == 40 and counts["reads"] * 8 <= counts["steps"]
    assert counts["graphs"] == 3 * ours.output.count("compiling generation for")
    assert ours.output.count("Metric: CompileTime") == 1


@pytest.mark.parametrize(
    "options",
    [
        "--beam 3 --nbest 3 --lenpen 2 --min-len 6 --temperature 1.3 --unkpen -9 --prefix-size 2",
        "--beam 1 --unnormalized --max-len-a 0.5 --max-len-b 1",
        "--score-reference",
    ],
)
def test_options_and_ensembles(pairs, model, options):
    both = model.with_name("checkpoint1.pt")
    assert_generates_as_stock(pairs, FEW, options, "--path", f"{model}:{both}")


def test_sentences_that_outgrow_the_short_cache_move_with_it(pairs, model):
    """With this bonus for <unk>, none ends before it must, which depends on its stock batch."""
    job = (pairs, "--gen-subset valid --beam 1 --batch-size 8 --unkpen -30 --path", model)
    ours = assert_generates_as_stock(*job, "--max-len-a 1 --max-len-b 80")
    assert re.search(r"compiling generation for \d+x32/48", ours.output)
    lengths = [len(x.split()) for x in re.findall(r"^P-\d+\t(.*)", ours.output, re.M)]
    assert min(lengths) > 80 and len(set(lengths)) > 1


def test_rows_stay_full_across_batches(pairs, model):
    """Most take under 12 steps and a few 200, so batches that wait for those would be 10% live."""
    job = (pairs, "--gen-subset train --beam 2 --nbest 2 --batch-size 64 --path", model)
    ours = assert_generates_as_stock(*job, devices=1)
    counts = counts_of(ours)
    assert counts["live"] >= 80 and counts["reads"] * 8 <= counts["steps"]
    shapes = re.findall(r"compiling generation for (\S+)", ours.output)
    assert sorted(shapes) == ["2x32/208", "60x32/48", "8x32/208"]


def test_no_graph_holds_f64_scatters_or_sorts_the_vocabulary(tmp_path, elsewhere):
    for side in ("en", "es"):
        (tmp_path / f"dict.{side}.txt").write_text("".join(f"{n} 1\n" for n in range(5000)))
    searches = [
        "--beam 2 --no-repeat-ngram-size 3 --unkpen 0.5 --temperature 0.7",
        "--sampling --sampling-topp 0.8 --no-repeat-ngram-size 2 --max-len-b 9 --bf16",
        "--sampling --sampling-topk 3 --max-len-b 9",
    ]
    sorted_lengths = []
    for graphs in elsewhere(modules_of_searches, tmp_path, searches):
        for name, text in graphs:
            assert not re.search(r"[<x]f64>|stablehlo\.scatter", text), name
            assert ("stablehlo.while" in text) == (name == "decoding")
            sorts = re.findall(r"stablehlo\.sort.*?\}\) : \(tensor<\d+x(\d+)", text, re.S)
            assert len(sorts) == text.count("stablehlo.sort")
            sorted_lengths += map(int, sorts)
    assert max(sorted_lengths) == 2 * 2 * 128  # A block of words for each candidate.


def test_no_ngram_repeats_on_the_devices_or_the_host(pairs, model):
    job = (pairs, FEW, "--min-len 15 --no-repeat-ngram-size 2 --path", model)
    ours = assert_generates_as_stock(*job, stock=PLUGIN)
    assert "fairseq 0.12.2 blocks none" in ours.output
    for line in re.findall(r"^H-\d+\t\S+\t(.*)", ours.output, re.M):
        pairs_of_words = list(zip(line.split(), line.split()[1:], strict=False))
        assert len(set(pairs_of_words)) == len(pairs_of_words) >= 14


def test_sampling_follows_the_seed_and_not_the_devices(pairs, model):
    job = (pairs, FEW, "--sampling --sampling-topp 0.8 --beam 3 --nbest 3 --path", model, PLUGIN)
    one, two = (run("generate", *job, xla(n), "--metrics-debug") for n in (1, 2))
    assert_same_output(one, two)
    assert not two.host_operations()
    assert len(set(re.findall(r"^H-.*", one.output, re.M))) > 12


def test_sampling_from_the_best_word_is_stocks_greedy_search(pairs, model):
    job = (pairs, FEW, "--beam 1 --path", model)
    sampled = run("generate", *job, "--sampling --sampling-topk 1", PLUGIN, xla(2))
    assert_same_output(sampled, run("generate", *job))


def test_bf16(pairs, model):
    job = (pairs, FEW, "--score-reference --path", model, PLUGIN)
    runs = run("generate", *job, xla(2), "--fp16"), run("generate", *job)
    ours, exact = (np.array(re.findall(r"^H-\d+\t(\S+)", x.output, re.M), float) for x in runs)
    assert 1e-5 < np.abs(ours - exact).max() < 0.1
    searched = run("generate", pairs, FEW, "--path", model, xla(2), "--bf16 --metrics-debug")
    assert searched.output.count("\nH-") == 6 and not searched.host_operations()


def test_interactive(pairs, model, text):
    pieces = ["--bpe sentencepiece --sentencepiece-model", pairs / "sentencepiece.model"]
    job = (pairs, pieces, "--buffer-size 4 --batch-size 2 --max-len-b 20 --input", text / "test.en")
    assert_generates_as_stock(*job, "--path", model, command="interactive")


def test_interactive_finds_the_folders_tokenizer(pairs, model, text, tmp_path):
    def lines(kinds, *flags):
        output = run("interactive", pairs, "--cpu --max-len-b 20 --path", model, *flags).output
        return re.findall(rf"^[{kinds}]-\d+\t(.*)", output, re.M)

    raw = ("--input", text / "test.en")
    told = lines(
        "SHD", raw, "--bpe sentencepiece --sentencepiece-model", pairs / "sentencepiece.model"
    )
    assert lines("SHD", raw) == told and len(told) == 18
    assert lines("D", raw, "--post-process sentencepiece") == told[2::3]
    (tmp_path / "pieces").write_text("\n".join(told[::3]) + "\n")
    assert lines("H", "--input", tmp_path / "pieces") == told[1::3]


def test_unknown_words_are_copied_from_the_source(pairs, model, tmp_path):
    for side in ("en", "es"):
        shutil.copy(pairs / f"dict.{side}.txt", tmp_path)
        (tmp_path / f"test.en-es.{side}").write_text("Zug Bahn Gleis\n")
    (tmp_path / "words").write_text("Zug tren\nBahn vía\n")
    job = (tmp_path, "--cpu --dataset-impl raw --unkpen -30 --beam 1 --max-len-b 4 --path", model)
    aligned = re.search(r"^A-0\t(.*)", run("generate", job, "--print-alignment").output, re.M)[1]
    places = [int(pair.split("-")[0]) for pair in aligned.split()]
    for file, source in ([], "Zug Bahn Gleis"), (tmp_path / "words", "tren vía Gleis"):
        output = run("generate", job, PLUGIN, "--replace-unk", file).output
        expected = [source.split()[place] for place in places]
        assert re.search(r"^H-0\t\S+\t(.*)", output, re.M)[1].split() == expected != []
    refused = run("generate", pairs, "--tpu --replace-unk --path", model, fails=True).output
    assert "only with --dataset-impl raw" in refused and "Traceback" not in refused


@pytest.mark.parametrize("task", ["", "--task translation_from_pretrained_bart --langs en,es"])
def test_bart_and_mbart_which_ends_with_the_language_tag(pairs, tmp_path, task):
    model = trained(tmp_path, pairs, task, BART, SMOOTHED, "--lr 2e-2")
    assert_generates_as_stock(pairs, task, FEW, "--path", model)


def test_a_language_model_goes_on_from_prompts(monolingual, text, tmp_path):
    adaptive = "--adaptive-softmax-cutoff 100 --criterion adaptive_loss --ddp-backend legacy_ddp"
    model = trained(tmp_path, monolingual, LM, adaptive, "--sample-break-mode eos")
    (prompts := tmp_path / "prompts").write_text("el\nla casa es\n\nun perro\n")
    pieces = ["--bpe sentencepiece --sentencepiece-model", monolingual / "sentencepiece.model"]
    job = (monolingual, "--task language_modeling --temperature 0.9", pieces, FEW, "--path", model)
    assert_generates_as_stock(*job, "--buffer-size 4 --input", prompts, command="interactive")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--generate-on-host", "--generate-on-host"),
        ("--beam 4 --diverse-beam-groups 2", "DiverseBeamSearch"),
        ("--print-alignment", "SequenceGeneratorWithAlignment"),
        ("--retain-dropout", "--retain-dropout"),
    ],
)
def test_other_searches_run_on_the_host(pairs, model, flags, reason):
    ours = run("generate", pairs, FEW, flags, "--path", model, PLUGIN, "--tpu")
    assert f"runs on the host, in fp32, because of {reason}" in ours.output
    assert ours.output.count("\nH-") == 6 and "running on XLA" not in ours.output


def test_other_models_run_on_the_host(pairs, tmp_path):
    job = (pairs, FEW, "--path", trained(tmp_path, pairs, FCONV, updates=1))
    ours = run("generate", *job, PLUGIN, "--tpu")
    assert "runs on the host" in ours.output
    assert_same_output(ours, run("generate", *job))


def test_an_impossible_length_is_an_error(pairs, model):
    failed = run("generate", pairs, FEW, "--min-len 30 --path", model, "--tpu", fails=True)
    assert "error: --min-len is 30" in failed.output and "Traceback" not in failed.output


BLEU = (
    "--eval-bleu --eval-bleu-args '"
    + json.dumps({"beam": 2, "max_len_a": 0.5, "max_len_b": 2})
    + "'"
)


@pytest.mark.parametrize(
    "ours", [xla(8), f"{xla(2)} --pack --ddp-backend fully_sharded", "--cpu --emulate-replicas 2"]
)
def test_bleu_is_that_of_fairseq_without_the_plugin(pairs, model, ours):
    """Each update holds all the data. Most hypotheses are cut off by their stock batch's width."""
    job = (
        pairs,
        TRANSLATION,
        "--decoder-layers 2 --lr 1e-3 --dropout 0 --train-subset test",
        BLEU,
    )
    job += ("--max-update 2 --max-tokens 4000 --max-tokens-valid 128 --no-save --num-workers 0",)
    job += ("--finetune-from-model", model)
    stock = train(*job, "--cpu", plugin="").values("valid", "bleu").tolist()
    result = train(*job, ours, "--num-batch-buckets 1")
    assert result.values("valid", "bleu").tolist() == stock and 0 < stock[0] != stock[1]
    assert "--cpu" in ours or (result.graphs()[1] == 0 and "on the host" not in result.output)


def test_bleu_leaves_the_language_tag_out_as_generate_does(pairs, tmp_path):
    task = "--task translation_from_pretrained_bart --langs en,es"
    job = (pairs, task, TRANSLATION, "--cpu --max-tokens 512 --num-workers 0 --dropout 0")
    job += ("--lr 2e-2 --valid-subset test --validate-interval 99 --save-interval 99 --eval-bleu",)
    job += (
        '--eval-bleu-remove-bpe sentencepiece --eval-bleu-args \'{"beam": 1, "max_len_b": 20}\'',
    )
    job += ("--best-checkpoint-metric bleu --maximize-best-checkpoint-metric --save-dir", tmp_path)
    silent = """--eval-bleu-args '{"beam": 1, "max_len_b": 1}' --max-update 10 --no-save"""
    assert train(*job, silent).values("test", "bleu").tolist() == [0]
    (inflated,) = train(*job, "--max-update 150", plugin="").values("test", "bleu")
    resumed = train(*job, "--max-update 151")
    flags = "--beam 1 --max-len-b 20 --post-process sentencepiece --scoring sacrebleu --path"
    generated = run("generate", pairs, task, flags, tmp_path / "checkpoint_best.pt").output
    expected = float(re.search(r"BLEU = ([\d.]+)", generated)[1])
    assert resumed.values("test", "bleu").tolist() == [expected]
    assert 0 < expected < inflated and (tmp_path / "earlier_best.pt").exists()


def test_bleu_stops_where_max_valid_steps_does(pairs, model):
    job = (
        pairs,
        TRANSLATION,
        "--decoder-layers 2 --finetune-from-model",
        model,
        BLEU,
        "--batch-size 4",
    )
    job += ("--max-update 1 --no-save --cpu --max-valid-steps 1 --eval-bleu-print-samples",)
    ours, stock = (train(job, plugin=plugin).output for plugin in (PLUGIN, ""))
    assert ours.count("example hypothesis") == stock.count("example hypothesis") == 2


def test_plan_counts_the_memory_of_generation(pairs, tmp_path, monkeypatch):
    def compiled(graph, topology):
        return {"temporary_bytes": 2**40 * bool(re.match(r"decoding \d", graph["name"]))}

    monkeypatch.setattr(processes, "compile_graph", compiled)
    job = words(pairs, TRANSLATION, BLEU, PLUGIN, "--batch-size 4 --num-batch-buckets 1")
    planned = report.plan(job, parse_topology("v5e-8"), tmp_path)
    names = [graph["name"].rpartition(" ")[0] for graph in planned["graphs"][-3:]]
    assert names == ["decoding setup", "encoding", "decoding"]
    assert planned["graphs"][-1]["other_bytes"] > planned["optimizer_bytes"]
    assert not planned["fits"] and "--eval-bleu-args" in planned["advice"][1]
