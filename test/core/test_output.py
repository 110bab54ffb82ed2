import errno
import os
import signal
from itertools import count

import pytest

from amr_trt.core.errors import UserError
from amr_trt.core.files import atomic_write
from amr_trt.core.output import OutFolder, check_file, current, default_file, write_file

MINE = {"notes.txt": b"mine"}
OLD = {"a": b"old a", "deep/b": b"old b", "gone": b"old"}
NEW = {"a": b"new a", "deep/b": b"new b", "added": b"new"}
CHANGES = ("mkdir", "link", "symlink", "rename", "replace", "unlink", "rmdir", "fsync")


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def seen(folder):
    """By a program that knows nothing of how the folder is written."""
    paths = {name: folder / name for name in {*MINE, *OLD, *NEW}}
    return {name: path.read_bytes() for name, path in paths.items() if path.exists()}


def is_tidy(folder):
    return not any(path.name.startswith(".") or path.is_symlink() for path in folder.rglob("*"))


def store(folder):
    with OutFolder(folder, NEW, overwrite=True) as out:
        fill(out.staging(), NEW)
        out.commit(outdated=["gone"])


def strike(patch, step, fault):
    """At that change to the file system. The list says whether it came to it."""
    steps, struck = count(), []

    def wrap(call):
        def change(*arguments, **options):
            if next(steps) == step:
                struck.append(fault)
                fault()
            return call(*arguments, **options)

        return change

    for name in CHANGES:
        patch.setattr(os, name, wrap(getattr(os, name)))
    return struck


def is_killed(step, work):
    if not (child := os.fork()):
        try:
            strike(pytest.MonkeyPatch(), step, lambda: os.kill(os.getpid(), signal.SIGKILL))
            work()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return bool(code)


def fail(code):
    def failing(*_):
        raise OSError(code, os.strerror(code))

    return failing


def interrupt():
    raise KeyboardInterrupt


def reopen(folder):
    with OutFolder(folder, (), overwrite=False):
        pass


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.mark.parametrize("old", [OLD, {}], ids=["used", "fresh"])
def test_a_kill_at_any_step_leaves_the_old_or_the_new(tmp_path, old):
    outcomes = set()
    for step in count():
        folder = fill(tmp_path / str(step), MINE | old)
        if not is_killed(step, lambda folder=folder: store(folder)):
            break
        folder = folder.rename(tmp_path / f"moved {step}")
        outcomes.add([MINE | old, MINE | NEW].index(before := seen(folder)))
        reopen(folder)
        assert seen(folder) == before and is_tidy(folder)
    assert outcomes == {0, 1} and seen(folder) == MINE | NEW and is_tidy(folder)


def test_the_run_that_tidies_may_be_killed_too(tmp_path):
    for step in count():
        folder = fill(tmp_path / str(step), OLD)
        if not is_killed(step, lambda folder=folder: store(folder)):
            break
        before = seen(folder)
        for again in count() if (folder / ".accepted").exists() else ():
            killed = is_killed(again, lambda folder=folder: reopen(folder))
            assert seen(folder) == before
            if not killed:
                break


@pytest.mark.parametrize("fault", [fail(errno.ENOSPC), interrupt], ids=["full disk", "Ctrl-C"])
def test_an_error_at_any_step_leaves_the_old_or_the_new(tmp_path, monkeypatch, fault):
    for step in count():
        folder, expected = fill(tmp_path / str(step), OLD), [NEW]
        with monkeypatch.context() as patch:
            struck = strike(patch, step, fault)
            try:
                store(folder)
            except (UserError, OSError):
                expected = [OLD]
            except KeyboardInterrupt:
                expected = [OLD, NEW]
        assert seen(folder) in expected, step
        if not struck:
            break
    assert step > 20


def test_with_no_links_our_own_readers_still_find_one_run(tmp_path, monkeypatch):
    for name in ("link", "symlink"):
        monkeypatch.setattr(os, name, fail(errno.EPERM))
    for step in count():
        folder = fill(tmp_path / str(step), OLD)
        if not is_killed(step, lambda folder=folder: store(folder)):
            break
        (age,) = {current(folder, name).read_bytes()[:3] for name in ("a", "deep/b")}
        reopen(folder)
        assert (folder / "a").read_bytes()[:3] == age and is_tidy(folder)
    assert seen(folder) == NEW


def test_a_second_writer_is_refused_by_any_name_and_harms_nothing(tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(folder := fill(tmp_path / "out", OLD))
    monkeypatch.chdir(folder)
    with OutFolder(tmp_path / "link", NEW, overwrite=True) as first:
        fill(first.staging(), NEW)
        for name in (folder, type(folder)()):
            with pytest.raises(UserError, match="Another run is writing"):
                store(name)
        first.commit(["gone"])
    assert seen(type(folder)()) == NEW and is_tidy(folder) and (tmp_path / "link").is_symlink()


def test_a_folder_refuses_to_replace_what_it_was_not_asked_to(tmp_path):
    with pytest.raises(UserError, match="--overwrite"), OutFolder(fill(tmp_path, OLD), NEW, False):
        pass
    with pytest.raises(UserError, match="--overwrite"), OutFolder(tmp_path, (), False) as out:
        out.write("a", b"a name that was not known at the start")
        out.commit()
    with pytest.raises(UserError, match="not a file"), OutFolder(tmp_path, ["deep"], True):
        pass
    assert seen(tmp_path) == OLD and is_tidy(tmp_path)


def test_a_run_that_stores_nothing_leaves_no_folder(tmp_path):
    with OutFolder(tmp_path / "a/b", NEW, overwrite=False) as out:
        out.write("a", b"half")
    assert not list(tmp_path.iterdir())


def test_a_file_is_replaced_only_on_request(tmp_path):
    write_file(path := tmp_path / "new/plot.png", b"first", overwrite=False)
    with pytest.raises(UserError, match="--overwrite"):
        write_file(path, b"second", overwrite=False)
    (link := tmp_path / "link").symlink_to(path)
    write_file(link, b"third", overwrite=True)
    assert path.read_bytes() == b"third" and os.listdir(path.parent) == [path.name]
    os.mkfifo(tmp_path / "pipe")
    for wrong in (tmp_path, tmp_path / "pipe", path / "below"):
        with pytest.raises(UserError, match="`--out`"):
            check_file(wrong, overwrite=True)
    assert default_file(str(path), overwrite=False).name == "plot-2.png"
    assert default_file(str(path), overwrite=True) == path


def test_of_two_writers_of_a_new_file_the_later_is_refused(tmp_path):
    path = tmp_path / "tracks.txt"
    with pytest.raises(FileExistsError), atomic_write(path, overwrite=False) as slow:
        slow.write(b"slow")
        write_file(path, b"quick", overwrite=False)
    assert path.read_bytes() == b"quick" and is_tidy(tmp_path)


def test_the_next_writer_of_a_file_removes_what_a_killed_one_left(tmp_path):
    path, left = tmp_path / "[a].json", 0
    for step in count():
        path.write_bytes(b"old")
        if not is_killed(step, lambda: write_file(path, b"new", overwrite=True)):
            break
        assert path.read_bytes() in (b"old", b"new")
        left += not is_tidy(tmp_path)
        write_file(path, b"next", overwrite=True)
        assert is_tidy(tmp_path)
    assert left
