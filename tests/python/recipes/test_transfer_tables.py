"""CSV files as people save them."""

import csv
import gzip
import io
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundel.errors import UsageError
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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_gives_the_encoding(read, encoding):
    content = written([("text", "label"), *PAIRS]).encode(encoding)
    assert read(content) == read(gzip.compress(content)) == EXPECTED
    assert read(content, encoding="cp1251") == EXPECTED


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("utf-16-le", "The café took €5 😀"),
        ("utf-16-be", "The café took €5 😀"),
        ("cp1252", "The café took “€5”"),
        ("latin-1", "São Paulo"),
        ("mac-roman", "São Paulo"),
        ("windows-1250", "łódź i żal"),
        ("cp1251", "Где моя карта, она не пришла"),
        ("cp1255", "איפה הכרטיס שלי"),
        ("cp874", "บัตรของฉันอยู่ที่ไหน"),
        ("cp932", "カードがまだ届いていません。表"),
        ("shift_jis", "カードがまだ届いていません。"),
        ("cp949", "카드가 아직 안 왔어요"),
        ("cp950", "我的卡在哪裡"),
        ("gb18030", "我的卡在哪里"),
    ],
)
def test_any_other_encoding_is_named_and_never_guessed(read, encoding, text):
    # Long enough that blocks end within characters.
    table = [("ab"[at % 2], f"{at} {text}") for at in range(9000)]
    content = written([("label", "text"), *table]).strip().encode(encoding)
    assert read(content, encoding=encoding)[0] == [text for _, text in table]
    with pytest.raises(UsageError, match=r"line [12]: .* give (its )?--encoding"):
        read(content)


def test_a_late_byte_of_another_encoding_is_found(read):
    with pytest.raises(UsageError, match="line 200002: this is not UTF-8"):
        read(b"text,label\n" + b"plain,a\nwords,b\n" * 100_000 + b"caf\xe9,a\n")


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
        ("one\ntwo\nthree\n", "there is only one column"),
        ("text,label\ngood,1\nwell, no,0\nbad,0\n", "line 3: expected 2 fields, but found 3; put"),
        ('text,label\n"a, b",1\nc,0\nd,0\n"open, e,0\nf,1\n', "line 5: a quote is never closed"),
        (b"PK\x03\x04\x14\0\0\0", "is a spreadsheet"),
        (b"text,label\ngood,1\nb\0d,0\nfine,1\n", "line 3: a NUL"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_line(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content)


def test_limits(read, file):
    assert len(read(f"text,label\n{'x' * 300_000},1\nshort,0\n")[0][0]) == 300_000
    with pytest.raises(UsageError, match="line 3: the row is longer than the limit of 64 MiB"):
        read(gzip.compress(b"text,label\nshort,0\n") + gzip.compress(b"x" * 2**24, 1) * 1000)
    with (path := file("")).open("wb") as sparse:
        sparse.truncate(2**31 + 1)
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


TEXTS = [f"my card number {at} is late" for at in range(30)]
CLAUSES = [f"thanks; {text}" if at % 3 else text for at, text in enumerate(TEXTS)]
COMMAS = [f"hello, {text}" for text in TEXTS]
PHOTOS = [f"photos/{letter}.jpg" for letter in "abcdefg"]


def lines(*cells):
    return "".join(f"{each}\n" for each in cells)


def numbered(texts, key="{}"):
    return [f"{key.format(at)},{text}" for at, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (lines("Tickets in May,", ",", "id,text", *numbered(TEXTS)), TEXTS),
        (lines("Tickets in May", "Nummer,Anliegen", *numbered(TEXTS)), TEXTS),
        (lines("Customer reviews", "id,text", *numbered(TEXTS)), TEXTS),
        (lines('"May, so far', "id,text", *numbered(TEXTS)), TEXTS),
        (lines("id,feedback", *numbered(TEXTS, "T{}")), TEXTS),
        (lines("Nummer,Anliegen", *numbered(TEXTS, "T{}")), TEXTS),
        (lines(*numbered(TEXTS, "T{}")), TEXTS),
        (lines("review_text", *TEXTS), TEXTS),
        (lines("Review Text", *COMMAS), COMMAS),
        (lines("kunden_anfrage", *TEXTS), TEXTS),
        (lines("Tickets in May", "text", *CLAUSES), CLAUSES),
        (lines("0", *TEXTS), TEXTS),
        (lines(*CLAUSES), CLAUSES),
        (lines(*CLAUSES[1:]), CLAUSES[1:]),
        (lines(*COMMAS), COMMAS),
        (lines("very late", *TEXTS), ["very late", *TEXTS]),
        (lines(*TEXTS[:20], "comment", *TEXTS[20:]), [*TEXTS[:20], "comment", *TEXTS[20:]]),
        (lines("Aufnahme", *PHOTOS), PHOTOS),
        (lines(*PHOTOS), PHOTOS),
    ],
    ids=range(19),
)
def test_titles_headers_and_punctuation_shift_no_input(file, content, expected):
    assert read_inputs(file(content), TableOptions()) == expected


