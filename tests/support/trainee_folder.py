"""A test's side of the trainee's folder."""

import json

from tests.support.waiting import until


def matching(records, kind, wanted):
    return [each for each in records if each["kind"] == kind and each.items() >= wanted.items()]


class Journal:
    def __init__(self, folder):
        self.folder = folder

    def events(self, kind, **wanted):
        path = self.folder / "events"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return matching(map(json.loads, lines), kind, wanted)

    def lay_trap(self, name, deaf=False):
        """`STEP.NODE` is after a forward pass. A deaf process ignores SIGTERM once caught."""
        (self.folder / f"trap.{name}").write_text("deaf" if deaf else "")

    def await_catch(self, name):
        return until(lambda: self.events("caught", trap=name), seconds=120)[0]

    def release(self, name):
        (self.folder / f"caught.{name}").unlink()

    def numbers(self, kind, pid):
        return [event["number"] for event in self.events(kind, pid=pid)]
