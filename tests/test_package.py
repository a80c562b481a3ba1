import json
import shutil
import subprocess

import pytest
from conftest import ROOT, SMALL, python


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_it_runs_outside_the_checkout(tmp_path, source):
    clone, site = tmp_path / "clone", tmp_path / "site"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__"))
    if source == "wheel":
        assert python("-m", "build", "--wheel", "--no-isolation", cwd=clone).returncode == 0
        [package] = (clone / "dist").glob("*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            subprocess.run(["git", *command.split()], cwd=clone, check=True, capture_output=True)
        package = f"git+{clone.as_uri()}"
    done = python("-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--target", site, package)
    assert done.returncode == 0, done.stderr
    shutil.rmtree(clone)
    for pattern in ("*.py", "backstage/*.*"):
        assert {path.name for path in ROOT.glob(pattern)} == {path.name for path in site.glob(pattern)}

    done = python("-m", "sdrh_ema", "--gamma", 2, *SMALL, cwd=tmp_path, PYTHONPATH=str(site))
    assert done.returncode == 0 and "threshold" in done.stdout and "saved to runs/" in done.stdout, done.stderr
    assert "Warning" not in done.stderr
    [config] = tmp_path.glob("runs/*/config.json")
    assert json.loads(config.read_text())["model"] == str((site / "starts" / "depth2").resolve())
