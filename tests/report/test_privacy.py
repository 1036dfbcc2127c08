"""No report names its user, and no bundle names a sample."""

import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from report_support import faulty_chain, made_report
from support import CLASSIFIER

import tracediff
from tracediff.base.errors import WarningRecord
from tracediff.base.paths import hide_home
from tracediff.diagnosis.result import SampleScore
from tracediff.report.privacy import remove_folders

USER = "ann.lee"
CHAINS = "float.onnx", "faulty.onnx"
REPORTS = [word for kind in ("json", "csv", "markdown", "html") for word in (f"--{kind}", f"out/{kind}")]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    faulty_chain(tmp_path / "work", ["a", "b", "c"])
    monkeypatch.chdir(tmp_path / "work")
    (home := tmp_path / "people" / USER).mkdir(parents=True)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(home))
    return home


def save_samples(*paths):
    for seed, path in enumerate(map(Path, paths)):
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, np.float32(np.random.default_rng(seed).normal(size=(1, 4, 8, 8))))


def read_bundle():
    with zipfile.ZipFile("ticket.zip") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def files_naming(word):
    files = {path.name: path.read_bytes() for path in Path("out").iterdir()}
    files |= read_bundle() if Path("ticket.zip").exists() else {}
    return [name for name, content in files.items() if word.encode() in content]


@pytest.mark.parametrize("given", ["{home}/scan.npy", "{home}", "~", f"../people/{USER}/scan.npy"])
def test_samples_in_the_home_folder_are_told_apart_without_its_name(cli, home, given):
    save_samples(home / "scan.npy", "shared/scan.npy")
    (home / "notes.doc").touch()
    inputs = "-i", given.format(home=home), "-i", "shared"
    assert cli("compare", *CHAINS, *inputs, *REPORTS, "--bundle", "ticket.zip").status == 0
    assert files_naming(USER) == []
    worst = json.loads(Path("out/json").read_bytes())["worst_samples"]
    assert {entry["sample"] for entry in worst} == {"~/scan.npy", "shared/scan.npy"}


@pytest.mark.parametrize(
    "command",
    [
        "fix {c}/float.onnx {c}/int8.onnx -i {home} -i shared --preprocess imagenet -o fixed.onnx --target-snr 1",
        "inspect {c}/float.onnx -i {home} -i shared --preprocess imagenet",
        "inspect {home}/.trace -i {home}/scan.png",
        "check {c}/float.onnx --for fp16 -i {home} -i shared --preprocess imagenet",
    ],
    ids=lambda command: command[:14],
)
def test_no_other_commands_report_names_the_user(cli, home, command):
    Path("shared").mkdir()
    for number, folder in enumerate([home, Path("shared")]):
        shutil.copy(CLASSIFIER / f"images/0{number}.png", folder / "scan.png")
    (home / "notes.doc").touch()
    tracediff.dump(CLASSIFIER / "float.onnx", home / "scan.png", home / ".trace", preprocessing="imagenet")
    edited = max((home / ".trace/sample_0000").iterdir())  # its warning gives the whole path
    np.save(edited, np.load(edited) + 1)
    words = [word.format(c=CLASSIFIER, home=home) for word in command.split()]
    assert cli(*words, "--json", "out/json").status == 0
    assert files_naming(USER) == []


def test_a_stored_report_loses_the_name_when_it_is_shown(cli, home):
    report = made_report(["a"], warnings=[WarningRecord("w", f"See people/{USER}/a.png and {home}/b.png.")])
    report.run.update(samples=2, worst_sample=f"{USER}/scan.png")
    Path("old.json").write_text(json.dumps(report.to_dict()))
    assert cli("show", "old.json", "--markdown", "out/md", "--csv", "out/csv").status == 0
    assert files_naming(USER) == []
    assert "/scan.png" in Path("out/md").read_text(encoding="utf-8")


def test_a_tensor_named_like_the_user_keeps_its_name():
    report = made_report([f"{USER}/conv"], worst_samples=[SampleScore(f"{USER}/a.png", 3.0, None, True)])
    public = remove_folders(report)
    assert (public.rows, public.verdict) == (report.rows, report.verdict)
    assert public.worst_samples[0].sample == "~/a.png"


@pytest.mark.skipif(os.name != "posix", reason="these are POSIX paths")
@pytest.mark.parametrize(
    ("path", "shown"),
    [("/home/bob/a/b.png", "~/a/b.png"), ("/Users/bob/b.png", "~/b.png"), ("/data/b.png", "/data/b.png")],
)
def test_another_users_home_is_hidden_too(path, shown):
    assert hide_home(Path(path)) == Path(shown)


@pytest.mark.parametrize(
    "arguments",
    [
        [*CHAINS, "-i", "Roe family"],
        [*CHAINS, "-iRoe family/Jane Roe.npy"],
        [*CHAINS, "--input=x=Roe family/Jane Roe.npy"],
        [*CHAINS, "-i", "Roe_stack.npy"],
        [*CHAINS, "-i", "list.txt"],
        ["first", "second"],
        ["float.onnx", "dump", "-i", "Roe family"],
    ],
    ids=" ".join,
)
def test_a_bundle_names_no_sample(cli, arguments):
    save_samples("Roe family/Jane Roe.npy", "Roe family/John_Roe.npy")
    Path("Roe family/Jim Roe.dcm").touch()
    Path("list.txt").write_text("Scans of Jane Roe\nRoe family/Jane Roe.npy")
    np.save("Roe_stack.npy", np.stack([np.load("x.npy"), -np.load("x.npy")]))
    for model, folder in zip(CHAINS, ["first", "second"], strict=True):
        trace = tracediff.dump(model, "Roe family", folder)
    for sample, folder in enumerate([Path("dump/Jane_Roe"), Path("dump/John_Roe")]):
        folder.mkdir(parents=True)
        for name in "abc"[sample:]:
            np.save(folder / name, trace.read(name, sample))
    assert cli("compare", *arguments, "--json", "own.json", "--bundle", "ticket.zip").status == 0
    bundle = read_bundle()
    assert [name for name, content in bundle.items() if b"Roe" in content and name != "report.html"] == []
    assert [word for word in (b"Jane", b"John", b"Roe ", b"Roe_") if word in bundle["report.html"]] == []
    own, sent = json.loads(Path("own.json").read_bytes()), json.loads(bundle["report.json"])
    assert ("Roe" in own["run"]["worst_sample"], sent["run"]["worst_sample"] in ("#0", "#1")) == (True, True)
    assert own["layers"] == sent["layers"]
    assert [record["code"] for record in own["warnings"]] == [record["code"] for record in sent["warnings"]]
