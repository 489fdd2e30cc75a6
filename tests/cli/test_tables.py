"""Tables and label files give what the same rows give as .npz, or an error that names the cause."""

import csv
import gzip
import io
import sys
from pathlib import Path

import numpy as np
import pytest

import haframe_fast as hf
from haframe_fast.cli import main
from haframe_fast.inputs.features import read_table
from tests.cli.fitting import CLASSES, arrays, error_of, fit_json, write_files

pd = pytest.importorskip("pandas")
pytest.importorskip("pyarrow")

ROWS = arrays(60, noise=0.6)
FEATURES, NAMES = ROWS["features"].astype(np.float32), ROWS["classes"][ROWS["labels"]]
PLACES = np.searchsorted(sorted(CLASSES), NAMES)
TABLE = pd.DataFrame(FEATURES, columns=list("abcdefgh")).assign(label=NAMES)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    write_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    np.savez("rows.npz", features=FEATURES, labels=NAMES)
    np.save("rows.npy", FEATURES)
    Path("sorted.txt").write_text("\n".join(sorted(CLASSES)))


def trained(capsys, train, *options):
    """The saved model's weights, and so all that was read."""
    fit_json(capsys, "--epochs", "1", "--save", "model", *options, train=train)
    return hf.load_classifier("model").head.output.weight.tolist()


def plain(table=TABLE, **options):
    return table.to_csv(index=False, **options)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (plain().encode(), ""),
        (TABLE.to_csv().encode(), ""),
        (plain(sep="\t").encode("utf-16"), ""),
        (plain(sep=";", decimal=",", lineterminator="\r\n").encode("utf-8-sig") + b";;;;;;;;\r\n", ""),
        (b"\n" + plain(sep=";").encode().rstrip(), ""),
        (plain().replace(",", ", ").encode(), ""),
        (plain(quoting=csv.QUOTE_ALL).replace("\n", ",\n").encode(), ""),
        (gzip.compress(plain(TABLE.set_axis([*range(8), "label"], axis=1)).encode()), ""),
        (plain(TABLE.assign(label=PLACES, id=range(60))).encode(), "--classes sorted.txt"),
        (plain().replace("\n", "\n   \n", 3).encode(), ""),
        (b"sep=;\n" + plain(sep=";").encode(), ""),
        (
            b"# Exported: 2024\nSource,lab\nReport,,,,,,,,\n,,,,,,,,\n"
            + plain().upper()[:21].encode()
            + plain()[21:].encode(),
            "",
        ),
        (plain(TABLE.assign(id="r")).encode() + b"1,2,3,4,5,6,7,8,,Total\n", ""),
        (plain().encode() + b"Total,2,3,4,5,6,7,8,\n", ""),
        (
            plain(TABLE.rename(columns={"label": "kind"}).assign(file="\xe9t\xe9", text="a,\nb")).encode(
                "cp1252"
            ),
            "--label-column kind --id-column file --ignore-columns text --table-encoding cp1252",
        ),
        (TABLE.astype({"label": "category"}).set_axis(np.arange(60) ** 2).to_parquet(), ""),
        (pd.DataFrame({"vector": list(FEATURES), "label": PLACES}).to_parquet(), "--classes sorted.txt"),
    ],
    ids=range(17),
)
def test_tables_as_people_save_them(capsys, data, options):
    Path("table").write_bytes(data)
    assert trained(capsys, "table", *options.split()) == trained(capsys, "rows.npz")


def test_label_files(capsys):
    expected = trained(capsys, "rows.npz")
    Path("lines.txt").write_text(
        "\r\n".join(f'"{name}"' for name in NAMES) + "\r\n\r\n", encoding="utf-8-sig"
    )
    TABLE["label"].to_csv("series.csv")
    np.savetxt("floats.txt", PLACES)
    np.save("names.npy", NAMES)
    for name in ("lines.txt", "series.csv", "floats.txt", "names.npy"):
        assert trained(capsys, "rows.npy", "--labels", name, "--classes", "sorted.txt") == expected
    both = fit_json(capsys, "--test", "rows.npy", "--test-labels", "lines.txt")
    assert both == fit_json(capsys, "--test", "rows.npz")
    assert "as with --labels" in error_of(capsys, "fit", "tree.csv", "rows.npy")
    Path("headed.txt").write_text("\n".join(["kind", *NAMES]))
    assert "got (61,); a header" in error_of(capsys, "fit", "tree.csv", "rows.npy", "--labels", "headed.txt")


