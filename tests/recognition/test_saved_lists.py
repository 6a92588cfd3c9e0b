"""Lists of lines as people type them and as spreadsheets save them."""

import pytest

from concern.errors import InputError
from data.recognition.lists import ListSettings, read_list


def read(folder, name, content, encoding="utf-8", **keys):
    """Return the texts of a list, or raise an InputError with its problems."""
    (file := folder / name).write_bytes(content.encode(encoding))
    problems = []
    entries = read_list(file, "utf-8-sig", problems, ListSettings(**keys))
    if problems:
        raise InputError("\n".join(problems))
    assert [entry.name for entry in entries] == [f"{letter}.png" for letter in "abcd"[: len(entries)]]
    return [entry.text.strip() for entry in entries]


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("l.txt", "a.png one\nb.png |y| < 1\nc.png ; then\nd.png two", ["one", "|y| < 1", "; then", "two"]),
        ("l.txt", "a.png | one\nb.png | , two|", ["one", ", two|"]),
        ("l.txt", "a.png\tone\nb.png\ttwo\nc.png three", ["one", "two", "three"]),
        ("l.txt", "a.png,Yours,\nb.png,,so", ["Yours,", ",so"]),
        ("l.txt", 'a.png\t"Stop, thief"\nb.png\tyes, sir', ['"Stop, thief"', "yes, sir"]),
        ("l.txt", 'a.png\t"Stop"\nb.png\tyes', ['"Stop"', "yes"]),
        ("l.txt", 'a.png\t"1,5"\nb.png\t3" nail', ['"1,5"', '3" nail']),
        ("l.txt", 'a.png\t"3"" nail"\r\nb.png\t"1,5"\r\nc.png\tNET\r\n', ['3" nail', "1,5", "NET"]),
        ("l.txt", 'a.png\t"""Stop"""', ['"Stop"']),
        ("l.txt", 'a.png\t"1,5"\nb.png\t"2,5"\nc.png\t"3,5"\nd.png\tNET', ["1,5", "2,5", "3,5", "NET"]),
        ("l.txt", 'a.png;"x; y"\nb.png;NET', ["x; y", "NET"]),
        ("l.txt", '"a.png"\t"x"\n"b.png"\t"y"', ["x", "y"]),
        ("l.txt", "a.png;x;\nb.png;y;\nc.png;z;", ["x", "y", "z"]),
        ("l.txt", "Text\tFile Name\tBy\nx\ta.png\tAnn", ["x"]),
        ("l.txt", "# Exported: 3 May\nScans\t\n\na.png\tx", ["x"]),
        ("l.csv", "sep=;\nScans, May;\n;\nFile;Text\na.png;NA\n;\nb.png;007\n", ["NA", "007"]),
        ("l.csv", "file,text\na.png,x,\nb.png,y,", ["x", "y"]),
        ("l.csv", "x,a.png\ny,b.png", ["x", "y"]),
        ("l.jsonl", '[{"file": "a.png", "text": 1.50}]', ["1.50"]),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_each_text_is_read_as_it_was_typed(tmp_path, name, content, texts, encoding):
    assert read(tmp_path, name, content, encoding) == texts


@pytest.mark.parametrize(
    ("name", "content", "message", "keys", "text"),
    [
        ("l.csv", "a.png,x\nb.png,Yours,", "l.csv:2: .*`format: rows`", {"format": "rows"}, "Yours,"),
        ("l.txt", 'a.png\tx\nb.png\t"1,5"', "l.txt:2: .*quotes.*`format: csv`", {"format": "csv"}, "1,5"),
        ("l.txt", 'a.png\tx\nb.png\t"1,5"', "`format: rows`", {"format": "rows"}, '"1,5"'),
        ("l.txt", "a.png x\nb.png , y\nc.png , z", "`separator: space`", {"separator": "space"}, ", z"),
    ],
)
def test_an_unclear_list_names_the_key_that_settles_it(tmp_path, name, content, message, keys, text):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)
    assert read(tmp_path, name, content, **keys)[-1] == text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n", "l.txt is empty"),
        ("a one\nb.png two", "l.txt:1: a row is"),
        ("a.png x\nb.png y\0", ":2 has a NUL"),
    ],
)
def test_a_damaged_list_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, "l.txt", content)
