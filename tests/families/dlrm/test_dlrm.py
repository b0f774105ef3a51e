import json
import math

import demo_clicks
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.commands import reference, refusal, train, words, xla
from support.comparisons import assert_parity, assert_same_tensors, load
from support.sharding import collectives, dump_graphs, read_graphs

from fairseq_tpu.cli.main import main
from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.dlrm.criteo import Numbering, parse_line
from fairseq_tpu.families.dlrm.criterion import area_under_curve, score_histogram
from fairseq_tpu.families.dlrm.data import PreparedData, RandomRows, record_type
from fairseq_tpu.families.dlrm.schedule import rate_at

slow = pytest.mark.slow
DLRM = "--task dlrm --arch dlrm --criterion dlrm --optimizer sgd --lr-scheduler dlrm"
RANDOM = (
    f"{DLRM} --arch-embedding-size 5003-3-40 --arch-sparse-feature-size 12 --arch-mlp-bot 5-12 "
    "--arch-mlp-top 8-1 --num-indices-per-lookup 4 --batch-size 4 --num-batches 9 --lr 0.5 "
    "--lr-num-warmup-steps 2 --lr-decay-start-step 3 --lr-num-decay-steps 9"
)


@pytest.mark.slow
def test_the_published_small_case(tmp_path):
    """DLRM's weights and data for --numpy-rand-seed 727, and the losses that it prints."""
    random, rows = np.random.RandomState(727), RandomRows([1000] * 3, 8, 3, fixed=True)
    records = np.zeros((4, 16), record_type(8, 3, 3))
    for batch in records:
        drawn = rows.draw(random, 16)
        for name in records.dtype.names:
            batch[name] = drawn[name]
    records.tofile(tmp_path / "rows.bin")
    description = {
        "version": 1,
        "kind": "criteo",
        "dense_width": 8,
        "bag": 3,
        "table_sizes": [1000] * 3,
    }
    (tmp_path / "fairseq_tpu.json").write_text(
        json.dumps({**description, "splits": {"train": [0, 64], "valid": [0, 16]}})
    )
    result = train(
        DLRM,
        "--arch-sparse-feature-size 4 --arch-mlp-bot 8-8-4 --arch-mlp-top 8-1 "
        "--numpy-rand-seed 727",
        "--lr 0.1 --lr-num-warmup-steps 2 --lr-decay-start-step 2 --batch-size 8 --max-epoch 1",
        "--curriculum 1 --no-save --tpu-model-parallel-group-len 2 "
        "--data-generation dataset --data-dir",
        tmp_path,
        xla(2),
    )
    published = [0.200220, 0.205670, 0.147659, 0.111316]
    np.testing.assert_allclose(result.losses() / 16, published, rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def with_embedding_bags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dlrm")
    return train(RANDOM, "--update-freq 2 --max-epoch 2", reference(8), "--save-dir", folder), load(
        folder
    )


@slow
@pytest.mark.parametrize("group", [1, 2, 4, 8])
def test_sharded_tables_train_as_embedding_bags_do(with_embedding_bags, tmp_path, group):
    stock, checkpoint = with_embedding_bags
    job = f"--update-freq 2 --max-epoch 2 --metrics-debug --tpu-model-parallel-group-len {group}"
    ours = train(RANDOM, job, xla(8), "--save-dir", tmp_path)
    np.testing.assert_allclose(ours.raw(), stock.raw(), rtol=1e-4)
    for key in ("loss", "auc"):
        np.testing.assert_allclose(ours.values("valid", key), stock.values("valid", key), rtol=1e-3)
    assert_same_tensors(load(tmp_path)["model"], checkpoint["model"], tolerance=1e-5)
    assert ours.graphs() == (4, 0)
    assert not ours.host_operations()
    assert ours.values("train", "ms_per_update").all()


@slow
def test_no_table_is_exchanged_or_copied(tmp_path):
    dump_graphs(tmp_path, RANDOM, "--tpu-model-parallel-group-len 4", xla(8))
    update, tables = read_graphs(tmp_path, "after")
    exchanged = [
        math.prod(s) for graph in (update, tables) for i in collectives(graph) for s in i.shapes
    ]
    assert 0 < max(exchanged) < 5003
    with_all_rows = [(i.operation, i.shapes[0]) for i in update if i.shapes and 5046 in i.shapes[0]]
    assert {operation for operation, _ in with_all_rows} <= {"parameter", "bitcast"}
    assert {math.prod(shape) for _, shape in with_all_rows} == {5046 * 12 // 4}


@slow
def test_other_optimizers_get_whole_tables():
    job = "--optimizer adam --lr 1e-2 --clip-norm 0.1 --arch-interaction-op cat --max-update 6"
    losses = "--loss-function wbce --loss-weights 1-2 --round-targets --loss-threshold 0.3"
    assert_parity(RANDOM, job, losses, devices=2)
    assert "--optimizer sgd" in refusal(RANDOM, job, "--tpu-model-parallel-group-len 2", xla(2))


def test_schedule():
    rates = [rate_at(step, 1.0, 4, 6, 4) for step in range(1, 12)]
    assert rates == [0.25, 0.5, 0.75, 0.75, 0.75, 1, 9 / 16, 4 / 16, 1 / 16, 1 / 16, 1 / 16]
    assert [rate_at(step, 1.0, 2, 2, 0) for step in (1, 2, 99)] == [0.5, 1, 1]


def test_auc_is_the_share_of_pairs_in_order():
    random = np.random.default_rng(0)
    target = random.random(500) < 0.3
    logits = random.normal(target * 1.0)
    exact = (logits[target][:, None] > logits[~target]).mean()
    assert area_under_curve(
        score_histogram(torch.tensor(logits), torch.tensor(target))
    ) == pytest.approx(exact, abs=1e-3)


@given(
    st.lists(
        st.lists(st.integers(0, 20) | st.integers(2**31, 2**32 - 1), min_size=1, max_size=9),
        max_size=5,
    )
)
def test_categories_are_numbered_by_first_appearance(chunks):
    numbering, numbers = Numbering(), {}
    for chunk in chunks:
        assert numbering(np.array(chunk, np.uint32)).tolist() == [
            numbers.setdefault(x, len(numbers)) for x in chunk
        ]


@given(st.integers(0, 39), st.text("0189af-x. \t", max_size=9))
def test_a_field_is_read_or_named(place, text):
    fields = ["1"] * 40
    fields[place] = text
    try:
        values = parse_line("day.txt", 7, "\t".join(fields))
    except UsageError as error:
        assert str(error).startswith("day.txt, line 7: ")
        assert ("fields" if "\t" in text else f"field {place + 1} ") in str(error)
    else:
        field = text.strip() or "0"
        assert values[place] == (float(field) if place < 14 else int(field, 16))


@pytest.mark.parametrize(
    "resave",
    [
        lambda row: ",".join(row),
        lambda row: ";".join(f'"{field}"' for field in row),
        lambda row: "\t".join([*row, ""]),
        lambda row: "\t".join([x and f" {x}.0" for x in row[:14]] + row[14:]),
    ],
    ids=["commas", "quotes", "empty column", "floats"],
)
def test_criteo_as_pandas_and_spreadsheets_save_it(tmp_path, capsys, resave):
    demo_clicks.write(tmp_path / "plain", 20)
    rows = [line.split("\t") for line in (tmp_path / "plain").read_text().splitlines()]
    header = resave(["label", *["x"] * 39]).replace(".0", "")
    lines = [header, *map(resave, rows), resave([""] * 40)]
    (tmp_path / "saved").write_text("\r".join(lines))
    # A stray field would shift this row's hashes by one column.
    (tmp_path / "shifted").write_text(
        "\n".join([*lines, resave([*rows[0][:20], *rows[0][19:39], ""])])
    )
    for name, status in {"plain": 0, "saved": 0, "shifted": 2}.items():
        job = words("prepare criteo", tmp_path / name, "--out", tmp_path / f"{name}.out")
        assert main(job) == status
    assert "shifted, line 23: it has 4" in capsys.readouterr().err
    plain, saved = (tmp_path / f"{name}.out/rows.bin" for name in ("plain", "saved"))
    assert plain.read_bytes() == saved.read_bytes()


def test_prepare_criteo(tmp_path, capsys):
    demo_clicks.write(tmp_path / "clicks.txt", 38)
    lines = (tmp_path / "clicks.txt").read_text().splitlines()
    (tmp_path / "clicks.txt").write_bytes("\r\n".join([*lines, "", ""]).encode("utf-8-sig"))
    assert main(words("prepare criteo", tmp_path / "clicks.txt", "--out", tmp_path / "data")) == 0
    description = json.loads((tmp_path / "data/fairseq_tpu.json").read_text())
    assert description["splits"] == {"train": [0, 33], "test": [33, 36], "valid": [36, 38]}
    rows = PreparedData(tmp_path / "data", description, "valid").arrays(np.array([1]))
    fields = lines[37].split("\t")
    assert rows["target"].tolist() == [int(fields[0])]
    np.testing.assert_allclose(
        rows["dense"][0], [math.log1p(max(0, int(x or 0))) for x in fields[1:14]], 1e-6
    )
    seen = list(dict.fromkeys(line.split("\t")[39] for line in lines))
    assert (rows["indices"][0, 25, 0], description["table_sizes"][25]) == (
        seen.index(fields[39]),
        len(seen),
    )

    (tmp_path / "clicks.txt").write_text("\n".join([*lines, "1\t2"]))
    assert main(words("prepare criteo", tmp_path / "clicks.txt", "--out", tmp_path / "more")) == 2
    assert "line 39: it has 2 tab-separated fields" in capsys.readouterr().err
    assert {path.name for path in tmp_path.iterdir()} == {"clicks.txt", "data"}