def test_numbers_that_name_classes_are_names(capsys):
    Path("tree.csv").write_text("parent,child\n100,007\n100,2\n200,10\n200,0\n200,5\n")
    names = np.array(["10", "007", "2", "0", "10", "007"])[ROWS["labels"]]
    TABLE.assign(label=names).to_csv("table.csv", index=False)
    trained(capsys, "table.csv")
    assert hf.load_classifier("model").frame.classes == ["0", "2", "007", "10"]
    TABLE.assign(label=np.where(names == "0", "1", names)).to_csv("table.csv", index=False)
    assert "unknown: '1'" in error_of(capsys, "fit", "tree.csv", "table.csv")


def test_columns_are_matched_by_name_and_ids_are_carried_through(capsys):
    TABLE.to_csv("table.csv", index=False)
    ids = ["007", "-5", "=1+1", *map(str, range(57))]
    TABLE.iloc[:, ::-1].assign(name=ids, extra=1.5).to_csv("turned.csv", index=False)
    report = fit_json(capsys, "--test", "turned.csv", "--save", "model", train="table.csv")
    assert report == fit_json(capsys, "--test", "rows.npz", train="rows.npz")
    outputs = []
    for arguments in (["rows.npy"], ["turned.csv", "--id-column", "name"]):
        assert main(["predict", "model", *arguments]) == 0
        outputs.append(list(csv.DictReader(io.StringIO(capsys.readouterr().out))))
    assert [row.pop("input_name") for row in outputs[1]] == ["007", "-5", "'=1+1", *ids[3:]]
    assert outputs[0] == outputs[1]
    TABLE.drop(columns="c").to_csv("short.csv", index=False)
    assert "no column 'c'" in error_of(capsys, "predict", "model", "short.csv")


def test_a_column_like_an_id_gets_a_note(capsys):
    TABLE.assign(sample=range(60)).to_csv("table.csv", index=False)
    assert main(["fit", "tree.csv", "table.csv", "--epochs", "1"]) == 0
    assert "'sample' has a different integer in each row" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (plain(header=False), "needs a header"),
        (plain(TABLE.rename(columns={"label": "labels"})), "(did you mean 'labels'?)"),
        (plain(TABLE.assign(file="x.jpg")), "'file' holds 'x.jpg', which is no number"),
        (plain(TABLE.assign(c=TABLE.c.where(TABLE.index != 7))), "'c' has no value in row 7"),
        (plain(TABLE.assign(label=TABLE.label.where(TABLE.index != 7))), "row 7 of table is blank"),
        (plain(TABLE.rename(columns={"b": "a"})), "several columns named 'a'"),
        (plain(TABLE[["label"]]), "no column of features"),
        (plain(TABLE[:0]), "has no rows"),
        (plain() + "1,2\n", "Expected 9 columns, got 2"),
        ("", "cannot be read as a table"),
        (TABLE.to_parquet()[:-20], "cannot be read as a table"),
        (pd.DataFrame({"v": [[1.0], [1.0, 2.0]], "label": NAMES[:2]}).to_parquet(), "several lengths"),
    ],
    ids=range(12),
)
def test_a_bad_table_is_named_with_its_fault(capsys, data, message):
    Path("table").write_bytes(data if isinstance(data, bytes) else data.encode())
    assert message in error_of(capsys, "fit", "tree.csv", "table")


def test_missing_pyarrow_names_the_extra(capsys, monkeypatch):
    Path("table.csv").write_text(plain())
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "'tables' extra" in error_of(capsys, "fit", "tree.csv", "table.csv")


def test_a_last_row_of_a_class_named_like_a_total_stays(tmp_path):
    (path := tmp_path / "rows.csv").write_text("x,label\n1,sum\n2,product\n3,sum\n")
    assert read_table(str(path), ["label"]).column("label", "").to_pylist() == ["sum", "product", "sum"]
