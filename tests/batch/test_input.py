import csv
import io
import json
import random

import pytest

from shoal_batch import BatchError
from shoal_batch.readers import json_reader
from tests.support.paths import ROOT

TEXT = 'Greet Zoë\nWhat is 2, plus "two"?\n'
CSV = 'id,prompt,temperature\na,Greet Zoë,0.5\nb,"What is 2, plus\n""two""?",\n'
CSV_ROWS = [("a", "Greet Zoë", {"temperature": 0.5}), ("b", 'What is 2, plus\n"two"?', {})]
OBJECTS = [{"id": id, "prompt": prompt, **parameters} for id, prompt, parameters in CSV_ROWS]
JSONL = "".join(json.dumps(item, ensure_ascii=False) + "\n" for item in OBJECTS)
HI = [{"role": "user", "content": "Hi"}]


SAVED = {
    "clean": str.encode,
    "utf-8 mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n \n" + text.replace("\n", "\n\n", 1) + "\n\n").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_how_a_file_was_saved_changes_nothing(read, save):
    assert read("p.txt", save(TEXT)) == [(1, "Greet Zoë", {}), (2, 'What is 2, plus "two"?', {})]
    assert read("p.CSV", save(CSV)) == CSV_ROWS
    assert read("p.jsonl", save(JSONL)) == CSV_ROWS
    assert read("p.json", save(json.dumps(OBJECTS, indent=1, ensure_ascii=False))) == CSV_ROWS


@pytest.mark.parametrize(
    "table",
    [
        'id;prompt;temperature\na;Greet Zoë;0,5\nb;"What is 2, plus\n""two""?";\n;;\n',
        'ID\t Prompt \tTemperature\na\tGreet Zoë\t5E-1\nb\t"What is 2, plus\n""two""?"\n',
        'id, prompt, temperature,\na, Greet Zoe\u0308 , .5,\nb, "What is 2, plus\n""two""?",,\n',
        'My prompts, "unclosed\n,,\n' + CSV,
        "Prompt,,\n\n" + CSV,
        "sep=,\n" + CSV,
        f"```csv\n{CSV}```\n",
        CSV.replace("b,", "\ufeffid,prompt,temperature\nb,"),
    ],
)
def test_tables_as_people_write_them(read, table):
    assert read("p.csv", table) == CSV_ROWS


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(OBJECTS),
        "// prompts\n" + json.dumps(OBJECTS)[:-1] + ",]",
        f"```json\n{json.dumps(OBJECTS)}\n```",
        "\n".join(json.dumps(item, indent=2) for item in OBJECTS),
        JSONL.replace("}", "},"),
        JSONL.replace("0.5", '"0.5"').replace('"prompt"', '"Prompt"'),
    ],
)
@pytest.mark.parametrize("name", ["p.json", "p.jsonl", "p"])
def test_json_as_people_write_it(read, name, text):
    assert read(name, text) == CSV_ROWS


def test_one_column_needs_no_quotes(read):
    rows = read("p.csv", 'Question\nOne, two; three\n"Hi" she said\n"a\nb"\n', column="question")
    assert [row[1] for row in rows] == ["One, two; three", '"Hi" she said', "a\nb"]


def test_a_repeated_column_matters_only_if_it_is_used(read):
    first, second = read("p.csv", "prompt,note,note,Prompt\na,x,y,a\nb,x,y,c\n")
    assert (first, second) == ((1, "a", {}), (2, 3, "prompt is 'b': it is given again as 'c'"))


def test_cells_that_have_slipped_give_no_id(read):
    rows = read("p.csv", "prompt,id\nHi, please,1\nHo, please,2\nok,3\n")
    assert [row[0] for row in rows] == ["row-1", "row-2", "3"]


def test_columns_can_be_named(read):
    options = {"column": "my question", "id_column": "Key"}
    assert read("p", "key,My Question,id\n007,Hi,1\n", **options) == [("007", "Hi", {})]
    assert read("p", '{"key": 7.0, "my_question": " Hi "}', **options) == [(7, " Hi ", {})]


def test_a_column_that_only_looks_like_a_parameter_can_be_ignored(read):
    table = "prompt,Temperature,seed\nHot?,31,7\n"
    assert read("p.csv", table, ignore_column=("TEMPERATURE",)) == [(1, "Hot?", {"seed": 7})]


def test_jsonl_by_name_is_read_line_by_line(read):
    assert read("p", '{\n"b"', format="jsonl")[1] == (2, "b", {})


