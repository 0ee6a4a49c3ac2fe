import json

import numpy as np
import pytest
import yaml

from laplace_serve.calibration_jobs.data.class_lists import ClassList, read_class_list
from laplace_serve.calibration_jobs.fitting.settings import class_list
from laplace_serve.models.base.errors import DataError, SettingsError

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
        (".txt", "# my classes\n0: tench, Tinca tinca\n1: crane\n2: crane\n"),
        (".txt", "2: crane\n0: tench, Tinca tinca\n1: crane\n"),
        (".txt", "{0: 'tench, Tinca tinca',\n 1: 'crane',\n 2: 'crane'}"),
        (".csv", '"tench, Tinca tinca",,\ncrane,,\ncrane,,\n'),
        (".csv", 'Name\n"tench, Tinca tinca"\ncrane\ncrane\n'),
        (".csv", "name;count\ntench, Tinca tinca;30\ncrane;1\ncrane;2\n"),
        (".csv", "Classes\n\nID;Class name\n2;crane\n0;tench, Tinca tinca\n1.0;crane\n"),
        (".csv", 'label,description\n0,"tench, Tinca tinca"\n1,crane\n2,crane\n'),
        (".csv", '0,"tench, Tinca tinca"\n1,crane\n2,crane\n'),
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
    assert read(head + between.join(rows) + tail, suffix, "utf-8-sig") == ClassList(NAMES, IDS)


@pytest.mark.parametrize(
    "text",
    [
        "- ant\n- no\n- sea lion\n",
        "# run 3\n---\n- ant\n- no\n- sea lion\n",
        "- ant # small, black\n- no\n- 'sea lion' #wet\n",
        "0: ant # first\n1: no\n2: sea lion\n",
        "Classes:\n* ant\n* no\n* sea lion\n",
        "0 - ant\n1 – no\n2 - sea lion\n",
        "0:\xa0ant\n1\xa0-\xa0no\n2.\xa0sea lion\n",
        "n01440764\xa0ant\nn02012849\xa0no\nn03126707 sea lion\n",
        "1. ant\n2. no\n3. sea lion\n",
        "[0] ant\n[1] no\n[2] sea lion\n",
        "2 -> sea lion\n0 -> ant\n1 -> no\n",
        "0: 'ant',\n1: 'no',\n2: 'sea lion'\n",
        "0: ant, 1: no, 2: sea lion",
        "sea lion: 2\nno: 1\nant: 0\n",
        "no=1\nant=0\nsea lion=2\n",
        "'ant',\n'no',\n'sea lion',\n",
        "'ant', 'no', 'sea lion'",
        "# the last run\n#checked\n{0: 'ant',\n 1: 'no',\n 2: 'sea lion'}\n",
        "classes = ('ant', 'no',\n    'sea lion')  # as trained\n",
        "['ant' 'no'\n 'sea lion']",
        "[ant, no, sea lion]",
        "path: data\nnames:\n  1: no\n  0: ant  # small\n  2: sea lion\n",
        "nc: 3\nnames: [ant, no, 'sea lion']\n",
        ",0\n0,ant\n1,no\n2,sea lion\n",
        ",0\nno,1\nant,0\nsea lion,2\n",
        "0,1\nno,1\nant,0\nsea lion,2\n",
        ",0,1\n0,0,ant\n1,1,no\n2,2,sea lion\n",
    ],
)
def test_bullets_indices_and_quotes_are_no_part_of_a_name(read, text):
    assert read(text, ".txt").names == ("ant", "no", "sea lion")


@pytest.mark.parametrize(
    "text", ["---\n- 007  # a spy\n- 'no'\n", "1: no\n0: 007\n", "no: 1\n007: 0\n", "007\nno\n"]
)
def test_yaml_leaves_names_as_they_are_written(read, text):
    assert read(text, ".yaml").names == ("007", "no")


def test_a_class_after_an_empty_line_is_no_header(read):
    assert read("cat\ndog\n\nlabel\nbox\n", ".txt").names == ("cat", "dog", "label", "box")


