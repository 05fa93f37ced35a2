"""`read_csv`, on files as people save them."""

import csv
import io
import random

import pytest

import aiopipe as ap
from tests.support.readers import (  # noqa: F401
    read_outcomes,
    read_restoring_at_each_step,
    use_temporary_directory,
    write_file,
)

CLEAN = 'id,name\n007,"Ann, ""A"""\n2,Zoë\n'
ROWS = [{"id": "007", "name": 'Ann, "A"'}, {"id": "2", "name": "Zoë"}]


def read_rows(content, **options):
    dataset = ap.read_csv(write_file("a.csv", content), **options)
    actual = read_outcomes(dataset)
    assert actual == read_restoring_at_each_step(dataset)
    return actual


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN, {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n").rstrip(), {}),
        (CLEAN.replace("\n", "\r"), {}),
        ("\n,\n" + CLEAN.replace("\n", "\n\n,\n \n"), {}),
        (CLEAN.replace("\n", ",,\n"), {}),
        ('id;name\n007;"Ann, ""A"""\n2;Zoë\n', {}),
        ('id\tname\n007\tAnn, "A"\n2\tZoë\n', {}),
        ('id, name\n007, "Ann, ""A"""\n2, Zoë\n', {}),
        ('sep=:\nid:name\n007:Ann, "A"\n2:Zoë\n', {}),
        ('A "title\n\n' + CLEAN, {"skip_lines": 1}),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        (CLEAN.replace("id,name", "x,x"), {"columns": ["id", "name"]}),
        (CLEAN.partition("\n")[2], {"columns": ["id", "name"], "header": False}),
    ],
)
def test_dialect_variants_yield_same_rows(content, options):
    assert read_rows(content, **options) == ROWS


def test_spaces_are_stripped_only_with_spaced_header_and_detected_delimiter():
    assert read_rows("a,b\n1, 2\n") == [{"a": "1", "b": " 2"}]
    assert read_rows("a, b\n1, 2\n", delimiter=",") == [{"a": "1", " b": " 2"}]


def test_data_rows_resolve_delimiter_ambiguity_in_header():
    assert read_rows("item;mass, kg\na;1,5\nb;2\n") == [
        {"item": "a", "mass, kg": "1,5"},
        {"item": "b", "mass, kg": "2"},
    ]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("Report\n" + CLEAN, {}, "line 1: .*skip_lines="),
        ("Report\nof May\n\na;b\n1;2\n", {}, "line 1: .*skip_lines="),
        ("Report\na;b\n", {}, "line 1: .*skip_lines="),
        ("Report, May\na;b\n1;2\n", {}, "line 1: .*skip_lines="),
        ("Report, May\na;b\n1,5;2\n3,5;4\n", {}, "line 1: .*skip_lines="),
        ("Report,\n" + CLEAN, {}, "line 1: column 2 has values but no name.*skip_lines="),
        ("Report,,May\na,b,c\nx,y,z\n", {}, "line 1: column 2 has values but no name"),
        ("Report,\n" + CLEAN, {"columns": ["id", "name"]}, "line 1: it looks like a title"),
        ("Report,\n" + CLEAN, {"columns": ["a", "b"]}, "line 1: it looks like a title"),
        ("Sales, May\n\n" + CLEAN, {}, "line 1: it looks like a title"),
        ("Bank,X\nMonth,May\n\na,b,c\nx,y,z\n", {}, "line 1: .*most rows below it have 3"),
        ("Report\n" + CLEAN, {"delimiter": ","}, "line 1: .*skip_lines="),
        ("\na,b,a\n1,2,3\n", {}, "line 2: the header repeats the name 'a'.*columns="),
        ("a,b;c\n1,2;3\n", {}, "line 1: .*',' or ';'.*delimiter="),
        ("é,b\n1,2\n".encode("cp1252"), {}, "line 1: .*encoding="),
        (CLEAN, {"columns": ["a"]}, "line 1: it has 2 fields, but columns= has 1"),
        (CLEAN, {"types": {"ID": int}}, r"line 1: types= names 'ID'.*\['id', 'name'\]"),
        ('a,b\n1,"2\n3,4\n5,"6"\n', {}, "line 2: a quote opens here.*line 4.*quote=None"),
        ('a,b\n1,"' + "x\n" * 99 + '"\n', {"max_record_size": 50}, "line 2: .*max_record_size=50"),
        ('a,b\n1,"' + "x\n" * 99, {"max_record_size": 50}, "line 2: .*max_record_size=50"),
    ],
)
def test_ambiguous_file_is_fatal_and_names_parameter(content, options, message):
    with pytest.raises(ValueError, match=rf"(?s){message}.*a\.csv"):
        list(ap.read_csv(write_file("a.csv", content), **options).ignore_errors())


@pytest.mark.parametrize(
    ("start", "options"),
    [
        ("name,age\nAnn,three\n", {}),
        ("first name,age\nAnn,N/A\n", {}),
        ("first name,age\nAnn,\n", {}),
        ("first name,age\nAnn,three\n", {"columns": ["first name", "age"]}),
        ("first name,age\nAnn,three\n", {"types": {"age": str}}),
    ],
)
def test_text_cell_in_numeric_column_does_not_reject_header(start, options):
    content = start + "Bo,1\nCy,2\nDi,3\n"
    assert read_rows(content, **options) == list(csv.DictReader(io.StringIO(content)))


