"""Worker processes end with their parent, and commands end without messages from libraries."""

import sys
import warnings
from contextlib import suppress
from importlib.util import find_spec

import numpy as np
import psutil
import pytest
from support import build_asymmetric_mesh, start_process, wait_for_process, wait_until

from cpg3d.geometry.surface import extract_surface
from cpg3d.runtime.files import lock_dataset_file

LOCK_HOLDER_SCRIPT = """import ctypes, os, sys
from pathlib import Path
from cpg3d.runtime.files import lock_dataset_file

def block_with_gil(*_):
    os.write(1, b"%d\\n" % os.getpid())
    ctypes.PyDLL(None).sleep(100)

path = Path(sys.argv[1])
with lock_dataset_file(path, exclusive=True):
    {call}
"""
POOL_CALLS = {
    "assimp": "import assimp_py; assimp_py.import_file = block_with_gil; "
    "from cpg3d.formats.meshes import assimp, files; assimp.read_parts(files.MeshFiles(path, path.parent))",
    "map_in_processes": "from cpg3d.runtime.processes import map_in_processes; "
    "list(map_in_processes(block_with_gil, [1, 2], 2, 'test'))",
}


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    return True


@pytest.mark.parametrize(("pool_name", "worker_count"), [("assimp", 1), ("map_in_processes", 2)])
def test_a_killed_parent_leaves_no_worker_to_hold_its_lock(pool_name, worker_count, tmp_path):
    path = tmp_path / "mesh.stl"
    build_asymmetric_mesh().export(path)
    script = LOCK_HOLDER_SCRIPT.format(call=POOL_CALLS[pool_name])
    with start_process([sys.executable, "-c", script, path], TMPDIR=tmp_path) as process:
        workers = [psutil.Process(int(process.stdout.readline())) for _ in range(worker_count)]
        process.kill()
    try:
        wait_until(lambda: all(map(has_exited, workers)), timeout=5)
        with lock_dataset_file(path, exclusive=True):
            assert process.returncode == -9
    finally:
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.kill()


@pytest.mark.skipif(not find_spec("triton"), reason="needs triton")
def test_frozen_extension_modules_report_no_leaks_at_exit():
    script = """import atexit, sys
from cpg3d.runtime.processes import import_and_freeze
atexit.register(lambda: print("exit hook", file=sys.stderr))
import_and_freeze("triton")
sys.exit("error: message")
"""
    output = wait_for_process(start_process([sys.executable, "-c", script]), expect_success=False)
    assert output == "error: message\nexit hook\n"


def test_marching_cubes_gives_no_warning():
    with warnings.catch_warnings(record=True, action="always") as caught:
        mesh = extract_surface(np.ones((2, 2, 2)), 0.5)
    assert len(mesh.faces) > 0
    assert caught == []
