"""What can be checked of deploy/ without a cluster."""

import os
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from typer.main import get_command

from trimnorm.cli import app
from trimnorm.study.spec.plan import plan_study
from trimnorm.study.spec.source import read_source

DEPLOY = Path(__file__).parents[2] / "deploy"


@pytest.fixture
def job():
    return yaml.safe_load((DEPLOY / "job.yaml").read_bytes())


def parsed(arguments):
    """The arguments as the real command reads them."""
    name, *rest = arguments
    return get_command(app).commands[name].make_context(name, rest).params


def run_sbatch(tmp_path, arguments, **variables):
    """Run the script with a stand-in for trimnorm that prints its arguments."""
    (tmp_path / "trimnorm").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "trimnorm").chmod(0o755)
    return subprocess.run(
        ["bash", DEPLOY / "sweep.sbatch", *arguments],
        env={"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", **variables},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("version", ["1.29", "1.35"])
def test_job_fits_the_strict_schema_which_would_catch_a_typo(job, version):
    assert kubernetes_validate.validate(job, version, strict=True) == version
    job["spec"]["template"]["spec"]["containers"][0]["volumeMount"] = []
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(job, version, strict=True)


def test_job_retries_each_index_by_itself(job):
    spec, pod = job["spec"], job["spec"]["template"]["spec"]
    assert (spec["completionMode"], pod["restartPolicy"]) == ("Indexed", "Never")
    assert spec["backoffLimitPerIndex"] > 0
    (container,) = pod["containers"]
    assert spec["podFailurePolicy"]["rules"][1]["onExitCodes"]["containerName"] == container["name"]


def test_a_pod_does_not_walk_the_volume_to_change_its_owners(job):
    security = job["spec"]["template"]["spec"]["securityContext"]
    assert security["fsGroupChangePolicy"] == "OnRootMismatch"


def test_job_has_one_pod_for_each_trial_on_the_shared_volume(job):
    (container,) = job["spec"]["template"]["spec"]["containers"]
    given = parsed([word.replace("$(JOB_COMPLETION_INDEX)", "7") for word in container["args"]])
    assert given["trial_index"] == 7
    assert (container["resources"]["limits"]["nvidia.com/gpu"], given["device"]) == ("1", "cuda")
    assert Path(given["out"]).is_relative_to(container["volumeMounts"][0]["mountPath"])
    assert job["spec"]["completions"] == len(plan_study(read_source(given["study"], ())).trials)


def test_sbatch_script_passes_its_index_and_arguments_on_unchanged(tmp_path):
    arguments = ["my $study.toml", "runs/a b*", "--set", "train.epochs=1"]
    result = run_sbatch(tmp_path, arguments, SLURM_ARRAY_TASK_ID="5", SLURM_CPUS_PER_TASK="8")
    given = parsed(result.stdout.splitlines())
    assert (given["study"], str(given["out"])) == ("my $study.toml", "runs/a b*")
    assert (given["trial_index"], given["threads"], given["device"]) == (5, 8, "cuda")
    assert list(given["overrides"]) == ["train.epochs=1"]


def test_sbatch_script_lets_a_later_flag_choose_the_cpu(tmp_path):
    result = run_sbatch(tmp_path, ["a.toml", "runs", "--device", "cpu"], SLURM_ARRAY_TASK_ID="0")
    assert parsed(result.stdout.splitlines())["device"] == "cpu"


def test_sbatch_script_outside_an_array_shows_its_usage(tmp_path):
    result = run_sbatch(tmp_path, ["quickstart", "runs"])
    assert (result.returncode, result.stdout) == (2, "")
    assert "--array" in result.stderr
