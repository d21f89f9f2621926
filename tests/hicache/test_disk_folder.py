"""Which folders the disk tier opens, and that it changes nothing in the others."""

import json
import os
import subprocess

import numpy as np
import pytest

from hicache.disk import FolderRefused
from hicache.disk.folder import DATA, DRAFT, HEADER
from tests.hicache.namespaces import ROOT, python
from tests.hicache.stores import User, chain, disk_tier, key

A = chain("a", 3)

# Written by format version 1. Every later release must open these bytes, so they never change.
VERSION_1 = {
    "header.json": b'{"format": "kvfence-disk", "version": 1, "owner": "a model", '
    b'"page_bytes": 8, "check": 1643552926}\n',
    "pages": b"page onepage two",
    "index": bytes.fromhex(
        "3131313131313131313131313131313131313131313131313131313131313131"
        "02000000000000002e257b9f0000000000000000000000000000000000000000"
        "3232323232323232323232323232323232323232323232323232323232323232"
        "0100000000000000ea1f15eb0100000000000000000000000000000000000000"
    ),
    "salts": bytes.fromhex(
        "7373737373737373737373737373737373737373737373737373737373737373"
        "0200000000000000a600cb4c000000003ff3ce612631a912b709308e4290749a"
    ),
}


@pytest.fixture
def folder(tmp_path):
    with User(disk_tier(tmp_path / "store", 8)) as user:
        user.write(A)
        user.store.salt(key(0), create=True)
    return tmp_path / "store"


def put(path, content):
    path.write_bytes(content)
    path.chmod(0o600)


def snapshot(folder):
    found = {path: path.lstat() for path in [folder, *folder.iterdir()]}
    return {path: (status.st_mode, status.st_size, status.st_ctime_ns) for path, status in found.items()}


def assert_refused(folder, why, **options):
    before, descriptors = snapshot(folder), len(os.listdir("/proc/self/fd"))
    with pytest.raises(FolderRefused, match=why):
        User(disk_tier(folder, 2), **options)  # smaller, so that going on would truncate the files
    assert snapshot(folder) == before
    assert len(os.listdir("/proc/self/fd")) <= descriptors + 2  # the pool's own may await collection


def test_a_folder_of_version_1_opens(tmp_path):
    for name, content in VERSION_1.items():
        put(tmp_path / name, content)
    with User(disk_tier(tmp_path, 4, page_bytes=8), page_bytes=8) as user:
        assert user.store.read([b"1" * 32, b"2" * 32], np.array([1, 2], np.int32)) == (2, None)
        assert user.rows[1:3].tobytes() == b"page onepage two"
        assert user.store.salt(b"s" * 32, create=False) == VERSION_1["salts"][48:]


def test_the_folder_and_its_files_are_private_whatever_the_umask(tmp_path):
    (tmp_path / "made by hand").mkdir(0o755)
    umask = os.umask(0)
    try:
        for folder in (tmp_path / "new" / "store", tmp_path / "made by hand"):
            User(disk_tier(folder, 2)).store.close()
            assert folder.stat().st_mode & 0o777 == 0o700
            modes = {path.name: path.stat().st_mode & 0o777 for path in folder.iterdir()}
            assert modes == dict.fromkeys([HEADER, *DATA], 0o600)
    finally:
        os.umask(umask)


def test_a_folder_in_use_is_refused_until_its_process_dies(folder):
    command = python("tests.hicache.disk_process", "hold", folder)
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"open\n"
        assert_refused(folder, "in use")
        holder.kill()
    with User(disk_tier(folder, 8)) as user:
        assert_refused(folder, "in use")
        assert user.read(A) == (3, None)


def test_another_owner_or_page_size_is_refused(folder):
    assert_refused(folder, "written for 'a model'.* not for 'another'", owner="another")
    assert_refused(folder, "pages of 1000 bytes.* pages of 500 bytes", page_bytes=500)


@pytest.mark.parametrize("name", [HEADER, DRAFT, *DATA])
def test_foreign_files_are_refused(tmp_path, name):
    put(tmp_path / name, b'{"my": "thesis"}')
    assert_refused(tmp_path, name)


def test_files_of_other_names_are_left_alone(tmp_path):
    (tmp_path / "notes").write_text("mine")
    tmp_path.chmod(0o755)
    assert_refused(tmp_path, "chmod 700")
    tmp_path.chmod(0o700)
    with User(disk_tier(tmp_path, 4)) as user:
        assert user.write(A) == 3
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_file_is_not_a_folder(tmp_path):
    put(tmp_path / "file", b"")
    with pytest.raises(FolderRefused, match="File exists"):
        User(disk_tier(tmp_path / "file", 2))


@pytest.mark.parametrize("name", [HEADER, *DATA])
@pytest.mark.parametrize("make", [os.symlink, os.link, lambda _, path: os.mkfifo(path)], ids=["soft", "hard", "fifo"])
def test_links_and_special_files_are_refused(folder, name, make):
    target = (folder / name).rename(folder.parent / "elsewhere")
    make(target, folder / name)
    before = target.read_bytes()
    assert_refused(folder, f"{name} is a link")
    assert target.read_bytes() == before


def test_a_file_that_others_can_open_is_refused(folder):
    (folder / "pages").chmod(0o640)
    assert_refused(folder, "chmod 600")


@pytest.mark.parametrize("name", [".", HEADER, *DATA])
def test_another_users_folder_or_file_is_refused(folder, name):
    try:
        os.chown(folder / name, os.geteuid() + 1, -1)
    except OSError as error:
        pytest.skip(f"cannot give a file to another user: {error}")
    assert_refused(folder, "another user")


def test_a_newer_version_is_refused(folder):
    put(folder / HEADER, b'{"format": "kvfence-disk", "version": 2, "all else": "differs"}')
    assert_refused(folder, "version 2.* upgrade")


def test_a_truncated_header_is_refused(folder):
    header = (folder / HEADER).read_bytes().rstrip()
    for length in range(len(header)):
        put(folder / HEADER, header[:length])
        assert_refused(folder, "damaged")


@pytest.mark.parametrize(
    "edit",
    [{"owner": "another"}, {"page_bytes": 500}, {"page_bytes": "1000"}, {"format": "x"}, {"check": None}]
    + [{"version": version} for version in (0, "1", 1.5, True, None)],
    ids=str,
)
def test_an_edited_header_is_refused(folder, edit):
    put(folder / HEADER, json.dumps(json.loads((folder / HEADER).read_bytes()) | edit).encode())
    assert_refused(folder, "edited", owner=edit.get("owner", "a model"))


@pytest.mark.parametrize("content", [bytes(200), b"\xff\xfe\xfd", b"[]", b"[" * 100_000], ids=range(4))
def test_a_header_of_junk_is_refused(folder, content):
    put(folder / HEADER, content)
    assert_refused(folder, "damaged")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_header_that_an_editor_only_reformatted_opens(folder, encoding):
    text = json.dumps(json.loads((folder / HEADER).read_bytes()), indent=2, sort_keys=True)
    put(folder / HEADER, text.replace("\n", "\r\n").encode(encoding))
    with User(disk_tier(folder, 8)) as user:
        assert user.read(A) == (3, None)
