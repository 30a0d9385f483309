import shutil
import subprocess
import sys
import zipfile

import pytest

from commands import CHECKOUT, Run


def output_of(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def test_in_the_checkout_platform_is_still_the_standard_module(tmp_path):
    script = """
import platform, sys
print(sorted(name for name in vars(platform) if name != "__path__"))
print(platform.uname(), platform.__doc__)
print([name for name in sys.modules if name.startswith("twinstep")])
print(platform.__file__)"""
    inside, outside = (
        output_of(sys.executable, "-c", script, cwd=each) for each in (CHECKOUT, tmp_path)
    )
    assert inside.splitlines()[-2:] == ["[]", str(CHECKOUT / "platform/__init__.py")]
    assert inside.splitlines()[:-1] == outside.splitlines()[:-1]
    assert "python -m platform +experiment=" in output_of(
        sys.executable, "-m", "platform", cwd=CHECKOUT
    )


@pytest.mark.system
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains(source, tmp_path):
    """The copy gets an environment of its own, and borrows only the dependencies."""
    pip = sys.executable, "-m", "pip", "--quiet"
    if source == "wheel":
        output_of(*pip, "wheel", "--no-deps", "-w", tmp_path, CHECKOUT, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
        tops = {name.partition("/")[0] for name in zipfile.ZipFile(package).namelist()}
        assert all(name.startswith(("twinstep", "hydra_plugins")) for name in tops)
    else:
        package = f"git+{CHECKOUT.as_uri()}"
    python = tmp_path / "env/bin/python"
    output_of(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env", cwd=tmp_path)
    output_of(*pip, "--python", python, "install", "--no-deps", package, cwd=tmp_path)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    borrowed = [each for each in sys.path if each.endswith("site-packages")]
    (site / "dependencies.pth").write_text("\n".join(borrowed))
    located = output_of(python, "-c", "import twinstep; print(twinstep.__file__)", cwd=tmp_path)
    assert located.startswith(str(site))

    sweep = ["-m"] * (source == "git")
    command = shutil.which("twinstep", path=python.parent), *sweep, "+experiment=mae_resnet"
    output_of(*command, "backend=lightning", "schedule.steps=10", "run.dir=run", cwd=tmp_path)
    assert Run(tmp_path / "run").summary["status"] == "finished"
    assert (tmp_path / "run/media/10/eval_reconstructions.png").is_file()
    output_of(command[0], "init", "new", cwd=tmp_path)
    for name in (".gitignore", "README.md", "conf/model/mlp.yaml", "src/my_project/model.py"):
        assert (tmp_path / "new" / name).is_file()