@pytest.mark.parametrize("first", ["Anliegen", "thanks", "bad review"])
def test_a_first_row_that_may_be_either_is_asked_about(file, first):
    path = file(lines(first, *TEXTS))
    with pytest.raises(UsageError, match=f"line 1: .* '{first}' is the header or data; give --h"):
        read_inputs(path, TableOptions())
    assert read_inputs(path, TableOptions(header=True)) == TEXTS
    assert read_inputs(path, TableOptions(header=False)) == [first, *TEXTS]


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize("classes", [("0", "1"), ("good", "bad")])
@pytest.mark.parametrize("order", [1, -1])
def test_stray_quotes_anywhere_lose_no_row(read, delimiter, classes, order):
    choose = random.Random(0)
    # More than one chunk, and most quotes far below the rows that the layout is judged from.
    texts = [f"item {at} of the order that came last week" for at in range(30_000)]
    forms = ['"Best buy ever', 'screen of 24"', '"Big" Jim', 'a 5" nail', '"one" and "two"']
    for at in choose.sample(range(len(texts)), 300):
        texts[at] = choose.choice(forms)
    texts[20], texts[21], texts[-1] = forms[0], forms[1], forms[0]
    labels = [choose.choice(classes) for _ in texts]
    table = [("text", "label"), *zip(texts, labels, strict=True)]
    assert read(lines(*(delimiter.join(row[::order]) for row in table))) == (texts, labels)


def test_quotes_that_may_be_stray_are_asked_about(file):
    texts = [*TEXTS[:5], '"Best buy ever', *TEXTS[5:9], 'screen of 24"', *TEXTS[9:]]
    path = file(lines("text", *texts))
    with pytest.raises(UsageError, match="line 7: a quote opens here and closes on line 12"):
        read_inputs(path, TableOptions())
    assert read_inputs(path, TableOptions(quoting="none")) == texts
    assert read_inputs(path, TableOptions(quoting="doubled"))[5] == "\n".join(texts[5:11])[1:-1]


def test_backslash_quoting_is_read_wherever_it_starts(read):
    odd = ['a "big", red pen', 'screen of 24"', '"quoted"', 'say "two\nlines"', 'a\\b "c"', 'd"']
    texts = [*TEXTS * 100, *odd, "plain, again"]
    labels = [str(at % 2) for at in range(len(texts))]
    escaped = (each.replace("\\", "\\\\").replace('"', '\\"') for each in texts)
    rows = (f'"{text}",{label}' for text, label in zip(escaped, labels, strict=True))
    assert read(lines("text,label", *rows)) == (texts, labels)


@pytest.mark.parametrize("mark", ["NA", "NULL", "?", "#N/A", "\\N", "nan", "#REF!", "-"])
def test_a_missing_value_is_no_class_among_words(file, capsys, mark):
    path = file(f"text,label\ngood,pos\nodd,{mark}\nbad,neg\nplain,None\n")
    assert read_labelled(path, TableOptions())[1] == ["pos", "neg", "None"]
    assert "skipped 1 row without an input or a label (line 3)" in capsys.readouterr().err
    assert read_labelled(path, TableOptions(), [mark, "pos", "neg", "None"])[1][1] == mark


def test_spellings_of_a_label_are_one_class(file):
    path = file("text,label\nv,Card\nw,card\nx,card\ny,card.\nz,A\nu,a\n")
    assert read_labelled(path, TableOptions())[1] == [*["card"] * 4, "A", "a"]
    assert read_labelled(path, TableOptions(), ["CARD"])[1][:4] == ["CARD"] * 4
    assert read_labelled(path, TableOptions(), ["Card", "card"])[1][:2] == ["Card", "card"]


def test_numbers_do_not_stand_in_for_a_missing_column_of_texts(file):
    with pytest.raises(UsageError, match="no column of texts or paths"):
        read_inputs(file("id,rating\n1,5\n2,4\n"), TableOptions())


def test_joined_files_with_their_columns_in_another_order_are_refused(read):
    with pytest.raises(UsageError, match="line 4: the header comes again with its columns in an"):
        read("text,label\ngood,a\nbad,b\nlabel,text\na,fine\n")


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
