"""Reports in the forms of DCGM 3.2, 3.3 and 4."""

import json

import pytest

from tests.agent.checks.stand_ins import check, printing

VERSIONS = ["3.2", "3.3", "4"]
#: What dcgmi exits with when a test has an error.
NVVS_ERROR = 226


def result(version, gpu, status, errors):
    warnings = [
        {"error_category": 10, "error_id": code, "error_severity": 2, "warning": text}
        for code, text in errors
    ]
    if version == "3.2":
        said = {"error_id": errors[0][0], "warnings": errors[0][1]} if errors else {}
        return {"gpu_ids": str(gpu), "status": status} | said
    place = {"entity_group": "GPU", "entity_group_id": 1, "entity_id": gpu}
    place = {"gpu_id": str(gpu)} if version == "3.3" else place
    return place | {"status": status} | ({"warnings": warnings} if errors else {})


def report(version, *errors, others="Pass", deployment=None):
    """GPU 2 has the errors in its memory test."""
    status = "Fail" if errors else others
    results = [result(version, gpu, others, []) for gpu in (0, 1)]
    memory = {"name": "memory", "results": [*results, result(version, 2, status, errors)]}
    software = deployment or {"name": "software", "results": [{"status": "Pass"}]}
    categories = [
        {"category": "Deployment", "tests": [software]},
        {"category": "Hardware", "tests": [memory]},
    ]
    if version != "4":
        categories[0]["tests"].append(None)
        return {"DCGM GPU Diagnostic": {"test_categories": categories}, "version": version}
    summary = memory["results"][2].items()
    memory["test_summary"] = {key: value for key, value in summary if "entity" not in key}
    return {"DCGM Diagnostic": {"test_categories": categories}, "metadata": {"version": "4.4.1"}}


@pytest.fixture
def diagnose(tmp_path):
    def diagnose(output, status=0, *flags):
        if not isinstance(output, str):
            output = json.dumps(output, indent="\t", separators=(",", " : "))
        return check("dcgm", "--program", printing(tmp_path, output, status), *flags)

    return diagnose


@pytest.mark.parametrize("version", VERSIONS)
def test_a_healthy_node(diagnose, tmp_path, version):
    ended = diagnose(report(version), 0, "--level", "3", "--", "--fail-early")
    assert (ended.status, ended.lines[-1]) == (0, "DCGM passed.")
    assert (tmp_path / "arguments").read_text() == "diag -r 3 -j --fail-early\n"


@pytest.mark.parametrize("version", VERSIONS)
def test_a_fault_names_its_test_and_gpu_once(diagnose, version):
    ended = diagnose(report(version, (58, "3 words differ")), 205)
    assert ended.failure == "Failed: memory on GPU 2: 3 words differ"


def test_a_fault_is_not_hidden_by_other_errors_or_by_iterations(diagnose):
    faulty = report("4", (56, "no memory is free"), (80, "a row could not be remapped"))
    ended = diagnose({"Overall Result": "Fail", "iterations": [report("4"), faulty]}, 205)
    assert "remapped" in ended.failure


def test_a_fault_in_a_deployment_test_of_version_3(diagnose):
    warnings = [{"error_id": 80, "warnings": "a row could not be remapped"}]
    test = {"name": "Row Remap", "results": [{"gpu_id": 1, "status": "Fail", "warnings": warnings}]}
    assert "on GPU 1" in diagnose(report("3.3", others="Skip", deployment=test), 226).failure


def test_a_warning_passes(diagnose):
    ended = diagnose(report("4", (12, "clocks fell at the power limit")), NVVS_ERROR)
    assert ended.status == 0
    assert "power limit" in ended.lines[-1]


@pytest.mark.parametrize("error", [(18, "cannot read /dev/nvidia0"), (999, "a new kind of error")])
def test_a_problem_of_set_up_or_an_unknown_one(diagnose, error):
    assert error[1] in diagnose(report("4", error), NVVS_ERROR).breakage


def test_an_error_that_only_the_summary_has(diagnose):
    summary = {"status": "Fail", "warnings": [{"error_id": 22, "warning": "no libcuda"}]}
    test = {"name": "software", "test_summary": summary}
    assert "no libcuda" in diagnose(report("4", deployment=test), NVVS_ERROR).breakage


def test_skipping_every_test_of_the_gpus_proves_nothing(diagnose):
    assert "skipped every test" in diagnose(report("4", others="Skip")).breakage


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        (
            "Error: unable to establish a connection to the specified host: localhost\n",
            "connection",
        ),
        ({"DCGM Diagnostic": {"runtime_error": "Error: busy\n", "version": "4.2.3"}}, "busy"),
        (json.dumps(report("4", (58, "3 words differ")), indent=1)[:-40], "cut short"),
        ({"DCGM Diagnostic": {"test_categories": [7]}}, "unknown form"),
        (report("4", others="Maybe"), "unknown status"),
        (report("4"), "names no failure"),
    ],
    ids=range(6),
)
def test_no_usable_report(diagnose, output, cause):
    assert cause in diagnose(output, 255).breakage