def test_an_index_with_a_colon_keeps_any_name_whole(read):
    assert read("0: 1 Stern\n1: 2 Sterne\n2: 3 Sterne\n").names[0] == "1 Stern"
    assert read("0: crane\n1: crane\n").names == ("crane", "crane")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Äpfel\nSoße", "cp1252"),
        ("cat\ndog", "utf-16"),
        ("cat\ndog", "utf-16-le"),
        ("cat\ndog", "utf-32"),
        ("красный\nсиний", "cp1251"),
        ("да\nнет", "koi8-r"),
        ("γάτα\nσκύλος", "cp1253"),
        ("猫\n犬\n鳥", "cp932"),
        ("猫\n狗", "gbk"),
        ("고양이\n개", "cp949"),
    ],
)
def test_what_is_not_utf_8_is_refused_with_the_remedy(read, text, encoding):
    with pytest.raises(DataError, match="Save the file as UTF-8"):
        read(text, ".txt", encoding)
    assert read(text, ".txt").names == tuple(text.split())


@pytest.mark.parametrize(("suffix", "dump"), [(".json", json.dumps), (".yaml", yaml.dump)])
@pytest.mark.parametrize("first", [0, 1])
def test_the_mappings_of_image_folder_keep_its_order_of_numbered_folders(read, suffix, dump, first):
    names = tuple(sorted(map(str, range(first, 12))))
    assert read(dump({name: at for at, name in enumerate(names)}), suffix).names == names
    assert read(dump(dict(enumerate(names))), suffix).names == names


@pytest.mark.parametrize("suffix", [".txt", ".csv"])
@pytest.mark.parametrize("count", [2, 10, 12])
def test_classes_that_are_named_by_their_index(read, suffix, count):
    names = tuple(map(str, range(count)))
    pairs = "\n".join(f"{name},{name}" for name in names)
    for text in (pairs, *(between.join(names) for between in (",", ", ", ";", "\t", "\n"))):
        assert read(text, suffix) == ClassList(names)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("sep=,\n0,cat;kitten\n1,dog;puppy\n", ("cat;kitten", "dog;puppy")),
        ("sep=|\n0|tench, Tinca\n1|carp, Cyprinus\n", ("tench, Tinca", "carp, Cyprinus")),
        ("sep=,\n0,20\n1,30\n", ("20", "30")),
        ('"sep=;"\r\n0,5 l\r\n1,5 l\r\n', ("0,5 l", "1,5 l")),
    ],
)
def test_a_declared_delimiter_settles_which_it_is(read, text, names):
    assert read(text, ".txt") == ClassList(names)


def test_a_list_that_counts_from_one_keeps_its_numbers_as_ids(read):
    assert read("2,dog\n1,cat\n") == ClassList(("cat", "dog"), ("1", "2"))


def test_an_id_column_beside_the_index_is_kept(read):
    assert read("index,id,name\n0,1,1\n1,0,0\n") == ClassList(("1", "0"), ("1", "0"))


