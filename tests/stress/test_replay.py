"""`kvfence explore` and `kvfence replay` as a user runs them, and the replay file."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from stress import Outcome, explore, replay
from stress.search import locate, record

ROOT = Path(__file__).parents[2]
GOLDEN = Path(__file__).with_name("replay_v1.json")
TOSS = """\
from stress import scenario

@scenario
def toss(sim):
    size = sim.choose("size", [1, 2, 3])
    assert size != 3, "three"
"""
RUN = [sys.executable, "-m", "stress.cli"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("toss.py").write_text(TOSS)
    return tmp_path


def run(*command, status, **env):
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
    return done


def test_a_version_1_file_opens_however_an_editor_saved_it():
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")):
        Path("saved.json").write_text(GOLDEN.read_text(), encoding, newline=newline)
        assert replay("saved.json").outcome is Outcome.REPRODUCED


@pytest.mark.parametrize(
    ("old", "new", "status", "told"),
    [
        ("three", "three", 1, "Reproduced"),
        ("size != 3", "size", 0, "Clean"),
        ("size != 3", "1 / (size - 3)", 1, "Changed"),
        ("[1, 2, 3]", "[1, 2]", 2, r"Diverged at choice 1 of 1.*expected: .*\[1, 2, 3\].*got: .*\[1, 2\].*no finding"),
        ("[1, 2, 3]", "[0, 1, 2, 3]", 1, "Diverged.*other run has a finding"),
    ],
)
def test_each_outcome_is_told_apart(old, new, status, told):
    Path("toss.py").write_text(TOSS.replace(old, new))
    assert re.match(told, run(*RUN, "replay", GOLDEN, status=status).stdout, re.DOTALL)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "[" * 100_000,
        lambda text: "[]",
        lambda text: text.replace('"version": 1', '"version": 2'),
        lambda text: text.replace("], 2]", "], 3]"),
        lambda text: text.replace("], 2]", "], 1]"),
        lambda text: text.replace('"input"', "null"),
        lambda text: text + " " * 200_000,
    ],
)
def test_a_damaged_file_is_a_clear_error(damage, monkeypatch):
    monkeypatch.setattr(record, "MAX_BYTES", 150_000)
    Path("bad.json").write_text(damage(GOLDEN.read_text()))
    with pytest.raises(record.ReplayFileError, match=r"bad\.json"):
        replay("bad.json")


@pytest.mark.parametrize("named", ["script.py:toss", "../outside.py:toss", "link.py:toss", "script.py", "a\0.py:toss"])
def test_a_file_s_word_imports_only_a_scenario_in_this_folder(named, folder, monkeypatch):
    marking = f"open({str(folder / 'ran')!r}, 'w').close()\n"
    Path("outside.py").write_text(marking + TOSS)
    Path("inner").mkdir()
    monkeypatch.chdir("inner")
    Path("script.py").write_text(marking + "def toss(sim): pass")
    Path("link.py").symlink_to("../outside.py")
    path = record.save(msgspec.structs.replace(record.load(GOLDEN), scenario=named))
    with pytest.raises(record.ReplayFileError, match="--scenario"):
        replay(path)
    assert not (folder / "ran").exists()


def test_saving_overwrites_no_other_failure_and_no_other_file():
    failure = explore(locate.find("toss.py:toss")).failure
    path = failure.save()
    assert path == failure.save()
    assert path.read_text() == GOLDEN.read_text()
    path.write_text("notes")
    assert failure.save() != path
    with pytest.raises(record.ReplayFileError, match="will not overwrite"):
        failure.save(path)
    assert path.read_text() == "notes"


def test_the_printed_command_works_for_an_awkward_file_outside_the_folder(folder, monkeypatch):
    (code := folder / "it's [bold] $here").mkdir()
    (code / "sibling.py").write_text("NAME = '[/red] \\x1b[2J \\xe9'\nprint('chatter')")
    (code / "mine.py").write_text("from sibling import NAME\n" + TOSS.replace('"size"', "NAME"))
    Path("work").mkdir()
    monkeypatch.chdir("work")
    arguments = [*RUN, "explore", f"{code}/mine.py:toss", "--out=-a b.json", "--json"]
    one = run(*arguments, "--jobs=1", status=1, PYTHONHASHSEED="1").stdout
    assert one == run(*arguments, "--jobs=2", status=1, PYTHONHASHSEED="2").stdout
    pasted = json.loads(one)["replay_command"] + " --html page.html --perfetto trace.json"
    text = run("sh", "-c", pasted, status=1, PYTHONIOENCODING="ascii").stdout
    assert "Reproduced" in text and r"[/red] \x1b[2J \xe9: 3" in text
    assert "[/red]" in Path("page.html").read_text() and json.loads(Path("trace.json").read_text())


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        ("\nimport no_such_module", "toss.py:toss", "toss.py:2: cannot import toss.py: ModuleNotFoundError"),
        ("\n\ndef (", "toss.py:toss", "toss.py:3: cannot import toss.py: SyntaxError"),
        (TOSS, "toss.py:other", "no scenario 'other'; it has toss"),
        (TOSS.replace("[1, 2, 3]", "[]"), "toss.py:toss", "toss.py:5: choose needs options"),
        (TOSS, "toss.py:toss --backend host", "only on --backend sim"),
        (TOSS, "toss.py:toss --out toss.py", "will not overwrite"),
    ],
)
def test_a_user_s_mistake_is_exit_status_2(source, arguments, message):
    Path("toss.py").write_text(source)
    assert message in run(*RUN, "explore", *arguments.split(), status=2).stderr


@pytest.mark.parametrize(("options", "status"), [("--runs=30", 0), ("--mutant=free-on-abort --kind=wrong-content", 1)])
def test_a_search_of_the_real_code_ignores_the_hash_seed_and_the_cores(options, status):
    eager = "import stress.cli, stress.search.workers as w; w.WARM_UP_S = 0; stress.cli.main()"
    command = [sys.executable, "-c", eager, "explore", "pd-abort", "--json", *options.split()]
    one, two = (run(*command, f"--jobs={n}", status=status, PYTHONHASHSEED=n).stdout for n in "12")
    assert one == two and json.loads(one)["faults"]


def test_ctrl_c_ends_the_workers_quietly():
    body = "    if multiprocessing.parent_process():\n        print('in a worker', flush=True)\n"
    Path("toss.py").write_text("import multiprocessing\n" + TOSS.replace("size != 3", "size") + body)
    command = [*RUN, "explore", "toss.py:toss", "--runs", "100000000", "--jobs", "2"]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, start_new_session=True, preexec_fn=restore) as search:
        assert b"in a worker" in search.stdout.readline()
        os.killpg(search.pid, signal.SIGINT)
        assert (search.communicate()[1].strip(), search.returncode) == (b"", 130)
    with pytest.raises(ProcessLookupError):
        os.killpg(search.pid, 0)


def test_the_tutorial_s_output_is_real():
    page, source = (ROOT / "docs/tutorial.md").read_text(), (ROOT / "examples/buggy_allocator.py").read_text()
    assert source in page
    Path("examples").mkdir()
    (example := Path("examples/buggy_allocator.py")).write_text(source)
    bug, fix = re.search(r"```diff\n-(.*)\n\+(.*)\n", page).groups()
    sessions = list(re.finditer(r"```console\n\$ kvfence (.*?)\n(.*?)```", page, re.DOTALL))
    assert len(sessions) == 4 and bug in source

    def steady(text):
        return re.sub(r"at \S+ schedules a second|\S*kvfence(?= replay| explore)", "", text)

    for session in sessions:
        if session.start() > page.index("```diff"):
            example.write_text(source.replace(bug, fix))
        done = subprocess.run([*RUN, *shlex.split(session[1])], capture_output=True, text=True)
        assert steady(done.stdout) == steady(session[2])
    test = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[1:])
    for code, status, told in ((source, 1, "late-write"), (source.replace(bug, fix), 0, "3 passed")):
        example.write_text(code + test)
        assert told in run(sys.executable, "-m", "pytest", example, status=status).stdout
