"""The sensors, on trees that are rebuilt from what real boards printed."""

import csv
import re

import pytest

from amr_trt.power.modes import STATUS, queried_mode, read_modes, stored_mode
from amr_trt.power.nvpmodel import explain
from amr_trt.power.sensors import Desktop, Jetson, find_sensors
from amr_trt.power.sim.tree import GPU, Tree
from amr_trt.power.sysfs import DEVFREQ, RAILS, ZONES, GpuClock


@pytest.fixture
def sample(shared):
    return lambda name: next((shared / "jetson").glob(f"*/{name}*")).read_text()


def add_zone(tree, number, kind, temp, trips=""):
    zone = f"{ZONES}/thermal_zone{number}"
    tree.write(f"{zone}/type", kind)
    file = tree.write(f"{zone}/temp", temp)
    if temp in ("", "ENODATA"):  # A folder, too, opens and then fails to read.
        file.unlink()
        file.mkdir()
    for index, trip in enumerate(trips.split()):
        tree.write(f"{zone}/trip_point_{index}_type", trip.split(":")[0])
        tree.write(f"{zone}/trip_point_{index}_temp", trip.split(":")[1])


def test_an_orins_zones_and_trips(tree, sample):
    for number, row in enumerate(csv.DictReader(sample("thermal-zones").splitlines())):
        add_zone(tree, number, *row.values())
    for name, value in ("type", "passive"), ("temp", 70000):
        tree.write(f"{ZONES}/thermal_zone0/trip_point_2_{name}", value)
    tree.write(f"{ZONES}/thermal_zone0/cdev4/type", "hot-surface-alert")
    tree.write(f"{ZONES}/thermal_zone0/cdev4_trip_point", 2)
    board = Jetson(tree.root)
    found = board.read()
    assert found.temps_c == {
        "cpu": 59.968, "gpu": 53.687, "soc0": 55.5, "soc1": 56.937, "soc2": 54.812, "tj": 60
    }  # fmt: skip
    assert found.silent == () and board.throttle_c == 99


def test_an_orin_nano(tree, sample):
    text = sample("sensors_")
    for number, (kind, temp) in enumerate(re.findall(r"(\S+-thermal) ?(\d*)", text)):
        add_zone(tree, number, kind, temp)
    for channel, *values in re.findall(r"ch(\d) (\w+): in=(\d+) mV curr=(\d+)", text):
        for name, value in zip(("in%s_label", "in%s_input", "curr%s_input"), values, strict=True):
            tree.write(f"{RAILS}/hwmon1/{name % channel}", value)
    tree.write(f"{GPU}/cur_freq", re.search(r"cur=(\d+)", text)[1])
    tree.write(f"{GPU}/device/load", 375)
    tree.write("etc/nv_tegra_release", sample("nv_tegra_release"))
    for name, value in ("name", "soctherm_oc"), ("oc1_event_cnt", 2), ("oc3_event_cnt", 40):
        tree.write(f"sys/class/hwmon/hwmon3/{name}", value)
    board = find_sensors(tree.root)
    found = board.read()
    assert (max(found.temps_c.values()), len(found.temps_c), found.silent) == (59.093, 6, ())
    assert found.watts == pytest.approx(4.896 * 1.08) and found.over_currents == 42
    assert (found.gpu_hz, found.gpu_load_percent, found.power_mode) == (306e6, 37.5, "MAXN_SUPER")
    assert board.name == "Jetson, L4T 36.5.0"


def test_an_orin_nxs_clocks_through_the_class_link(tmp_path, sample):
    for line in sample("clocks_").splitlines():
        name, _, value = line.partition(" = ")
        (file := tmp_path / name[1:]).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(value)
    (tmp_path / DEVFREQ).mkdir(parents=True)
    (tmp_path / GPU).symlink_to(file.parent)
    clock = GpuClock(tmp_path)
    assert clock.cap_hz() == clock.steps_hz[-1] == 1173e6
    assert (clock.step_within(700e6), clock.step_within(1)) == (612e6, 306e6)


def test_an_agx_orin_on_jetpack_5(tmp_path, sample):
    text, tree = sample("jetson_clocks"), Tree(tmp_path, [(0, "MAXN", 12, 0, -1)], 0)
    (tmp_path / GPU).rename(tmp_path / DEVFREQ / "17000000.ga10b")
    tree.write(f"{DEVFREQ}/17000000.ga10b/max_freq", re.search(r"GPU .*MaxFreq=(\d+)", text)[1])
    for number, zone in enumerate([("CV0-therm", -256000), ("CPU-therm", 41000), ("Tboard", 1)]):
        add_zone(tree, number, *zone)
    found = Jetson(tmp_path).read()
    assert (found.temps_c, found.silent, found.gpu_cap_hz) == ({"cpu": 41}, (), 1300.5e6)
    assert queried_mode(text, read_modes(tmp_path)).name == "MAXN"


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("q_agx-orin-40w", 3),
        ("q_agx-orin-64gb", 2),
        ("q_orin-nano-8gb", 0),
        ("q_orin-nano-super", 2),
        ("q_unset", None),
    ],
)
def test_nvpmodels_answers(sample, name, mode):
    assert queried_mode(sample(name), {number: number for number in range(4)}) == mode


@pytest.mark.parametrize(
    ("name", "said"),
    [("m_reboot-d", "wants a reboot"), ("m_reboot-n", "wants a reboot"), ("m_fbp", "fbp_pg_mask")],
)
def test_nvpmodels_refusals(sample, name, said):
    assert said in explain(sample(name), ["nvpmodel", "-m", "1"])


def test_nvpmodels_status_file(tree, sample):
    tree.write(STATUS, sample("status_"))
    assert stored_mode(tree.root) == 0


def test_only_a_zone_that_may_switch_off_may_be_silent(tree):
    board = Jetson(tree.root)
    assert board.read().silent == ()
    add_zone(tree, 1, "gpu-thermal", -256000)
    for load, silent in (0, ()), (500, ("gpu",)):
        tree.write(f"{GPU}/device/load", load)
        assert board.read().silent == silent
    tree.show(None)
    assert board.read().silent == ("cpu", "gpu", "tj")


def test_a_pcs_zones_are_not_a_jetsons(tree):
    for number, kind in enumerate(["acpitz", "x86_pkg_temp", "iwlwifi_1"]):
        add_zone(tree, number, kind, 97000)
    assert find_sensors(tree.root) is None


@pytest.mark.gpu
def test_a_desktop_gpu_is_read_and_has_no_levers():
    desktop = Desktop()
    if not desktop.present:
        pytest.skip("NVML reads no temperature here, as on a Jetson")
    found = desktop.read()
    assert not desktop.has_levers and not found.silent
    assert 0 < max(found.temps_c.values()) < 110 and 1 < found.watts < 2000
    assert 1e7 < found.gpu_hz < 5e9
