import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from laplace_serve.calibration_jobs.data.class_lists import ClassList
from laplace_serve.calibration_jobs.data.labels import (
    class_indices,
    classes_from_data,
    infer_classes,
)
from laplace_serve.calibration_jobs.data.load import open_dataset
from laplace_serve.models.base.errors import DataError, ImageError

CLEAN = "path,label,group\ncats/a.jpg,café,p1\ndogs/b é.jpg,3,p2\n"
FILES = [b"cats/a.jpg", "dogs/b é.jpg".encode()]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("listed")
    for content in [*FILES, b"a.jpg", b"x,y.jpg"]:
        (folder / content.decode()).parent.mkdir(exist_ok=True)
        (folder / content.decode()).write_bytes(content)
    return folder


@pytest.fixture(scope="module")
def listing(folder):
    def listing(content, name="data.csv"):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return open_dataset(folder / name)

    return listing


SAVED_FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "declared delimiter": "sep=;\n" + CLEAN.replace(",", ";"),
    "declared delimiter, and no usual one": "sep=:\n" + CLEAN.replace(",", ":"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line feed": CLEAN.strip(),
    "padded": CLEAN.replace(",", " , "),
    "empty rows and columns": "\n,,,,\n" + CLEAN.replace("\n", ",,\n\n"),
    "title": "Images, spring 2024\n\n" + CLEAN,
    "comment and total": CLEAN + "# checked\nTotal,2\n",
    "row in a comment": CLEAN + "# a.jpg,cat,p3\n",
    "image in a comment": "# as in first.jpg\n" + CLEAN,
    "repeated header": CLEAN.replace("p1\n", "p1\npath,label,group\n"),
    "code fence": f"```csv\n{CLEAN}```\n",
    "no header": CLEAN.partition("\n")[2],
    "title and no header": "Spring\n" + CLEAN.partition("\n")[2],
    "synonyms": CLEAN.replace("path,label,group", "File Name,CLASS,patient_id"),
    "float label": CLEAN.replace("3", "3.0"),
    "savetxt label": CLEAN.replace("3", "3.000000e+00"),
    "backslashes": CLEAN.replace("/", "\\"),
    "other case": CLEAN.replace("cats/a.jpg", "Cats\\A.JPG"),
    "decomposed accent": CLEAN.replace("b é", "b e\u0301"),
    "shuffled": ",group,note,label,path\n0,p1,x,café,cats/a.jpg\n1,p2,,3,dogs/b é.jpg\n",
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_table_reads_alike_however_it_was_saved(listing, form):
    data = listing(SAVED_FORMS[form])
    assert list(data.items()) == FILES
    assert list(data.labels) == ["café", "3"]
    assert list(data.groups) == ["p1", "p2"]


@given(
    st.lists(st.text("ab ,;|\t\"'é", max_size=8).map("x{}x".format), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_labels_survive_any_delimiter_and_encoding(listing, labels, delimiter, encoding):
    text = io.StringIO()
    rows = [("path", "label"), *(("a.jpg", label) for label in labels)]
    csv.writer(text, delimiter=delimiter).writerows(rows)
    assert list(listing(text.getvalue().encode(encoding)).labels) == labels


@pytest.mark.parametrize(
    "text",
    [
        "cats/a.jpg {}\ndogs/b é.jpg {}\n",
        "# spring\npath label\ncats/a.jpg   {}  \n\ndogs/b é.jpg {}",
        '"cats/a.jpg" "{}"\n"dogs/b é.jpg" "{}"\n',
        ',0,1\n0,cats/a.jpg,"{}"\n1,dogs/b é.jpg,"{}"\n',
        ',0\ncats/a.jpg,"{}"\ndogs/b é.jpg,"{}"\n',
        '0,1\ncats/a.jpg,"{}"\ndogs/b é.jpg,"{}"\n',
    ],
)
@pytest.mark.parametrize("labels", [["0", "12"], ["tabby, tabby cat", "2 dogs, big"]])
def test_spaces_and_the_headers_of_pandas_give_path_and_label(listing, text, labels):
    data = listing(text.format(*labels), "list.txt")
    assert (list(data.items()), list(data.labels)) == (FILES, labels)


def test_a_spaced_list_may_have_a_group_and_gaps(listing):
    data = listing("path group label\ncats/a.jpg p1 cat\ndogs/b é.jpg p2\n")
    assert (data.labels, data.groups) == (["cat", None], ["p1", "p2"])
    assert listing("cats/a.jpg\ndogs/b é.jpg 1\n").labels == [None, "1"]
    assert listing("cats/a.jpg\ndogs/b é.jpg\n").labels is None


@pytest.mark.parametrize(
    ("labels", "names", "indices"),
    [
        ("0 -1 2", "a b c", [0, -1, 2]),
        ("0.0 -1.0 1.0", "a b", [0, -1, 1]),
        ("b \N{MINUS SIGN}1", "a b", [1, -1]),
        ("-1 -1", "a b", [-1, -1]),
        ("1 -1 0", "-1 0 1", [2, 0, 1]),
    ],
)
def test_minus_one_is_unlabelled_unless_it_names_a_class(listing, labels, names, indices):
    data = listing("".join(f"a.jpg,{label}\n" for label in labels.split()))
    assert class_indices(data, ClassList(tuple(names.split()))).tolist() == indices


def test_minus_one_is_a_class_only_on_a_scale_with_signs(listing):
    def names(labels, count):
        data = listing("".join(f"a.jpg,{label}\n" for label in labels.split()))
        return " ".join(classes_from_data([data], count)[0].names)

    assert (names("0 -1 2", 3), names("0 -1 1", 2), names("b -1 a", 2)) == ("0 1 2", "0 1", "a b")
    assert (names("1 -1", 2), names("-2 -1 0", 3)) == ("-1 1", "-1 -2 0")
    with pytest.raises(DataError, match="line 2: it is unclear whether '-1' is a class"):
        names("0 -1 1", 3)
    with pytest.raises(DataError, match="Number two classes 0 and 1"):
        class_indices(listing("a.jpg,-1\na.jpg,1\n"), ClassList(("no", "yes")))


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16", 1), ("utf-16-be", 1)])
def test_what_is_not_utf_8_is_refused_with_its_line(listing, encoding, line):
    with pytest.raises(DataError, match=rf"line {line}: .*Save the file as UTF-8"):
        listing(CLEAN.encode(encoding))


@pytest.mark.parametrize("word", ["NA", "null", "nan", "N/A"])
def test_a_word_for_no_value_is_a_label_if_it_names_a_class(listing, word):
    data = listing(f"a.jpg,EU\na.jpg,{word}\na.jpg,\na.jpg,SA\na.jpg,#N/A\n")
    assert class_indices(data, ClassList(("EU", word, "SA"))).tolist() == [0, 1, -1, 2, -1]
    assert class_indices(data, ClassList(("EU", "SA"))).tolist() == [0, -1, -1, 1, -1]
    assert classes_from_data([data], 2)[0].names == ("EU", "SA")
    with pytest.raises(DataError, match=r"unclear whether .* is a class"):
        classes_from_data([data], 3)
    with pytest.raises(DataError, match=r"unclear whether .* is a class"):
        infer_classes(data)


def test_a_word_for_no_value_is_no_class_among_indices_or_in_another_case(listing):
    data = listing("a.jpg,0\na.jpg,NA\na.jpg,1\n")
    assert class_indices(data, infer_classes(data)).tolist() == [0, -1, 1]
    with pytest.raises(DataError, match="line 2: it is unclear whether 'NA' is the class 'Na'"):
        class_indices(listing("a.jpg,K\na.jpg,NA\n"), ClassList(("K", "Na")))


@pytest.mark.parametrize("thousand", ["1,000", "1.000"])
def test_a_thousand_is_not_read_as_one(listing, thousand):
    data = listing(f"path;label\na.jpg;{thousand}\na.jpg;1\n")
    assert class_indices(data, ClassList(("1", thousand))).tolist() == [1, 0]
    assert infer_classes(data).names == ("1", thousand)


def test_absolute_paths_work(listing, folder):
    assert list(listing(f"{folder}/cats/a.jpg,cat\n").items()) == FILES[:1]


def test_a_missing_file_is_an_error_in_its_place(listing):
    gone, found = listing("gone.jpg,cat\ncats/a.jpg,cat\n").items()
    assert isinstance(gone, ImageError)
    assert found == FILES[0]


def test_gaps_are_unlabelled_and_share_no_group(listing):
    data = listing("path,label,group\na.jpg,,\ncats/a.jpg,NA,\ndogs/b é.jpg,None,p\n")
    assert class_indices(data, ClassList(("Some", "None"))).tolist() == [-1, -1, 1]
    assert len(set(data.groups)) == 3


def test_a_list_of_paths_is_unlabelled_even_with_a_comma_in_one(listing):
    data = listing("a.jpg\n" * 9 + "x,y.jpg\n", "paths.txt")
    assert (data.labels, data.item(9)) == (None, b"x,y.jpg")


def test_an_unknown_column_is_not_taken_for_labels(listing, caplog):
    assert listing("path,fold\na.jpg,1\n").labels is None
    assert "fold" in caplog.text


def test_the_fingerprint_follows_the_order_but_not_the_labels(listing):
    first = listing("a.jpg,cat\ncats/a.jpg,cat\n").fingerprint
    assert listing("a.jpg,dog\ncats/a.jpg,cat\n").fingerprint == first
    assert listing("cats/a.jpg,cat\na.jpg,cat\n").fingerprint != first


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "lists no images"),
        ("path,label\n", "lists no images"),
        ("path,label\nx.jpg,cat\n", "None of the 1 paths.*Line 2 has 'x.jpg'"),
        ("path,label\na.jpg,cat\n,dog\n", "line 3.*'dog' has no path"),
        ("path,label\na.jpg,cat\na.jpg,tench, Tinca\n", "line 3.*'Tinca'.*quotation"),
        ('path,label\na.jpg,"cat\na.jpg,dog\n', "line 2.*never closed"),
        ("path,label,Label\na.jpg,cat,dog\n", "several columns"),
        ("0,a.jpg,cat\n", "Add a header"),
        ("a.jpg,,1\na.jpg,,0\n", "Add a header"),
        pytest.param("a.jpg,cat,\n" * 100 + "a.jpg,cat,p1", "line 101: 'p1'", id="late group"),
        pytest.param("a.jpg,\n" * 100 + "a.jpg,cat", "line 101: 'cat'", id="late label"),
        ("Datei;Klasse\na.jpg;Katze\n", "line 1.*head the columns 'path', 'label'"),
        ("C:\\d\\dogs\\a.jpg,dog\n", "None of the 1 paths.*relative to the table's folder"),
        (b"PK\x03\x04workbook", "Save the sheet as CSV"),
        (bytes(range(256)), "not a text file"),
    ],
)
def test_a_table_that_cannot_be_trusted_is_refused_with_the_cause(listing, content, cause):
    with pytest.raises(DataError, match=cause):
        listing(content)
