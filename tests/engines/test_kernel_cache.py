"""Compiled code is reused by later processes, and no state of its cache changes a result."""

import os
import sys

import pytest
import torch
from helpers import OPTIMIZERS, run_python

import headway
from headway.engines.fused.native import cache, libtorch, loading
from headway.engines.tensors.dtypes import stored_program
from headway.rules.trace.rule import Rule

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and changes permissions")

# Forked, so that torch is imported once. Each child prints whether it compiled, and its result.
FIRST_STEPS = """
    import os, pathlib, sys, torch, headway
    torch.set_num_threads(1)
    param = torch.linspace(-1, 1, 100)
    param.grad = param.sin()
    optimizer = headway.Acutum([param])

    def first_steps(count=1):
        for _ in range(count):
            if not os.fork():
                optimizer.step()
                optimizer.step()
                facts = "numba" in sys.modules, optimizer.engines()[0].engine, param.tolist()
                os.write(1, "{} {} {}\\n".format(*facts).encode())
                os._exit(0)
        assert not any(os.wait()[1] for _ in range(count))

    first_steps(3)
    first_steps()
    for index, path in enumerate(pathlib.Path(os.environ["XDG_CACHE_HOME"]).glob("*/*/*")):
        content = path.read_bytes()
        path.write_bytes([b"", content[:-9], content[:-9] + bytes(9 * [7])][index % 3])
    first_steps()
    first_steps()
"""


@pytest.mark.slow
def test_cold_at_once_warm_and_damaged_all_give_one_result(tmp_path):
    output = run_python(FIRST_STEPS, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)})
    compiled, *rest = zip(*(line.split(" ", 2) for line in output.splitlines()), strict=True)
    assert compiled == ("True", "True", "True", "False", "True", "False")
    assert set(rest[0]) == {"numba"}
    assert len(set(rest[1])) == 1


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("HEADWAY_KERNEL_CACHE", raising=False)
    return tmp_path / "headway" / "kernels"


def test_the_folder_is_the_users_alone(folder, monkeypatch):
    cache.write("key", b"code")
    assert cache.read("key") == b"code"
    assert [path.stat().st_mode & 0o777 for path in (folder, folder / "key")] == [0o700, 0o600]
    for path in folder, folder / "key":
        path.chmod(path.stat().st_mode | 0o020)
        assert cache.read("key") is None
        path.chmod(path.stat().st_mode & ~0o020)
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert cache.read("key") is None


def test_a_file_under_another_name_is_not_taken(folder):
    cache.write("key", b"code")
    (folder / "key").rename(folder / "other")
    assert cache.read("other") is None


def test_the_oldest_go_when_it_is_full(folder, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT", 3500)
    for index in range(6):
        cache.write(f"{index}", bytes(1000))
        os.utime(folder / f"{index}", (index, index))
    assert sorted(path.name for path in folder.iterdir()) == ["3", "4", "5"]


def test_a_setting_turns_it_off(folder, monkeypatch):
    monkeypatch.setenv("HEADWAY_KERNEL_CACHE", "off")
    cache.write("key", b"code")
    assert cache.read("key") is None
    assert not folder.parent.exists()


@pytest.mark.parametrize(
    "change",
    [
        lambda patch, _: patch.setattr(loading, "version", lambda name: "0.1"),
        lambda patch, _: patch.setattr(torch, "__version__", "1.0"),
        lambda patch, _: patch.setattr(loading.llvm, "get_host_cpu_name", lambda: "i386"),
        lambda patch, _: patch.setenv("NUMBA_CPU_NAME", "generic"),
        lambda patch, path: patch.setattr(loading, "_FUSED", path),
    ],
    ids=["numba", "torch", "the processor", "numba's settings", "our generator"],
)
def test_the_key_covers(change, monkeypatch, tmp_path):
    before = loading._surroundings.__wrapped__()
    change(monkeypatch, tmp_path)
    assert loading._surroundings.__wrapped__() != before


def test_nothing_is_kept_once_the_generator_has_changed_under_a_process(folder, monkeypatch):
    loading._cached("before", lambda: b"code")
    monkeypatch.setattr(loading, "_FUSED", folder)
    assert loading._cached("after", lambda: b"code") == b"code"
    assert len(list(folder.iterdir())) == 1


def test_programs_have_one_text_exactly_if_they_compute_the_same():
    def text(update):
        return Rule("Mine", update).read({"maximize": False})[0].as_text()

    updates = [
        lambda param, grad, state, t: param - 0.5 * grad,
        lambda param, grad, state, t: param - 0.5000000000000001 * grad,
        lambda param, grad, state, t: 0.5 * grad - param,
        lambda param, grad, state, t: grad - 0.5 * param,
    ]
    texts = list(map(text, updates))
    assert texts == list(map(text, updates))
    for name, settings in OPTIMIZERS.values():
        if "Muon" not in name:
            optimizer = getattr(headway, name)([torch.zeros(1)], **settings)
            program = optimizer.rule.read(optimizer.defaults)[0]
            texts += [
                stored_program(program, x, None).as_text() for x in (torch.float32, torch.half)
            ]
    assert len(set(texts)) == len(texts)


@pytest.mark.parametrize("is_direct", [True, False])
def test_versions_are_bumped_with_or_without_reaching_torchs_counter(monkeypatch, is_direct):
    assert libtorch.CAN_COUNT_VERSIONS
    monkeypatch.setattr(libtorch, "CAN_COUNT_VERSIONS", is_direct)
    param = torch.zeros(3)
    param.grad = torch.ones(3)
    optimizer = headway.Acutum([param])
    optimizer.step()
    tensors = param, optimizer.state[param]["momentum_buffer"], param.grad
    before = [x._version for x in tensors]
    optimizer.step()
    assert [x._version - was for x, was in zip(tensors, before, strict=True)] == [1, 1, 0]
