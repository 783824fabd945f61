"""CSV files as people save them."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundel.errors import UsageError
from roundel.recipes.data import rows, text_files
from roundel.recipes.data.tables import TableOptions, read_inputs, read_labelled

PAIRS = [
    ("Where is my card?", "card"),
    ('He said "no", and left; then\nhe came back', "story"),
    ("The café took €5 twice", "card"),
    ("Once upon a time", "story"),
    ("It is lost, I think", "card"),
    ("The end of it", "story"),
]
EXPECTED = [text for text, _ in PAIRS], [label for _, label in PAIRS]


def written(table, **dialect):
    stream = io.StringIO()
    csv.writer(stream, **dialect).writerows(table)
    return stream.getvalue()


@pytest.fixture
def file(tmp_path):
    def write(content):
        path = tmp_path / "data.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def read(file):
    return lambda content, **options: read_labelled(file(content), TableOptions(**options))


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("header", [None, ("text", "label"), ("Frage", "Absicht"), ("0", "1")])
@pytest.mark.parametrize("order", [1, -1])
def test_any_separator_header_and_column_order(read, delimiter, header, order):
    table = [each[::order] for each in PAIRS]
    if header:
        table.insert(0, header if header[0] == "0" else header[::order])
    assert read(written(table, delimiter=delimiter)) == EXPECTED


@pytest.mark.parametrize(
    "encoding", ["utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_encodings(read, encoding):
    assert read(written([("text", "label"), *PAIRS]).encode(encoding)) == EXPECTED


@pytest.mark.parametrize(
    ("encoding", "texts"),
    [
        ("cp1251", ["Где моя карта, она не пришла", "Я хочу закрыть счёт сегодня"]),
        ("cp932", ["カードがまだ届いていません。", "今日は口座を解約したいです。"]),
    ],
)
def test_windows_encodings_of_other_scripts(read, encoding, texts):
    table = [(f"{text} {at}", "ab"[at % 2]) for at, text in enumerate(texts * 4)]
    assert read(written(table).encode(encoding))[0] == [text for text, _ in table]


def test_a_given_encoding_wins(read):
    assert read("łódź,a\nżal,b\nryż,a".encode("cp1250"), encoding="cp1250")[0][0] == "łódź"


@pytest.mark.parametrize(
    "wrap",
    [
        lambda body: "Export of March\n\ntext,label\n" + body,
        lambda body: "Export of March,\n,\ntext,label\n" + body,
        lambda body: "Exported on Monday, by Ann\ntext,label\n" + body,
        lambda body: "sep=,\n" + body,
        lambda body: " Text , LABEL \n" + body + ",\n\n\x1a",
        lambda body: "text,label\n" + body + "text,label\n",
        lambda body: body.replace("\r\n", ",,\r\n"),
        lambda body: body.replace("\r\n", "\r"),
        lambda body: body.replace('""', '\\"'),
    ],
)
def test_what_spreadsheets_and_people_add(read, wrap):
    assert read(wrap(written(PAIRS))) == EXPECTED


def test_further_columns(read):
    table = [(at, label, text) for at, (text, label) in enumerate(PAIRS)]
    assert read(written(table)) == EXPECTED
    assert read(written([("", "Category", "Review"), *table])) == EXPECTED


def test_columns_that_cannot_be_told_apart_must_be_named(read):
    table = written(
        [("q", "kind", "lang"), *((*pair, "ef"[at // 3]) for at, pair in enumerate(PAIRS))]
    )
    with pytest.raises(UsageError, match=r"'kind'.*'lang'.*--label-column"):
        read(table)
    assert read(table, label_column="kind") == read(table, label_column="2") == EXPECTED
    with pytest.raises(UsageError, match="no column 'sort'; it has 'q', 'kind', 'lang'"):
        read(table, label_column="sort")


def test_a_class_with_the_name_of_a_column_is_not_a_header(read):
    assert read("why,question\nso,answer\nhow,question\n")[0] == ["why", "so", "how"]


def test_unquoted_files_keep_their_quotation_marks(read):
    texts, labels = read('1,"Great" she said\n0,a 5" nail\n1,"never closed\n0,dull\n')
    assert texts == ['"Great" she said', 'a 5" nail', '"never closed', "dull"]
    assert labels == ["1", "0", "1", "0"]


def test_incomplete_rows_are_named(read, capsys):
    assert read("text,label\ngood,1\n,0\nbad,0\nfine,1\nwhat\n")[0] == ["good", "bad", "fine"]
    assert "skipped 2 rows without an input or a label (line 3, 6)" in capsys.readouterr().err


@pytest.mark.parametrize("missing", ["NaN", "n/a", "#DIV/0!", "NULL"])
def test_a_missing_number_is_neither_a_class_nor_a_header(read, capsys, missing):
    assert read(f"{missing},odd\n1,good\n0,bad\n1,fine\n")[1] == ["1", "0", "1"]
    assert "skipped 1 row without an input or a label (line 1)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("text,label\n", "a header and no rows"),
        ("one\ntwo\nthree\n", "needs a column of inputs and one of labels"),
        ("text,label\ngood,1\nwell, no,0\nbad,0\n", "line 3: 3 cells, but the table has 2"),
        ('text,label\n"a, b",1\nc,0\nd,0\n"open, e,0\nf,1\n', "line 5: a quotation mark is not"),
        (b"PK\x03\x04\x14\0\0\0", "is a spreadsheet"),
        (b"text,label\ngood,1\nb\0d,0\nfine,1\n", "line 3: a NUL"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_line(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content)


def test_limits(read, file):
    assert len(read(f"text,label\n{'x' * 300_000},1\nshort,0\n")[0][0]) == 300_000
    with pytest.raises(UsageError, match="line 3: a cell is longer than the limit"):
        read(f"text,label\nshort,0\n{'x' * (rows.MAX_CELL_CHARACTERS + 1)},1\n")
    with (path := file("")).open("wb") as sparse:
        sparse.truncate(text_files.MAX_BYTES + 1)
    with pytest.raises(UsageError, match="limit of 2 GiB"):
        read_labelled(path, TableOptions())


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("text\nwell, no\nyes, and, no\nso, so\n", ["well, no", "yes, and, no", "so, so"]),
        ('"one\ntwo"\nthree, four\nfive\nsix\n', ["one\ntwo", "three, four", "five", "six"]),
        ("id,wording\n1, padded \n2,\n3,third\n4,last\n", [" padded ", "", "third", "last"]),
        ("March report\n\nText\none\ntwo\n", ["one", "two"]),
        ("a lone text,card\n", ["a lone text"]),
        ('text\n""\none\ntext\n\n \ntwo\n""\n', ["", "one", "text", " ", "two", ""]),
        ('""\none\ntwo\n', ["", "one", "two"]),
        ("id,text\n1,one\n   \n2,two\n", ["one", "two"]),
        ("sentence\none\ntext\ntwo\n", ["one", "text", "two"]),
        (",\nid,text\n1,one\n,\nid,text\n2,two\n,\n,\n", ["one", "", "text", "two"]),
    ],
)
def test_inputs_without_labels(file, content, expected):
    assert read_inputs(file(content), TableOptions(), ["card"]) == expected


@pytest.mark.parametrize("reader", [read_inputs, read_labelled])
def test_no_other_column_stands_in_for_an_empty_one(file, reader):
    path = file("key,text,label\nfirst,,a\nsecond,,b\nthird,,a\n")
    with pytest.raises(UsageError, match=r"column 2 \('text'\) has no values"):
        reader(path, TableOptions())
    assert "second" in str(reader(path, TableOptions(text_column="key")))


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    texts=st.lists(
        st.text('ab é,;\t|"\n\\', min_size=1, max_size=12).map(str.strip).filter(bool), min_size=1
    ),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_wrote_comes_back(tmp_path_factory, texts, delimiter, quoting):
    labels = [str(at % 2) for at in range(len(texts))]
    table = [("text", "label"), *zip(texts, labels, strict=True)]
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(written(table, delimiter=delimiter, quoting=quoting).encode())
    assert read_labelled(path, TableOptions()) == (texts, labels)
