"""At toy size, the README's commands from a checkout, and the guide's from a wheel that is installed outside it."""

import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import tomllib
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest
import trimesh
from support import BIN_DIRECTORY, ROOT, TOY_CONFIG, find_free_port, load_last_checkpoint, read_directory

import cpg3d
from cpg3d.config.loading import flatten_config, load_config, read_yaml

README = (ROOT / "README.md").read_text()
GUIDE = (ROOT / "docs/guide.md").read_text()

CHECKOUT_PROGRAMS = ("python", "accelerate", "sbatch")
"""The programs of the README's first commands, which run in a checkout."""

WHEEL_EXTRA_ARGUMENTS = {
    "shard": "--views 2 --resolutions 32 --retriever-size 56 --retriever-steps 2",
    "train": "train.epochs=8 optim.warmup_epochs=1 train.batch_size=4 model.backbone.image_size=56",
    "bench": "--help",
    "serve": "--help",
}
"""Appended to a command of the guide to shorten it. `bench` and `serve` have their own tests."""

MOCK_SLURM_SCRIPTS = {
    "sbatch": """
        export SLURM_JOB_ID=1 SLURM_JOB_PARTITION=main SLURM_JOB_NODELIST=127.0.0.1
        export SLURM_JOB_NUM_NODES=1 SLURM_NODEID=0 SLURM_CPUS_ON_NODE=1
        exec bash "$@"
    """,
    "srun": """
        while [[ $1 == --* ]]; do shift; done
        exec "$@"
    """,
    "scontrol": """
        if [[ $2 == hostnames ]]; then echo "$3"; fi
    """,
}
"""They run a one-node job in the foreground. training/test_slurm.py tests the job scripts on a real Slurm."""


def list_commands(page):
    return [shlex.split(line, comments=True) for line in re.findall(r"^    (\S.*)", page, re.M)]


def find_commands(page, *programs):
    commands = [command for command in list_commands(page) if command[0] in programs]
    assert commands
    return commands


def run_process(*arguments, cwd=None, **variables):
    """Return the output. PYTHONPATH is not inherited, since it could shadow the package under test."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    result = subprocess.run(list(map(str, arguments)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def write_random_mesh(path, rng):
    path.parent.mkdir(parents=True, exist_ok=True)
    boxes = [trimesh.creation.box(bounds=[-rng.uniform(0.1, 1, 3), rng.uniform(0.1, 1, 3)]) for _ in range(3)]
    trimesh.util.concatenate(boxes).export(path)


def write_mesh_directory(directory, mesh_count, rng):
    for number in range(1, mesh_count + 1):
        write_random_mesh(directory / "ab"[number % 2] / f"{number}.stl", rng)


def copy_numba_cache(site_packages):
    """Reuse the kernels that other tests compiled. Numba loads them only for a source file with the same content."""
    for path in ROOT.glob("cpg3d/**/__pycache__/*.nb[ic]"):
        directory = site_packages / path.parent.relative_to(ROOT)
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, directory)


@pytest.fixture(scope="module")
def wheel_bin_directory(tmp_path_factory):
    """The `bin` of a new environment with the wheel. It shares this environment's libraries, except DeepSpeed."""
    directory = tmp_path_factory.mktemp("wheel")
    python = directory / "env/bin/python"
    run_process(sys.executable, "-m", "build", "--no-isolation", "--outdir", directory, ROOT)
    run_process(sys.executable, "-m", "venv", "--without-pip", directory / "env")
    run_process(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *directory.glob("*.whl"))
    (site_packages,) = directory.glob("env/lib/*/site-packages")
    (site_packages / "shared.pth").write_text(
        f"{site.getsitepackages()[0]}\nimport sys; sys.modules['deepspeed'] = None\n"
    )
    copy_numba_cache(site_packages)
    assert str(site_packages) in run_process(python, "-c", "import cpg3d; print(cpg3d.__file__)", cwd=directory)
    return python.parent


@pytest.fixture
def mock_slurm_directory(tmp_path):
    directory = tmp_path / "mock-slurm"
    directory.mkdir()
    for name, script in MOCK_SLURM_SCRIPTS.items():
        (directory / name).write_text(f"#!/usr/bin/env bash\n{script}")
        (directory / name).chmod(0o755)
    return directory


def test_every_listed_command_has_a_test_in_this_module():
    assert {command[0] for command in list_commands(README)} == {"make", *CHECKOUT_PROGRAMS}
    assert {command[0] for command in list_commands(GUIDE)} == {"pip", "python", "cpg3d"}


def test_the_guides_pip_commands_install_the_checkout_with_existing_extras():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for command in find_commands(GUIDE, "pip"):
        match = re.fullmatch(r"pip install \.(?:\[(.+)\])?", " ".join(command))
        assert match, command
        if match[1]:
            assert set(match[1].split(",")) <= extras.keys()