@pytest.mark.parametrize(
    ("title", "table"),
    [
        ("Customer list, May 2024\n", "name,age\nAnn,31\n"),
        ("Exported on:,01/05/2024 10:30\n,\n", "name,age\nAnn,NA\nBo,25\n"),
        ("Report,Sales\n\n", "id,name\n1,Ann\n2,Bo\n"),
        ("Account,Main\nCurrency,EUR\n", "day,amount\n" + "2024-05-01,1.5\n" * 8),
        ("Account,12345\nFrom,2024-05-01\n\n", "payee,amount\nAnn,1.5\n"),
    ],
)
def test_full_width_title_requires_skip_lines(title, table):
    with pytest.raises(ValueError, match=r"line 1: it looks like a title.*skip_lines="):
        list(ap.read_csv(write_file("a.csv", title + table)))
    expected = list(csv.DictReader(io.StringIO(table)))
    assert read_rows(title + table, skip_lines=title.count("\n")) == expected


@pytest.mark.parametrize(
    "content",
    [
        "first name,city\n\nAnn,Rome\nBo,Oslo\n",
        "first name,role in 2024\nAnn,cook\nBo,clerk\n",
        "first name,role in 2024\n\nAnn,cook\n\nBo,clerk\n\n",
        "first name,active\nAnn,true\nBo,false\nCy,true\n",
        "first name,email\n" + "Ann,ann@example.org\n" * 9,
        "setting name,default value\nmode,fast\n" + "retries,3\n" * 20,
        "country,2019,2020\nFrance,1,2\nSpain,3,4\n",
        "region,2024-01-01,2024-01-02\nnorth,1,2\n",
        ",0,1\n0,5,6\n1,7,8\n",
        "0,1\ncat,dog\n",
        '"1","2.5"\n3,4.5\n',
        "#,name\n1,Ann\n",
        "# x,y\n1,2\n",
        "word\nword\nother\n",
        "the setting,value\nmodel,resnet\ndata,digits\n" + "rate,0.1\n" * 9,
    ],
)
def test_header_with_partial_title_evidence_is_accepted(content):
    assert read_rows(content) == list(csv.DictReader(io.StringIO(content)))


def test_unterminated_quote_is_truncation():
    actual = []
    with pytest.raises(EOFError, match="line 4: the file ends within quotes"):
        actual.extend(ap.read_csv(write_file("a.csv", CLEAN + '3,"cut\nshort')).ignore_errors())
    assert actual == ROWS


def test_malformed_row_is_element_error():
    content = b'a,b\n"1\n1",2\n3\n4,5,6\n"7"7,8\n\xe9,9\n10,11\n'
    errors = [f"error at line {number}" for number in (4, 5, 6, 7)]
    assert read_rows(content) == [{"a": "1\n1", "b": "2"}, *errors, {"a": "10", "b": "11"}]


def test_empty_rows_are_skipped_unless_kept():
    empty = {"a": "", "b": ""}
    assert read_rows('a,b\n,\n"",\n') == [empty]
    assert read_rows("a,b\n,\n\n", keep_empty_rows=True) == [empty]
    assert read_rows('a\n""\n\nx\n') == [{"a": ""}, {"a": "x"}]
    assert read_rows("a,b\n") == read_rows("") == []


def test_index_column_keeps_empty_name():
    assert read_rows(",a\n0,x\n") == [{"": "0", "a": "x"}]


def test_quotes_can_be_ordinary_characters():
    assert read_rows('a\tb\n"x\ty"\n', quote=None) == [{"a": '"x', "b": 'y"'}]


def test_types_convert_their_columns():
    types = {"n": int, "ok": bool, "s": str}
    assert read_rows("n,ok,s,t\n1,False,,\n,TRUE,x,01\n1.5,1,,\n2,no,,\n", types=types) == [
        {"n": 1, "ok": False, "s": "", "t": ""},
        {"n": None, "ok": True, "s": "x", "t": "01"},
        "error at line 4",
        "error at line 5",
    ]
    with pytest.raises(ValueError, match="column 'n'"):
        list(ap.read_csv("a.csv", types=types))


def test_long_field_is_read_without_changing_global_field_limit():
    limit = csv.field_size_limit()
    field = 'a ""line""\n' * 50_000
    assert read_rows(f'a,b\n"{field}",1\n') == [{"a": field.replace('""', '"'), "b": "1"}]
    assert csv.field_size_limit() == limit < len(field)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("block_size", [8, 26, 200])
def test_csv_writer_output_round_trips_at_any_block_size(monkeypatch, encoding, block_size):
    monkeypatch.setattr("aiopipe.formats.text.BLOCK_SIZE", max(1, block_size // 2))
    generator = random.Random(block_size)
    fragments = ["a", "é", ",", ";", '"', "\n", "\r\n", "\r", " "]
    names = ["two\nlines", "b"]
    written = [
        {name: "".join(generator.choices(fragments, k=generator.randrange(1, 9))) for name in names}
        for _ in range(40)
    ]
    writer = csv.DictWriter(content := io.StringIO(), names)
    writer.writeheader()
    writer.writerows(written)
    assert read_rows(content.getvalue().encode(encoding), encoding=encoding) == written


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delimiter": "\\t"}, "delimiter must be one character"),
        ({"delimiter": '"'}, "delimiter must differ from quote"),
        ({"header": False}, "header=False needs the names as columns="),
        ({"columns": ["a", "a"]}, "columns must be one or more different names"),
        ({"types": {"a": "int"}}, r"types\['a'\] must be a function"),
    ],
)
def test_invalid_argument_is_rejected_at_construction(options, message):
    with pytest.raises((TypeError, ValueError), match=f"read_csv: {message}"):
        ap.read_csv("a.csv", **options)
