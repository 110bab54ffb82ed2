"""The power mode and the GPU's cap, on a fake tree with a fake nvpmodel."""

import csv
import logging
from dataclasses import replace
from itertools import groupby

import pytest

from amr_trt.power.levers import Levers
from amr_trt.power.modes import CONF, read_modes, steps_down
from amr_trt.power.nvpmodel import PROGRAM, LeverRefused, Nvpmodel
from amr_trt.power.sensors import Jetson
from amr_trt.power.sim.tree import GPU, Tree

USUAL, LOWEST = ("MAXN_SUPER", 1020), ("15W", 408)


def start(tree, config, modes=("15W", "25W"), **changes):
    config = replace(config, power_modes=modes, **changes)
    return Levers(tree.root, config, tree.root / "record.json")


def setting(tree):
    found = Jetson(tree.root).read()
    return found.power_mode, found.gpu_cap_hz // 10**6


def calls(tree):
    file = tree.root / "var/calls"
    return file.read_text().splitlines() if file.exists() else []


def problems(levers):
    return " ".join(levers.problems.values()).strip()


def test_each_rung_and_back(tree, config):
    levers, seen = start(tree, config), []
    for rung in (0, 1, 2, 3, 4, 4, 3, 0):
        levers.apply(rung, 0)
        seen.append(setting(tree))
    hot = ("25W", 612)
    assert seen == [USUAL, USUAL, ("MAXN_SUPER", 816), hot, LOWEST, LOWEST, hot, USUAL]
    assert calls(tree) == ["-m 1", "-m 0", "-m 1", "-m 2"] and not problems(levers)
    assert not (tree.root / "record.json").exists()


def test_no_module_is_ever_sent_to_a_mode_that_needs_a_reboot(shared, tmp_path, config):
    rows = csv.reader((shared / "jetson/modes.csv").read_text().splitlines()[1:])
    used = {}
    for module, group in groupby(rows, lambda row: row[0]):
        modes = [(int(r[1]), r[2], int(r[3] or 12), int(r[4]), int(r[5])) for r in group]
        masks, names = {f"-m {m[0]}": m[3] for m in modes}, [mode[1] for mode in modes]
        for number, name, _, mask, _ in modes:
            tree = Tree(tmp_path / module / name, modes, number)
            levers, before = start(tree, config, names), setting(tree)
            for rung in range(len(config.rungs)):
                levers.apply(rung, 0)
            lowest_mode, lowest_mhz = setting(tree)
            used.setdefault(module, []).append(lowest_mode)
            levers.close(hot=False)
            assert lowest_mhz < before[1] and setting(tree) == before
            assert {masks[call] for call in calls(tree)} <= {mask}
    assert used == {
        "agx-orin-64gb": ["MODE_50W", "MODE_15W", "MODE_30W", "MODE_50W"],
        "orin-nx-16gb-super": ["25W", "10W", "10W", "25W", "25W"],
        "orin-nano-8gb-super": ["15W", "15W", "15W"],
    }


def test_custom_modes_comments_and_the_other_mask(tree):
    modes = [("FAST", 2, -1), ("SLOW", 2, 300), ("MID", 2, 600), ("GATED", 3, 100)]
    text = "< PARAM TYPE=FILE NAME=X >\nTPC_PG_MASK /sys/x\n# < POWER_MODEL ID=9 NAME=OFF >\n"
    for number, (name, mask, hz) in enumerate(modes):
        text += f"< POWER_MODEL ID={number} NAME={name} >\r\nFBP_POWER_GATING FBP_PG_MASK {mask}\n"
        text += f"GPU MAX_FREQ {hz}\n"
    tree.write(CONF, f"{text}< PM_CONFIG DEFAULT=0 >")
    found = read_modes(tree.root)
    below = steps_down(found[0], found, [mode[0] for mode in modes])
    assert len(found) == 4 and [mode.name for mode in below] == ["MID", "SLOW"]
    with pytest.raises(LeverRefused, match="needs a reboot"):
        Nvpmodel(tree.root, 10).switch(found[3])
    assert not calls(tree)


def test_modes_that_are_not_allowed_stay_unused(tree, config):
    levers = start(tree, config, ["15w"])
    levers.apply(4, 0)
    assert setting(tree) == ("MAXN_SUPER", 408) and "Did you mean `15W`?" in problems(levers)


