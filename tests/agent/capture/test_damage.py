"""A capture comes from a stranger, and may have been through a mail program or an editor."""

import copy
import json
import random
import re

import pytest

from nvl.agent import probe
from nvl.agent.capture import file
from nvl.agent.capture.replay import replay_file
from nvl.common.errors import BadInput
from tests.support.captures import replayed, sources

ODD = [None, True, -1, 2**70, 1.5, "", "\x1b[2J\ud800", [], [[]], {}, {"hex": "z"}, {"a": 1}]


@pytest.fixture
async def path(tmp_path):
    await replayed(sources(link_down=1), tmp_path / "tray.json")
    return tmp_path / "tray.json"


def changed(*keys, to):
    def change(text):
        place = stored = json.loads(text)
        for key in keys[:-1]:
            place = place[key]
        place[keys[-1]] = to
        return json.dumps(stored)

    return change


def answering(call, value):
    return changed("nvml", "calls", call, "value", to=value)


def with_looping_interfaces(text):
    stored, port = json.loads(text), "class/infiniband/mlx5_0/ports/1"
    stored["sysfs"]["read"][f"{port}/link_layer"] = {"value": "Ethernet"}
    stored["sysfs"]["read"][f"{port}/gid_attrs/ndevs/0"] = {"value": "a"}
    stored["sysfs"]["names"]["class/net/a"] = {"value": ["upper_a"] * 20 + ["other"] * 1000}
    return json.dumps(stored)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda _: "", "is empty"),
        (lambda text: text[: len(text) // 2], "cut short"),
        (lambda _: '{"calls": {}}', "is not a capture"),
        (lambda _: "\x7fELF\0\0\xff", "is not a capture"),
        (lambda text: text + " " * file.MAX_BYTES, "larger than the limit"),
        (lambda text: text[:40] + '"a": ' + "[" * 100_000, "cut short|nested too deeply"),
        (changed("mounts", to=[1] * 600_000), "more than 500,000 values"),
        (changed("format", to=2), "newer release"),
        (changed("format", to="1"), "format: Input should be a valid integer"),
        (changed("mounts", to=["data"]), "not a whole path"),
        (changed("kernel_log", "lines", to=[5]), "kernel_log.lines.0: "),
        (changed("system", "space", "/", to={}), "exactly one of"),
        (answering("nvmlDeviceGetName(gpu0)", 5), "name: Input should be a valid string"),
        (answering("nvmlDeviceGetTemperature(gpu0, 0)", "hot"), "temperature_celsius: "),
        (answering("nvmlDeviceGetCount()", 10**12), "more GPUs than"),
        (with_looping_interfaces, "more devices than"),
    ],
)
async def test_it_is_refused_with_the_cause(path, damage, cause):
    path.write_text(damage(path.read_text()))
    with pytest.raises(BadInput, match=cause):
        await replay_file(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_one_that_was_saved_on_windows_reads_the_same(path, encoding):
    clean = await replay_file(path)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert await replay_file(path) == clean


async def test_a_changed_capture_is_shown_safely_or_refused(path):
    chance, original, refused = random.Random(0), json.loads(path.read_text()), 0
    calls = original["nvml"]["calls"]
    calls["nvmlDeviceGetCount()"]["value"] = 1
    # The other GPUs and links are all alike, and would take nearly every change.
    for call in [call for call in calls if re.search(r"gpu[1-3]|/[1-9]", call)]:
        del calls[call]
    for _ in range(300):
        stored = copy.deepcopy(original)
        place, key = stored, chance.choice(["nvml"] * 8 + ["sysfs", "system"] * 3 + [*stored])
        while isinstance(inner := place[key], dict | list) and inner and chance.random() < 0.9:
            place = inner
            key = chance.choice([*inner] if isinstance(inner, dict) else range(len(inner)))
        if chance.random() < 0.2:
            del place[key]
        else:
            place[key] = chance.choice(ODD)
        path.write_text(json.dumps(stored))
        try:
            seen = await replay_file(path)
            shown = probe.as_tables(seen) + json.dumps(seen)
        except BadInput as error:
            shown, refused = str(error), refused + 1
        assert b"\x1b" not in shown.encode()
    assert 50 < refused < 280


async def test_only_a_capture_or_an_empty_file_is_overwritten(path, tmp_path):
    capture = file.load(path)
    for text in ("", path.read_text()[:100]):
        path.write_text(text)
        file.save(path, capture)
        assert file.load(path) == capture
    (notes := tmp_path / "notes").write_text("mine")
    (link := tmp_path / "link").symlink_to(notes)
    for other in (notes, link, tmp_path):
        with pytest.raises(BadInput, match="exists and is not a capture"):
            file.save(other, capture)
    with pytest.raises(BadInput, match="there is no folder"):
        file.save(tmp_path / "absent/tray.json", capture)
    assert notes.read_text() == "mine"
