import csv
import math
import random
import statistics
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from evenstep import UserError
from evenstep.sources import hold_out, table
from support.files import put
from support.runs import read_json, summary

from evenstep_lab.tabular import MLP

TITANIC = ("experiment=tabular", "dataset.root=ship", "dataset.label_column=Survived")


def passengers(count, first=1):
    """Made up, with the columns, gaps and quoting of Kaggle's Titanic. Sorted by their labels."""
    draws, rows = random.Random(first), []
    for number in range(count):
        sex, rank = draws.choice(["male", "male", "female"]), draws.choice([1, 2, 3, 3])
        rows.append(
            {
                "Survived": int(draws.random() < (0.95 if sex == "female" else 0.3) - rank / 12),
                "Pclass": rank,
                "Name": f'Family{number}, Mr. "Nick" {first}',
                "Sex": sex,
                "Age": "" if draws.random() < 0.2 else draws.randint(1, 160) / 2,
                "Ticket": draws.choice(["", "", "", "PC "]) + str(draws.randint(1000, 99999)),
                "Fare": round(draws.expovariate(rank / 60), 4),
                "Cabin": "" if draws.random() < 0.75 else f"C{draws.randint(1, 200)}",
                "Embarked": draws.choice("SSSSSCCQ"),
            }
        )
    rows.sort(key=lambda row: row["Survived"])
    return [{"PassengerId": number, **row} for number, row in enumerate(rows, first)]


def write(path, rows, without=(), **dialect):
    Path(path).parent.mkdir(exist_ok=True)
    with Path(path).open("w", newline="") as file:
        names = [name for name in rows[0] if name not in without]
        writer = csv.DictWriter(file, names, extrasaction="ignore", **dialect)
        writer.writeheader()
        writer.writerows(rows)


def read(path):
    with Path(path).open() as file:
        return list(csv.DictReader(file))


def inputs_by_hand(row, preprocessing):
    inputs = []
    for column in preprocessing["columns"]:
        cell = "" if row[column["name"]] in preprocessing["missing"] else row[column["name"]]
        if "categories" in column:
            inputs += [cell == category for category in column["categories"]]
        else:
            inputs.append((float(cell) - column["mean"]) / column["std"] if cell else 0)
            inputs += [not cell] * column["flags_missing"]
    return list(map(float, inputs))


def test_the_titanic_layout_trains_predicts_and_exports_with_one_key(cli, refused):
    rows, new = passengers(600), passengers(40, first=601)
    new[0] |= {"Fare": "", "Embarked": "Unheard of"}
    write("ship/train.csv", rows)
    write("ship/test.csv", [dict(reversed(row.items())) for row in new], without=["Survived"])
    put("ship/gender_submission.csv", "PassengerId,Survived\n601,0\n")
    printed = cli("train", *TITANIC, "schedule.length=8epochs", "hydra.run.dir=run").out
    assert "Left out as ids: PassengerId" in printed and "Warning" not in printed
    majority = 1 - statistics.fmean(row["Survived"] for row in rows)
    assert summary("run")["last"]["val/accuracy"] > majority + 0.08

    cli("eval", "run", "--predictions=val.csv")
    held_out = {int(row["record"]) for row in read("val.csv")}
    fares = [row["Fare"] for number, row in enumerate(rows) if number not in held_out]
    cli("export", "run", "--out=export")
    preprocessing = read_json("export/preprocessing.json")
    fare = next(column for column in preprocessing["columns"] if column["name"] == "Fare")
    assert [fare["mean"], fare["std"]] == pytest.approx([np.mean(fares), np.std(fares)])

    Path("ship/train.csv").unlink()
    assert "`Embarked`, 1 of 40 rows" in cli("predict", "run", "ship/test.csv", "--out=new.csv").out
    write("shouted.csv", [row | {"Sex": row["Sex"].upper()} for row in new])
    assert "`Sex`, 40 of 40 rows" in refused("predict", "run", "shouted.csv", "--out=no.csv")
    inputs = torch.tensor([inputs_by_hand(row, preprocessing) for row in read("ship/test.csv")])
    model = MLP(inputs.shape[1], 2).eval()
    model.load_state_dict(load_file("export/model.safetensors"))
    confidences, classes = model(inputs).softmax(1).max(1)
    predicted = read("new.csv")
    assert [int(row["PassengerId"]) for row in predicted] == list(range(601, 641))
    assert [int(row["prediction"]) for row in predicted] == classes.tolist()
    assert [float(row["confidence"]) for row in predicted] == pytest.approx(confidences.tolist())


