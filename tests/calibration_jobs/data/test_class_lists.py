import pytest

from laplace_serve.calibration_jobs.data import ClassList, read_class_list
from laplace_serve.models.errors import DataError

NAMES = ("tench, Tinca tinca", "crane", "crane")
IDS = ("n01440764", "n02012849", "n03126707")


@pytest.fixture
def read(tmp_path):
    def read(text, suffix=".csv", encoding="utf-8"):
        path = tmp_path / f"classes{suffix}"
        path.write_bytes(text.encode(encoding))
        return read_class_list(path)

    return read


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        (".txt", "tench, Tinca tinca\r\n\r\n crane \r\ncrane"),
        (".txt", "# my classes\n0 tench, Tinca tinca\n1 crane\n2 crane\n"),
        (".txt", "2: crane\n0: tench, Tinca tinca\n1: crane\n"),
        (".txt", "{0: 'tench, Tinca tinca',\n 1: 'crane',\n 2: 'crane'}"),
        (".csv", '"tench, Tinca tinca",,\ncrane,,\ncrane,,\n'),
        (".csv", 'Name\n"tench, Tinca tinca"\ncrane\ncrane\n'),
        (".csv", "name;count\ntench, Tinca tinca;3\ncrane;1\ncrane;2\n"),
        (".csv", "Classes\n\nID;Class name\n2;crane\n0;tench, Tinca tinca\n1.0;crane\n"),
        (".csv", "Nummer;Klasse\n0;tench, Tinca tinca\n1;crane\n2;crane\n"),
        (".csv", "label,description\n0,tench, Tinca tinca\n1,crane\n2,crane\n"),
        (".csv", "0,tench, Tinca tinca\n1,crane\n2,crane\n"),
        (".csv", ',name\n0,"tench, Tinca tinca"\n1,crane\n2,crane\n'),
        (".csv", '"tench, Tinca tinca",crane,crane\n'),
        (".tsv", "crane\t1\ntench, Tinca tinca\t0\ncrane\t2\n"),
        (".json", '["tench, Tinca tinca", "crane", "crane"]'),
        (".json", '{"2": "crane", "0": "tench, Tinca tinca", "1": "crane"}'),
        (
            ".json",
            '{"depth": 5, "id2label": {"0": "tench, Tinca tinca", "1":"crane", "2":"crane"}}',
        ),
    ],
)
def test_names_read_alike_in_every_form(read, suffix, text):
    assert read(text, suffix) == ClassList(NAMES)


@pytest.mark.parametrize(
    ("suffix", "head", "row", "between", "tail"),
    [
        (".txt", "", "{id} {name}", "\n", ""),
        (".txt", "", "{id}\t{name}", "\n", ""),
        (".tsv", "index\twnid\tname\n", "{index}\t{id}\t{name}", "\n", ""),
        (".csv", "", '{index},{id},"{name}"', "\n", ""),
        (".json", "{", '"{index}": ["{id}", "{name}"]', ",", "}"),
        (".json", "{", '"{id}": "{name}"', ",", "}"),
    ],
)
def test_wordnet_ids_are_kept(read, suffix, head, row, between, tail):
    rows = (row.format(index=at, id=IDS[at], name=NAMES[at]) for at in range(3))
    assert read(head + between.join(rows) + tail, suffix, "utf-16") == ClassList(NAMES, IDS)


def test_class_to_idx_is_ordered_by_its_values_even_when_the_names_are_numbers(read):
    assert read('{"10": 1, "2": 2, "1": 0}', ".json").names == ("1", "10", "2")


def test_a_list_that_counts_from_one_keeps_its_numbers_as_ids(read):
    assert read("2,dog\n1,cat\n") == ClassList(("cat", "dog"), ("1", "2"))


def test_an_id_column_beside_the_index_is_kept(read):
    assert read("index,id,name\n0,1,1\n1,0,0\n") == ClassList(("1", "0"), ("1", "0"))


@pytest.mark.parametrize(
    "names",
    [
        ("1 euro", "2 euro"),
        ("20 km/h", "30 km/h", "stop"),
        ("label", "box", "name"),
        ("3", "1", "2"),
        ("cat, feline", "dog, canine"),
    ],
)
def test_names_that_look_like_structure_stay_names(read, names):
    assert read("\n".join(names), ".txt") == ClassList(names)


@pytest.mark.parametrize("text", ["no\nyes\n", "no,yes\n", "# answers\nname\nno\nyes\n"])
def test_no_is_a_class_and_not_the_title_of_a_column_of_numbers(read, text):
    assert read(text) == ClassList(("no", "yes"))


@pytest.mark.parametrize(
    ("suffix", "text", "cause"),
    [
        (".txt", "\n", "lists no classes"),
        (".csv", "index,name\n", "lists no classes"),
        (".csv", "index,name\n0,cat\n2,dog\n", "line 3: 'dog' has the index '2'"),
        (".csv", "0,cat\n1,dog\n1,fish\n", "line 3: 'fish' has the index '1'"),
        (".csv", "n/a,cat\n1,dog\n2,fish\n", "line 1: 'cat' has the index 'n/a'"),
        (".csv", "0,cat\nx,dog\n2,fish\n", "line 2: 'dog' has the index 'x'"),
        (".csv", "index,name\n0,cat\n1,\n", "line 3: the class has no name"),
        (".tsv", "cat\tKatze\ndog\tHund\n", "Add a header"),
        (".json", '["cat",\n dog]', "line 2.*not valid JSON"),
        (".json", '["cat", null]', "None is not a class name"),
        (".json", '{"size": 224, "mode": "RGB"}', "holds no class list"),
    ],
)
def test_a_list_that_cannot_be_trusted_is_refused_with_the_cause(read, suffix, text, cause):
    with pytest.raises(DataError, match=cause):
        read(text, suffix)
