"""Which columns of numbers are ids, and which cells are the same id."""

import pytest

from tests.python.data.support import decoded, kinds, refusal, run, vocabulary, write_table

ROWS = range(60)


def labelled(path, columns):
    rows = len(next(iter(columns.values())))
    return write_table(path, {**columns, "y": [i % 2 for i in range(rows)]})


def words(directory, train, test=None):
    files = ["--train", labelled(directory / "train.csv", train)]
    files += ["--test", labelled(directory / "test.csv", test or train)]
    return ["csv", *files, "--label=y", "--noshuffle", "--output", directory / "out"]


IDS = [
    *["user_id", "movieId", "ID", "User ID", "userid", "ITEMID", "customer_no", "zip code", "sku"],
    *["InvoiceNo", "account number", "id_cliente", "advertiserid", "user", "item_id_2", "uid"],
    *["product_key", "unique_id", "store_nbr", "StockCode", "user.id", "shopid"],
]
QUANTITIES = [
    *["paid", "valid", "humid", "grid", "acid", "bid", "amountpaid", "is_valid", "uricacid"],
    *["education-num", "number_of_items", "user_id_count", "n_user_id", "lines_of_code", "no"],
    *["width", "idle", "video", "users", "children_number", "covid", "price_index"],
]


def test_names_tell_ids_from_quantities(tmp_path):
    said = run(*words(tmp_path, {name: [i % 7 * 13 for i in ROWS] for name in IDS + QUANTITIES}))
    expected = dict.fromkeys(IDS, "categorical") | dict.fromkeys(QUANTITIES, "numerical")
    assert kinds(tmp_path / "out") == expected | {"y": "label"}
    assert said.count("ids, by its name; --numerical overrides") == len(IDS)


def test_spelling_tells_ids_from_quantities_and_a_flag_overrides(tmp_path):
    ids = {
        "month": [f"{i % 12 + 1:02}" for i in ROWS],
        "huge": [2**62 + i % 25 for i in ROWS],
        "contact": [4915112345000 + i % 9 for i in ROWS],
    }
    quantities = {
        "padded": [f"{i / 4:06.2f}" for i in ROWS],
        "seen": [1700000000000 + i for i in ROWS],
        "event_time": [1700000000000000000 + 10**9 * i for i in ROWS],
        "wait": [i if i % 9 else 2**63 - 1 for i in ROWS],
        "mass": [f"{i + 1}.5e+20" for i in ROWS],
        "ratio": ["#DIV/0!" if i % 3 == 0 else "inf" if i % 5 == 0 else i / 2 for i in ROWS],
    }
    command = words(tmp_path, ids | quantities)
    said = run(*command)
    expected = dict.fromkeys(ids, "categorical") | dict.fromkeys(quantities, "numerical")
    assert kinds(tmp_path / "out") == expected | {"y": "label"}
    assert decoded(tmp_path / "out", "train", 1) == [str(value) for value in ids["huge"]]
    assert "leading zero of '01'" in said
    assert "more digits than a float holds" in said

    run(*command, "--numerical=month,huge,contact")
    assert set(kinds(tmp_path / "out").values()) == {"numerical", "label"}
    assert "another flag" in refusal(*command, "--numerical=month", "--categorical=month")


@pytest.mark.parametrize(
    ("train", "test", "expected"),
    [
        (["17", "100000"], ["17.0", "1e+05", "017", "17.5"], ["17", "100000", "17", None]),
        (["17.0", "-1.0"], ["17", "-1", "18", "17.000"], ["17.0", "-1.0", None, None]),
        (["1842", "1234567"], ["1.842", "1 234 567", "18.42"], ["1842", "1234567", None]),
        (["true", "false"], ["TRUE", "False", "Tree"], ["true", "false", None]),
        (["02134", "10001"], ["2134", "2134.0", "10001.0"], ["02134", "02134", "10001"]),
        (["007", "7", "08"], ["7", "007", "07", "8", "7.0"], ["7", "007", None, None, "7"]),
    ],
)
def test_an_id_is_found_however_a_program_wrote_it(tmp_path, train, test, expected):
    run(*words(tmp_path, {"id": train}, {"id": test}))
    assert decoded(tmp_path / "out", "test") == expected


def test_two_spellings_in_one_file_are_one_id(tmp_path):
    run(*words(tmp_path, {"id": ["5", "17.0", "17", "5.0", "17"]}))
    assert vocabulary(tmp_path / "out") == ["17", "5"]
    assert decoded(tmp_path / "out", "train") == ["5", "17", "17", "5", "17"]


def test_ids_that_a_spreadsheet_rounded_are_refused(tmp_path):
    whole = {"card": [1234567890123456 + i % 5 for i in ROWS]}
    rounded = {"card": [*whole["card"][:9], "1.23457E+15"]}
    cause = "line 11: the column 'card' holds ids, but '1.23457E+15' has lost its last digits"
    assert "test.csv', " + cause in refusal(*words(tmp_path, whole, rounded))
    assert "train.csv', " + cause in refusal(*words(tmp_path, rounded, whole))
    assert "lost its last" in refusal(*words(tmp_path, {"user_id": ["1.23457E+15"] * 4}))


def test_row_numbers_are_left_out(tmp_path):
    rows = range(40)
    columns = {"#": [i + 1 for i in rows], "No.": rows, "n": [i % 7 for i in rows], "day": rows}
    assert "it numbers the rows" in run(*words(tmp_path, columns))
    left_out = [name for name, kind in kinds(tmp_path / "out").items() if kind == "ignored"]
    assert left_out == ["#", "No."]


def test_an_id_of_the_row_itself_is_left_out(tmp_path):
    rows = range(600)
    command = words(tmp_path, {"id": rows, "user_id": [i % 599 for i in rows]})
    assert "each row has its own" in run(*command)
    assert kinds(tmp_path / "out") == {"id": "ignored", "user_id": "categorical", "y": "label"}
    run(*command, "--categorical=id")
    assert len(vocabulary(tmp_path / "out")) == 600