def test_text_that_only_resembles_something_else(read):
    lines = ["[INST] Hi [/INST]", "{name} is", "# a title", "a\u2028b\x0cc", "padded\0"]
    assert [row[1] for row in read("p", "\n".join(lines))] == lines


def test_the_rows_in_the_manual_are_read(read):
    manual = (ROOT / "docs" / "batch.md").read_text()
    rows = read("p.jsonl", manual.split("```json\n")[1].split("```")[0])
    assert [parameters for _, _, parameters in rows] == [
        {"max_new_tokens": 20},
        {"temperature": 0.7, "stop": ["."]},
        {},
        {},
    ]


def test_tgi_and_openai_names(read):
    schema = {"type": "null"}
    body = {"max_tokens": 4, "n": 1, "stream": False}
    body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    grammar = {"type": "regex", "value": "a+"}
    lines = [
        {"custom_id": "x", "messages": HI, "parameters": body},
        {"inputs": "Hi", "parameters": {"stop_sequences": ["."], "grammar": grammar, "seed": None}},
        {"messages": [{"role": "User ", "content": "Hi"}], "label": "ignored"},
        "Hi",
    ]
    assert read("p.jsonl", "\n".join(map(json.dumps, lines))) == [
        ("x", HI, {"max_new_tokens": 4, "json_schema": schema}),
        ("row-2", "Hi", {"stop": ["."], "regex": "a+"}),
        ("row-3", HI, {}),
        ("row-4", "Hi", {}),
    ]


@pytest.mark.parametrize(
    ("name", "bad", "message"),
    [
        ("p.jsonl", '{"prompt": "cut', "not valid JSON"),
        ("p.jsonl", "[" * 100_000, "nested too deeply"),
        ("p.jsonl", '{"text": "a"}', "no prompt or inputs or messages, only text"),
        ("p.jsonl", '{"prompt": "a", "inputs": "b"}', "both prompt and inputs"),
        ("p.jsonl", '{"prompt": ""}', "prompt is empty"),
        ("p.jsonl", '{"prompt": 5}', "the prompt is 5"),
        ("p.jsonl", '{"prompt": "\\ud800"}', "not valid Unicode"),
        ("p.jsonl", '{"prompt": "a", "id": [1]}', "the id is [1]"),
        ("p.jsonl", '{"prompt": "a", "temperature": NaN}', "temperature is nan"),
        ("p.jsonl", '{"prompt": "a", "parameters": {"tempo": 1}}', "'tempo' is not a parameter"),
        ("p.jsonl", '{"prompt": "a", "parameters": {"best_of": 2}}', "best_of is 2"),
        ("p.jsonl", '{"prompt": "a", "max_tokens": 1, "max_new_tokens": 2}', "given again"),
        ("p.jsonl", '{"prompt": "a", "max_tokens": "1.000"}', "decimals or thousands"),
        ("p.jsonl", '{"messages": [{"role": "human", "content": "a"}]}', "role is 'human'"),
        ("p.jsonl", '{"url": 5, "body": {"input": "a"}}', "url is"),
        ("p.csv", ",one, two, three", "has 4 cells but the header has 3"),
        ("p.csv", ',"Hi" she said,', "must be doubled"),
        ("p.csv", ",a,n/a", "temperature is 'n/a'"),
        ("p.csv", ",,1", "has no prompt"),
    ],
)
def test_a_bad_row_fails_alone(read, name, bad, message):
    head = "id,prompt,temperature\n1,a\n" if name == "p.csv" else '{"id": "1", "prompt": "a"}\n\n'
    tail = "2,b" if name == "p.csv" else '{"id": "2", "prompt": "b"}'
    first, (id, line, error), last = read(name, f"{head}{bad}\n{tail}")
    assert (first, id, line, last) == (("1", "a", {}), "row-2", 3, ("2", "b", {}))
    assert message in error


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", "\n\n", "no prompts"),
        ("p.csv", "", "no prompts"),
        ("p.txt", "ok\nZoë\n".encode("cp1252"), "line 2 is not text in UTF-8.*--encoding"),
        ("p.txt", "Привет, мир".encode("utf-16-le"), "not text.*--encoding.*utf-16-le"),
        ("p.rtf", "{\\rtf1 Hi}", "save it as plain text"),
        ("p.txt", "prompt\nHi\n", "line 1 may be a prompt or a table's header"),
        ("p.xlsx", b"PK\x03\x04", "cannot be read as an xlsx"),
        ("p.csv", "Title\nn,question\n1,Hi\n", "'n,question'.*--column"),
        ("p.csv", 'id,prompt\n1,"Hi\n2,Ho\n', "line 2 opens a quote"),
        ("p.tsv", 'id\tprompt\n1\t"a\n2\tb\n3\tc"\n', "lines 2 to 4 may be one row"),
        ("p.csv", "prompt,details\na,long\n", "details.*--ignore-column"),
        ("p.csv", "id,prompt\n1,a\n2,b\n1,c\n", "lines 2 and 4 both have the id '1'"),
        ("p.jsonl", '{"id": 1, "prompt": "a"}\n{"id": "1", "prompt": "b"}', "lines 1 and 2"),
        ("p.jsonl", '{"question": "a"}', "no row can be used.*only question"),
        ("p.json", '["a",\n"b"', "line 2: the array never closes"),
        ("p.json", '["a",\n{"prompt" "b"}]', "line 2: not valid JSON"),
        ("p.json", '["a"]\n["b"]', "line 2: more follows"),
        ("p.json", json.dumps(HI), "only role, content"),
    ],
)
def test_doubt_stops_the_job(read, name, content, message):
    with pytest.raises(BatchError, match=message):
        read(name, content)


