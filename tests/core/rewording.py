"""Prints the codes of all that happens in the scenarios. `--reword` first garbles each message.

Every piece of prose in the source becomes a number of its own, so code that looks for anything in
a message stops finding it.
"""

import ast
import contextlib
import importlib.abc
import importlib.machinery
import io
import re
import sys

_PACKAGES = ("nvl.core.", "nvl.scaleout.", "nvl.controller.agents.", "nvl.controller.store.restore")
_PROSE = re.compile(r"[a-z] | [a-z]")


def _is_prose(node):
    return isinstance(getattr(node, "value", None), str) and _PROSE.search(node.value)


class _Garbler(ast.NodeTransformer):
    def visit_Constant(self, node):
        return ast.Constant(f"<{node.lineno} {hash(node.value)}>") if _is_prose(node) else node

    def visit_JoinedStr(self, node):
        if not any(map(_is_prose, node.values)):
            return node
        return ast.parse(f"str(hash(({node.lineno}, {ast.unparse(node)})))", mode="eval").body


class _Rewording(importlib.machinery.SourceFileLoader, importlib.abc.MetaPathFinder):
    @classmethod
    def find_spec(cls, name, path, _target=None):
        if not name.startswith(_PACKAGES):
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        spec.loader = cls(name, spec.origin)
        return spec

    def get_code(self, _name):
        tree = _Garbler().visit(ast.parse(self.get_data(self.path)))
        return compile(ast.fix_missing_locations(tree), self.path, "exec")


def _happenings(story, line):
    from nvl.core.state.inputs import Refused

    try:
        with contextlib.redirect_stdout(io.StringIO()):
            story.take(line)
    except Refused as refusal:
        yield type(refusal).__name__
    fleet = story.fleet
    yield from ((event.kind, event.at, event.job, event.nodes) for event in fleet.events)
    yield from (
        (alert.name, alert.severity, alert.labels, alert.ends_at) for alert in fleet.notices
    )
    for job in fleet.cluster.jobs.values():
        yield job.name, job.phase, job.reason_code, job.generation, job.ranks
    fleet.events.clear()
    fleet.notices.clear()


def main():
    if "--reword" in sys.argv:
        sys.meta_path.insert(0, _Rewording)
    from tests.core.test_scenarios import STORIES, Story

    for path in STORIES:
        story = Story()
        for line in path.read_text().splitlines():
            if line.startswith("$ "):
                print(path.stem, line, *_happenings(story, line[2:]))
    story.do_submit("last", "--nodes", "1")
    print(story.fleet.events[0].message)


if __name__ == "__main__":
    main()
