"""Labels, as people and spreadsheets save them."""

import numpy as np
import pytest

from tracediff import TracediffError
from tracediff.judging.labels import find_labels

SAMPLES = ["val/a one.jpg", "val/007.jpg", "val/Zoë.PNG"]
ROWS = [("a one.jpg", 3), ("007.jpg", 0), ("Zoë.PNG", 12)]


def read(tmp_path, text, samples=SAMPLES):
    (path := tmp_path / "labels.csv").write_bytes(text.encode())
    return list(find_labels(path, samples).by_sample.values())


def test_any_table_gives_the_same_labels(tmp_path, random):
    for _ in range(200):
        mark, ending = str(random.choice([",", ";", "\t", ", ", "|"])), random.choice(["\n", "\r\n", "\r"])
        spell = random.choice(
            [str, str.upper, lambda n: f"C:\\data\\val\\{n}", lambda n: n.rpartition(".")[0]]
        )
        number, quote = random.choice(["{}", "{}.0"]), random.choice(["", '"'])
        rows = [[f"{quote}{spell(name)}{quote}", number.format(label)] for name, label in ROWS]
        rows = [["File", "Label"]] * random.integers(2) + list(random.permutation(rows))
        step = random.choice([1, -1])
        lines = ["Validation set", ""] * random.integers(2) + [mark.join(row[::step]) for row in rows]
        text = "\ufeff" * random.integers(2) + ending.join([*lines, mark * random.integers(2), ""])
        assert read(tmp_path, text) == [3, 0, 12], text


def test_of_several_columns_the_titled_one_counts(tmp_path):
    body = "".join(f"{n},{name},640,{label}\n" for n, (name, label) in enumerate(ROWS, 100))
    assert read(tmp_path, f"id,file,width,class\n{body}") == [3, 0, 12]
    with pytest.raises(TracediffError, match="which column"):
        read(tmp_path, body)


def test_transcripts_follow_their_names(tmp_path):
    assert read(tmp_path, "a.wav go left, now\nb.wav stop\n", ["a.wav", "b.wav"]) == ["go left, now", "stop"]


def test_a_stack_takes_one_column_or_an_array(tmp_path):
    samples = [f"x.npy#{row}" for row in range(3)]
    np.save(tmp_path / "y.npy", [2, 0, 1])
    assert read(tmp_path, "label\n2\n0\n1\n", samples) == [2, 0, 1]
    assert list(find_labels(tmp_path / "y.npy", samples).by_sample.values()) == [2, 0, 1]


def test_class_folders_tell_equal_names_apart(tmp_path):
    for name in ("dog", "cat", "emu"):
        (tmp_path / name).mkdir()
    for name in ("dog", "cat"):
        (tmp_path / name / "1.jpg").touch()
    labels = find_labels(tmp_path, ["dog/1.jpg", "cat/1.jpg"])
    assert (list(labels.by_sample.values()), labels.classes) == (["dog", "cat"], ["cat", "dog", "emu"])


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("a one.jpg,3\n007.jpg,0\n", "no label for 1 of 3"),
        ("007.jpg,0\n007.jpg,1\n", "several labels"),
        ("", "no label"),
        ("a one.jpg,3\n007.jpg,n/a\nZoë.PNG,1\n", "is 'n/a'"),
    ],
)
def test_no_sample_is_skipped_or_guessed(tmp_path, text, problem):
    with pytest.raises(TracediffError, match=problem):
        read(tmp_path, text)