@pytest.mark.parametrize(
    "names",
    [
        ("1 euro", "2 euro"),
        ("20 km/h", "30 km/h", "stop"),
        ("1 star", "2 stars"),
        ("1 star", "2 stars", "3 stars"),
        ("0 stars", "1 star", "2 stars"),
        ("1 Stern", "2 Sterne", "3 Sterne"),
        ("1 child", "2 children"),
        ("Apollo 11", "Gemini 4", "Mercury 7"),
        ('"Weird Al" Yankovic', "'Heroes'", "etc.,", "NA", "null"),
        ("none", "1 box", "2 boxes"),
        ("grade 0", "grade 1", "grade 2"),
        ("Boeing 737", "Airbus 320"),
        ("0 - 9", "10 - 19", "20 - 29"),
        ("1:1", "4:3", "3:2"),
        ("+", "-", "*", ":"),
        ("(none)", "[other]", "'tis"),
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
        (".txt", "0 - cat\n2 - dog\n", "'dog' has the index '2'"),
        (".txt", "cat: 0\ndog: 0\n", "'dog' has the index '0'"),
        (".txt", "0 cat\n1 dog\nfish\n", "'fish' has no index"),
        (".txt", "Apollo 2\nGemini 1\nMercury 3\n", "may be part of the name"),
        (".txt", "Apollo - 2\nGemini - 1\n", "may be part of the name"),
        (".txt", "no 1\nant 0\nsea lion 2\n", "may be part of the name"),
        (".txt", "2 Fast\n1 Direction\n3 Doors\n", "may be part of the name"),
        (".txt", "1 cat\n2 cow\n", "may be part of the name"),
        (".txt", "1:1\n2:3\n3:2\n", "may be part of the name"),
        (".txt", "0 people\n1 person\n2 people\n", "may be part of the name"),
        (".txt", "1 leaf\n2 leaves\n3 or more leaves\n", "may be part of the name"),
        (".txt", "0 days\n1 week\n", "may be part of the name.*'0: 1 star'"),
        (".txt", "0 ant\n1 no\n2 sea lion\n", "may be part of the name"),
        (".txt", "1 mouse\n2 mice\n", "may be part of the name"),
        (".txt", "healthy 0\nstage 1\nstage 2\n", "may be part of the name"),
        (".txt", "dict_keys(['cat', 'dog'])", "looks like code"),
        (".txt", "names = [cat,\n dog]", "looks like code"),
        (".yaml", "names: [cat, dog\n", "not valid YAML"),
        pytest.param(".json", "[" * 5000, "not valid JSON", id="deep"),
        (".csv", "Nummer;Klasse\n0;cat\n1;dog\n", "line 1.*If this line is a header"),
        (".csv", "0,cat,Katze\n1,dog,Hund\n", "unclear which column holds the class names"),
        (".csv", "index,name\n0,tench, Tinca tinca\n1,crane\n", "quotation marks"),
        (".csv", "name,position\ndog,1\ncat,0\n", "numbers the model's outputs.*'index'"),
        (".csv", ",0,1\n0,1,dog\n1,0,cat\n", "unclear which column"),
        (".csv", "0,label\n1,box\n3,name\n", "line 3: 'name' has the index '3'"),
        (".tsv", "cat\tKatze\ndog\tHund\n", "Add a header"),
        (".json", '["cat",\n dog]', "line 2.*not valid JSON"),
        (".txt", "0,5 l\n1,5 l\n", "'0,5 l' may be one name"),
        (".json", '[["cat", 0], ["dog", 1]]', r"\['cat', 0] is not a class name"),
        (".json", '[[0, "cat"], [1, "dog"]]', r'but a pair or a record. Write \["cat", "dog"]'),
        (".yaml", "- id: 0\n  name: cat\n", "but a pair or a record"),
        (".txt", "[('cat', 0), ('dog', 1)]", "but a pair"),
        (".txt", "((0, 'cat'), (1, 'dog'))", "but a pair"),
        (".txt", "(0, 'cat')\n(1, 'dog')", "not valid JSON"),
        (".json", '{"0": ["cat", 120], "1": ["dog", 80]}', "but a pair"),
        (".txt", "[“cat”, “dog”]", "not valid JSON"),
        (".txt", "Classes: cat, dog", "'Classes: cat' may be a title and a name"),
        (".txt", "classes = cat, dog", "may be a title and a name"),
        (".txt", "cat # small\ndog\n", "'cat # small' may end in a comment"),
        (".csv", "cat;Katze\ndog;Hund\n", "Add a header"),
        (".csv", "My classes\n0,cat\n1,dog\n", "line 1.*delete a title"),
        (".txt", "cat\xa00\ndog\xa01\n", "may be part of the name"),
        (".json", '{"0": 1, "1": 2}', "either side may be the index"),
        (".txt", "{0: 1, 1: 2, 2: 0}", "either side may be the index"),
        (".json", '["cat", null]', "None is not a class name"),
        (".json", '{"size": 224, "mode": "RGB"}', "holds no class list"),
    ],
)
def test_a_list_that_cannot_be_trusted_is_refused_with_the_cause(read, suffix, text, cause):
    with pytest.raises(DataError, match=cause):
        read(text, suffix)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("0: Apollo 2\n1: Gemini 1\n2: Mercury 3", ("Apollo 2", "Gemini 1", "Mercury 3")),
        ("0: 0 days\n1: 1 week", ("0 days", "1 week")),
        ("- C#\n- gate #2", ("C#", "gate #2")),
    ],
)
def test_what_only_resembles_a_plural_or_a_comment_is_read(read, text, names):
    assert read(text, ".txt").names == names


@pytest.mark.parametrize(
    "classes",
    [
        {"red": 0, "blue": 2, "green": np.int64(1)},
        {2: "blue", 0: "red", 1: "green"},
        np.array(["red", "green", "blue"]),
        dict.fromkeys(["red", "green", "blue"]).keys(),
    ],
)
def test_classes_in_python_are_read_as_in_a_file(classes):
    assert class_list(classes) == ClassList(("red", "green", "blue"))


@pytest.mark.parametrize("classes", [3, {"red", "green"}, b"red", [("red", 0), ("green", 1)]])
def test_classes_in_python_need_names_and_an_order(classes):
    with pytest.raises(SettingsError, match="Give a list of names"):
        class_list(classes)