def test_a_hot_exit_leaves_the_restoring_to_the_next_start(tree, config):
    first = start(tree, config)
    first.apply(4, 0)
    first.close(hot=True)
    second = start(tree, config)
    assert setting(tree) == LOWEST and second.original.rung == 4
    second.apply(0, 0)
    assert setting(tree) == USUAL


@pytest.mark.parametrize(("throttled", "restored_mhz"), [(False, 714), (True, 1020)])
def test_an_operators_cap_comes_back_and_the_kernels_does_not(
    tree, config, throttled, restored_mhz
):
    tree.write(f"{GPU}/max_freq", 714_000_000)
    levers = start(tree, config)
    levers.apply(4, 0, throttled)
    levers.close(hot=False)
    assert setting(tree) == ("MAXN_SUPER", restored_mhz)


@pytest.mark.parametrize("rungs", [[2], [3, 2], [3, 4]])
def test_a_mode_that_an_operator_chooses_meanwhile_is_the_one_to_restore(tree, config, rungs):
    levers, operator = start(tree, config), Nvpmodel(tree.root, 10)
    for rung in rungs:
        levers.apply(rung, 0)
    operator.switch(operator.modes[1])
    levers.apply(2, 1)
    assert setting(tree) == ("25W", 714)
    levers.close(hot=False)
    assert setting(tree) == ("25W", 918)


@pytest.mark.parametrize(
    ("does", "said"),
    [
        ("echo 'NVPM ERROR: Permission denied'", "NOPASSWD: "),
        ("echo 'NVPM WARN: Reboot required'; read answer && touch agreed", "wants a reboot"),
        ("exit 0", "did not change"),
        ("sleep 60", "no answer in 1 s"),
    ],
)
def test_a_failing_nvpmodel_is_explained_and_the_cap_serves(tree, config, does, said):
    script = f'cd "{tree.root}"; [ $1 = -q ] && exec cat var/mode; echo "$*" >> var/calls; {does}'
    tree.write(PROGRAM, f"#!/bin/sh\n{script}")
    levers = start(tree, config, nvpmodel_timeout_s=1)
    for now_s in (0, 1, 2):
        levers.apply(4, now_s)
    assert said in problems(levers) and calls(tree) == ["-m 0"]
    assert setting(tree) == ("MAXN_SUPER", 408) and not (tree.root / "agreed").exists()
    levers.apply(0, 3)
    assert setting(tree) == USUAL and not problems(levers)


def test_a_cap_that_cannot_be_written_says_what_to_grant(tree, config):
    (cap := tree.root / GPU / "max_freq").unlink()
    cap.mkdir()  # Which refuses even root.
    levers = start(tree, config)
    levers.apply(4, 0)
    assert f"write access to {cap}" in problems(levers) and calls(tree) == ["-m 0"]


def test_a_dry_run_only_says(tree, config, caplog):
    caplog.set_level(logging.INFO, "amr_trt")
    levers = Levers(tree.root, replace(config, power_modes=["15W"]), None)
    levers.apply(4, 0)
    levers.close(hot=False)
    assert setting(tree) == USUAL and "mode to 15W and the GPU's cap to 408 MHz" in caplog.text


def test_one_watchdog_at_a_time_moves_a_board(tree, config):
    first, second = start(tree, config), start(tree, config)
    second.apply(4, 0)
    assert setting(tree) == USUAL and "Another watchdog" in problems(second)
    first.close(hot=False)
    for now_s in (1, 2):
        second.apply(4, now_s)
    assert setting(tree) == LOWEST and not problems(second)


def test_a_damaged_or_unwritable_record_does_not_stop_the_cooling(tree, config, caplog):
    for name in ("record.json", "copy.json"):
        tree.write(name, '{"mode": "x"')
    start(tree, config).close(hot=False)
    assert "damaged" in problems(Levers(tree.root, config, tree.root / "copy.json"))
    levers = Levers(tree.root, config, tree.root / "record.json/below/record.json")
    levers.apply(4, 0)
    assert "damaged" in caplog.text and "AMR_TRT_STATE" in problems(levers)
    assert setting(tree) == ("MAXN_SUPER", 408)
    levers.close(hot=False)
    assert setting(tree) == USUAL