def test_a_named_encoding_settles_the_doubt(read):
    content = "ok\nZoë\n".encode("cp1252")
    assert read("p.txt", content, encoding="cp1252")[1] == (2, "Zoë", {})
    assert "undecodable bytes" in read("p.txt", content, encoding="utf-8")[1][2]
    for unusable in "klingon", "hex":
        with pytest.raises(BatchError, match="unknown"):
            read("p.txt", content, encoding=unusable)


def random_prompts(rng):
    pieces = ["a", "é", "😀", '"', ",", ";", "\t", "\n", " ", "\\", "]", "{", "//", "\u2028", "\0"]
    return ["x" + "".join(rng.choices(pieces, k=rng.randint(0, 12))) + "y" for _ in range(4)]


def write_any_way(rng, prompts):
    objects = [{"id": str(n), "prompt": p, "top_k": 12345} for n, p in enumerate(prompts)]
    name = rng.choice(["p.csv", "p.json", "p.jsonl"])
    if name == "p.csv":
        file = io.StringIO()
        writer = csv.DictWriter(file, objects[0], delimiter=rng.choice(",;\t"), lineterminator="\n")
        writer.writeheader()
        writer.writerows(objects)
        return name, file.getvalue()
    if name == "p.json":
        return name, json.dumps(objects, indent=rng.choice([None, 1]), ensure_ascii=False)
    return name, "\n".join(json.dumps(item, ensure_ascii=rng.random() < 0.5) for item in objects)


def test_fuzz_what_was_written_is_read_back(read, monkeypatch):
    rng = random.Random(0)
    for _ in range(300):
        monkeypatch.setattr(json_reader, "PIECE", rng.randint(2, 40))
        prompts = random_prompts(rng)
        name, text = write_any_way(rng, prompts)
        save = SAVED[rng.choice(["clean", "utf-8 mark", "utf-16", "crlf"])]
        assert read(name, save(text), encoding="utf-8") == [
            (str(n), prompt, {"top_k": 12345}) for n, prompt in enumerate(prompts)
        ]


def test_fuzz_damage_gives_unique_rows_or_a_reason(read):
    rng, stopped = random.Random(0), 0
    junk = [
        b"",
        b"\xff",
        b"\0",
        b'"',
        b"\n",
        b"\r",
        b",",
        b"[",
        b"{",
        b"}",
        b"null",
        b"1e999",
        b"#",
    ]
    for _ in range(500):
        name, text = write_any_way(rng, random_prompts(rng))
        data = bytearray(rng.choice(list(SAVED.values()))(text))
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(data))
            data[at : at + rng.randint(0, 4)] = rng.choice(junk)
        try:
            ids = [row[0] for row in read(rng.choice([name, "p"]), bytes(data))]
            assert 0 < len(ids) == len(set(map(str, ids)))
        except BatchError:
            stopped += 1
    assert 50 < stopped < 450


def test_a_suffix_counts_only_among_the_parameters_and_an_empty_one_is_none(read):
    rows = [{"parameters": {"suffix": "b"}}, {"parameters": {"suffix": ""}}, {"suffix": "Jr."}]
    text = "\n".join(json.dumps({"prompt": "a", **row}) for row in rows)
    assert [parameters for *_, parameters in read("p.jsonl", text)] == [{"suffix": "b"}, {}, {}]