def test_a_price_is_learned_in_its_own_unit_and_a_fork_keeps_the_scaling(cli, refused):
    def houses(count):
        sizes = random.Random(0).sample(range(300, 3000), count)
        return [{"size": size / 10, "price": 90_000 + 170 * size} for size in sizes]

    write("houses.csv", houses(300))
    run = "train", "experiment=tabular", "dataset.root=houses.csv", "dataset.label_column=price"
    fix = "dataset.label_type=number task=regression"
    assert fix in refused(*run)
    cli(*run, *fix.split(), "schedule.length=15epochs", "hydra.run.dir=run")
    assert summary("run")["last"]["val/mae"] < 20_000  # the mean price would be off by 115,000
    write("houses.csv", houses(330))
    cli("fork", "run", "--weights-only", "schedule.length=1batch", "hydra.run.dir=fork")
    assert (
        read_json("fork/run.json")["facts"]["table"] == read_json("run/run.json")["facts"]["table"]
    )


def test_a_table_is_the_same_however_it_was_saved():
    pandas = pytest.importorskip("pandas")
    pytest.importorskip("pyarrow")
    rows = [
        row | {"Alone": row["Pclass"] > 1, "Day": f"1912-04-1{row['Pclass']}"}
        for row in passengers(80)
    ]
    write("plain.csv", rows)
    frame = pandas.read_csv("plain.csv", parse_dates=["Day"])
    frame.to_parquet("typed.parquet")
    frame.to_csv("indexed.csv", na_rep="NA", encoding="utf-8-sig")
    frame.to_csv("german.csv", sep=";", decimal=",", index=False)
    plain = table("plain.csv", "train", "Survived")
    for name in ("typed.parquet", "indexed.csv", "german.csv"):
        other = table(name, "train", "Survived")
        assert np.array_equal(other.x, plain.x) and np.array_equal(other.targets, plain.targets)
        assert np.array_equal(other.content_keys, plain.content_keys), name


def test_leaving_a_column_out_keeps_the_holdout():
    write("all.csv", passengers(80))
    tables = (table("all.csv", "train", "Survived", ignore=names) for names in (None, ["Fare"]))
    with_it, without = (hold_out(rows, 0.2)[1].indices.tolist() for rows in tables)
    assert with_it == without


def test_other_splits_follow_the_training_rows():
    put("data/train.csv", "zip,x,y\n01234,1,n\n01234,3,y\n99999,,y\n")
    put("data/val.csv", "y,x,zip\ny,4,55555\nn,?,99999\n")
    val = table("data", "val", "y")
    assert val.x.tolist() == [[0, 0, 2, 0], [0, 1, 0, 1]]
    assert (val.targets.tolist(), val.classes) == ([1, 0], ["n", "y"])
    assert len(table("data", "train", "y")) == 3


def test_a_split_column_is_followed_and_never_learned_from():
    put("all.csv", "x,part,label\n1,train,a\n3,train,b\n9,valid,a\n")
    with pytest.raises(UserError, match=r"dataset\.split_column=part"):
        table("all.csv", "train")
    assert table("all.csv", "val", split_column="part").x.tolist() == [[7]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"Fare": "free"}, "line 5, column `Fare`: 'free' is not a number"),
        ({"Fare": math.inf}, "line 5, column `Fare`: 'inf' is not a number"),
        ({"Fare": "1,200"}, "could be a decimal or thousands"),
        ({"Survived": ""}, "line 5 has no `Survived`"),
    ],
)
def test_a_bad_cell_is_named_before_training(refused, change, message):
    rows = passengers(80)
    rows[3] |= change
    write("ship/train.csv", rows)
    assert message in refused("train", *TITANIC)


def test_a_wrong_heading_is_refused_with_the_right_one(refused):
    write("ship/train.csv", passengers(30))
    assert "Did you mean Survived?" in refused("plan", *TITANIC, "dataset.label_column=Survive")
    assert "Did you mean Cabin?" in refused("plan", *TITANIC, "dataset.ignore=[Cabins]")