@pytest.mark.skipif(not shutil.which("make"), reason="requires make")
@pytest.mark.parametrize("target", ["demo", "furniture", "gpu-report", "test"])
def test_the_make_targets_run_existing_modules_with_valid_options(target):
    recipe = run_process("make", target, "--dry-run", "--always-make", cwd=ROOT, MAKEFLAGS="")
    for module in re.findall(r"^\.venv/bin/python -m (\S+)", recipe, re.M):
        assert find_spec(module), module
    for name, arguments in re.findall(r"^\.venv/bin/(?:cpg3d |python -m cpg3d\.)(\w+)(.*)", recipe, re.M):
        options = import_module(f"cpg3d.cli.{name}").parse_arguments(shlex.split(arguments))
        if name == "train":
            load_config(options.config, options.overrides)


@pytest.mark.slow
def test_the_readmes_first_commands_convert_train_and_resume_in_a_checkout(mock_slurm_directory, tmp_path):
    for name in ("cpg3d", "configs", "launchers", "slurm"):
        (tmp_path / name).symlink_to(ROOT / name)
    write_mesh_directory(tmp_path / "MESHES", 24, np.random.default_rng(0))
    toy_overrides = ["train.batch_size=2", "train.trackers=[]"]
    for key, value in flatten_config(read_yaml(TOY_CONFIG)).items():
        toy_overrides.append(f"{key}={value}")
    extra_arguments = {
        "python": ["--views", 1, "--retriever", "pixels", "--retriever-steps", 1, "--no-retriever-match"],
        "accelerate": [*toy_overrides, "train.max_steps=1"],
        "sbatch": [*toy_overrides, "train.max_steps=2"],
    }
    environment = {
        "PATH": f"{mock_slurm_directory}:{BIN_DIRECTORY}:{os.environ['PATH']}",
        "CUDA_VISIBLE_DEVICES": "",
        # Accelerate reads the user's default launcher from this directory.
        "HF_HOME": str(tmp_path / "huggingface"),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_port()),
    }

    steps = []
    for command in find_commands(README, *CHECKOUT_PROGRAMS):
        run_process(*command, *extra_arguments[command[0]], cwd=tmp_path, **environment)
        if command[0] != "python":
            record = load_last_checkpoint(tmp_path / "runs/res128").record
            assert record.provenance.model.resolution == 128
            steps.append(record.step)
    assert steps == [1, 2]


def test_the_wheel_has_the_version_of_the_package(wheel_bin_directory, tmp_path):
    script = "from importlib.metadata import version; print(version('cpg3d'))"
    assert run_process(wheel_bin_directory / "python", "-c", script, cwd=tmp_path).strip() == cpg3d.__version__


def test_init_copies_every_template_and_keeps_edited_files(wheel_bin_directory, tmp_path):
    run_process(wheel_bin_directory / "cpg3d", "init", tmp_path)
    templates = [path for name in ("configs", "launchers", "shards", "slurm") for path in (ROOT / name).iterdir()]
    # A conversion into shards/ leaves its contact sheet there.
    templates = [path for path in templates if path.suffix != ".png"]
    expected = {path.relative_to(ROOT): path.read_bytes() for path in templates if path.is_file()}
    assert read_directory(tmp_path) == expected
    (tmp_path / "configs/fast.yaml").write_text("edited")
    run_process(wheel_bin_directory / "cpg3d", "init", cwd=tmp_path)
    assert (tmp_path / "configs/fast.yaml").read_text() == "edited"


def test_the_guides_commands_train_on_meshes_and_reconstruct_a_photo(wheel_bin_directory, tmp_path):
    rng = np.random.default_rng(0)
    write_mesh_directory(tmp_path / "meshes", 24, rng)
    write_random_mesh(tmp_path / "more-meshes/new.stl", rng)
    shutil.copytree(tmp_path / "more-meshes", tmp_path / "my-meshes")
    (tmp_path / "my-photos").mkdir()
    for name in ("photo.png", "my-photos/new.png"):
        shutil.copy(ROOT / "docs/chair.png", tmp_path / name)

    for program, *arguments in find_commands(GUIDE, "python", "cpg3d"):
        name = "shard" if program == "python" else arguments[0]
        extra_arguments = WHEEL_EXTRA_ARGUMENTS.get(name, "").split()
        run_process(wheel_bin_directory / program, *arguments, *extra_arguments, cwd=tmp_path)
    python_example = re.search(r"```python\n(.*?)```", GUIDE, re.S)[1]
    run_process(wheel_bin_directory / "python", "-c", python_example, cwd=tmp_path)

    assert trimesh.load_mesh(tmp_path / "out/photo.stl").is_volume
    textured_mesh = trimesh.load_mesh(tmp_path / "out/photo.glb")
    # Its vertices are split at the texture's seams.
    textured_mesh.merge_vertices(merge_tex=True, merge_norm=True)
    assert textured_mesh.is_volume
    assert (tmp_path / "report.html").stat().st_size
