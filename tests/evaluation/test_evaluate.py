"""`cpg3d evaluate --data`."""

import csv
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from forked_process import fork_process
from support import (
    build_asymmetric_mesh,
    build_launch_command,
    run_command,
    run_shard,
    wait_for_process,
    write_r2n2,
)

from cpg3d import load
from cpg3d.config.schema import EvalConfig
from cpg3d.evaluation import evaluator, metrics
from cpg3d.evaluation.baselines import CLASS_MEAN_METHOD, MEAN_SHAPE_METHOD, ORACLE_METHOD, Baselines
from cpg3d.evaluation.metrics import compute_bootstrap_interval, extract_surface
from cpg3d.evaluation.published import find_published_results
from cpg3d.evaluation.reporting.tables import build_notes, build_tables
from cpg3d.experiments.comparison import compare_runs
from cpg3d.geometry.grids import compute_iou, pack_grids, unpack_grids
from cpg3d.runtime.distributed import DistributedContext
from cpg3d.storage.manifest import SourceRecord
from cpg3d.storage.reader import DatasetReader

OUTPUT_NAMES = {"json": "result.json", "csv": "samples.csv", "latex": "tables.tex", "report": "report.html"}
CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-sync",
    "--disable-component-update",
    "--virtual-time-budget=600000",
    "--dump-dom",
]
REPORT_PROBE_SCRIPT = """<script type="module">
while (!document.body.dataset.ready) await new Promise((resolve) => setTimeout(resolve, 50));
const canvases = [...document.querySelectorAll("canvas[data-role=truth]")];
const hasPixels = (canvas) => canvas.getContext("2d").getImageData(0, 0, 240, 240).data.some(Boolean);
const drawnCount = canvases.filter(hasPixels).length;
const imageCount = [...document.images].filter((image) => image.naturalWidth).length;
const beforeDrag = canvases[0].toDataURL();
canvases[0].dispatchEvent(new PointerEvent("pointermove", { buttons: 1, movementX: 40, bubbles: true }));
const afterDrag = canvases[0].toDataURL();
canvases[0].closest(".row").focus();
document.activeElement.dispatchEvent(new KeyboardEvent("keydown", { key: "ArrowLeft" }));
const isRotated = afterDrag !== beforeDrag && canvases[0].toDataURL() !== afterDrag;
document.title = `drawn ${drawnCount}, images ${imageCount}, rotated ${isRotated}`;
</script>"""


class Evaluation(NamedTuple):
    directory: Path
    result: dict
    rows: list[dict]


def read_csv_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def run_evaluation(run, data, output_directory, *options):
    """Run `cpg3d evaluate`, and write every output format to `output_directory`."""
    output_options = [f"--{option}={output_directory / name}" for option, name in OUTPUT_NAMES.items()]
    run_command("evaluate", run, "--data", data, *options, *output_options)
    result = json.loads((output_directory / "result.json").read_text())
    return Evaluation(output_directory, result, read_csv_rows(output_directory / "samples.csv"))


def read_target(dataset, shape_id):
    return dataset.get_grid_reader(32).read(np.array(dataset.ids.index(shape_id)))


@pytest.fixture(scope="module")
def evaluation(trained, data, tmp_path_factory):
    return run_evaluation(trained, data, tmp_path_factory.mktemp("evaluation"), "--views", 1)


def test_means_are_consistent_with_sample_scores_and_exceed_the_mean_shape_baseline(evaluation, data):
    _, result, rows = evaluation
    assert result["samples"] == len(rows) == len(DatasetReader(data).get_split_shapes("test"))
    class_means = [np.mean([float(row["iou"]) for row in rows if row["class"] == name]) for name in result["classes"]]
    assert result["iou"] == pytest.approx(np.mean([float(row["iou"]) for row in rows]), abs=1e-6)
    assert result["fscore"] == pytest.approx(np.mean([float(row["fscore"]) for row in rows]), abs=1e-6)
    assert result["iou_by_class_mean"] == pytest.approx(np.mean(class_means), abs=1e-6)
    lower_bound, upper_bound = result["iou_interval"]
    assert lower_bound < result["iou"] < upper_bound
    assert result["iou"] > result["baselines"][MEAN_SHAPE_METHOD]["iou"] + 0.03
    assert all(float(row["Oracle NN iou"]) >= float(row["top-1 retrieval iou"]) for row in rows)


def test_unbatched_view_reproduces_its_evaluated_priors_and_score(evaluation, trained, data):
    dataset = DatasetReader(data)
    predictor = load(trained / "model").predictor
    novel_rows = [row for row in evaluation.rows if row["id"] not in evaluation.result["in_bank"]]
    for row in novel_rows[::8]:
        view_indices = dataset.first_views[[dataset.ids.index(row["id"])]]
        features = predictor.encode_views(torch.from_numpy(dataset.read_images(view_indices)))
        prior_indices = predictor.retrieve_shapes(features, top_k=5).indices
        assert "; ".join(predictor.bank_ids[index] for index in prior_indices[0]) == row["priors"]
        grid = predictor.predict(features, prior_indices).occupancy[0].cpu().numpy() > 0.4
        iou = compute_iou(pack_grids(grid), read_target(dataset, row["id"]))
        assert iou == pytest.approx(float(row["iou"]), abs=1e-3)


def test_result_is_the_same_with_two_ranks(evaluation, trained, data, tmp_path):
    json_path = tmp_path / "result.json"
    arguments = ["evaluate", trained, "--data", data, "--views", 1, "--json", json_path]
    wait_for_process(fork_process([*build_launch_command("cpu"), "--module", "cpg3d", *arguments]))
    assert json.loads(json_path.read_text()) == evaluation.result


def test_bank_duplicates_in_another_dataset_are_reported_and_names_are_escaped(trained, data, tmp_path):
    source = DatasetReader(data)
    category = "=1+1 <img src=x> $\\frac{ [red]"
    grids = unpack_grids(source.get_grid_reader(32).read(np.arange(6)))
    novel_ids = [f"new{index}" for index in range(4)]
    write_r2n2(tmp_path, "x", source.ids[0], ~grids[0])
    write_r2n2(tmp_path, "x", "@copy", grids[1][..., ::-1])
    for index, shape_id in enumerate(novel_ids):
        write_r2n2(tmp_path, "x", shape_id, ~grids[index + 2], views=index + 1)
    split = [{"taxonomy_id": "x", "taxonomy_name": category, "test": [source.ids[0], "@copy", *novel_ids]}]
    (tmp_path / "split.json").write_text(json.dumps(split))
    run_shard("r2n2", tmp_path, "--split", tmp_path / "split.json", "--out", tmp_path / "out")

    _, result, rows = run_evaluation(trained, tmp_path / "out", tmp_path)

    assert result["in_bank"].keys() == {source.ids[0], "@copy"}
    assert source.ids[1] in result["in_bank"]["@copy"]
    assert result["trained_on"].keys() == result["in_bank"].keys()
    for row in rows:
        duplicate_ids = result["in_bank"].get(row["id"].lstrip("'"), [])
        assert set(row["priors"].split("; ")).isdisjoint(duplicate_ids)
    novel_iou = np.mean([float(row["iou"]) for row in rows if row["id"] in novel_ids])
    assert result["samples"] == 14
    assert result["not_in_bank"]["samples"] == 10
    assert result["not_in_bank"]["iou"] == pytest.approx(novel_iou, abs=1e-6)

    report = (tmp_path / "report.html").read_text()
    assert f"Without them: IoU {novel_iou:.3f}" in report
    assert "<img src=x>" not in report
    assert rows[0]["class"] == f"'{category}"
    assert rows[0]["id"] == "'@copy"
    assert r"\$\textbackslash{}frac\{" in (tmp_path / "tables.tex").read_text()


def test_mesh_that_only_shares_its_name_with_a_bank_shape_is_not_a_duplicate(trained, data, tmp_path):
    shape_id = DatasetReader(data).ids[0]
    (tmp_path / "in/test").mkdir(parents=True)
    build_asymmetric_mesh().export(tmp_path / f"in/test/{shape_id}.stl")
    (tmp_path / "split.json").write_text(json.dumps([{"taxonomy_id": "test", "test": [shape_id]}]))
    run_shard("meshes", tmp_path / "in", "--split", tmp_path / "split.json", "--out", tmp_path / "out", "--views", 1)
    run_command("evaluate", trained, "--data", tmp_path / "out", "--json", tmp_path / "result.json")
    assert json.loads((tmp_path / "result.json").read_text())["in_bank"] == {}


def test_each_target_is_meshed_once_and_workers_are_limited_to_the_cpus_per_rank(trained, data, monkeypatch):
    meshed_grids = []
    worker_counts = []

    def extract_and_record_surface(grid):
        meshed_grids.append(grid.tobytes())
        return extract_surface(grid)

    def map_and_record_workers(function, items, worker_count, *_):
        worker_counts.append(worker_count)
        return map(function, items)

    monkeypatch.setattr(metrics, "extract_surface", extract_and_record_surface)
    monkeypatch.setattr(evaluator, "map_in_processes", map_and_record_workers)
    monkeypatch.setattr(evaluator, "SAMPLES_PER_WORKER", 1)
    monkeypatch.setattr("cpg3d.runtime.processes.get_cpu_count", lambda: 32)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    evaluator.prepare_grid.cache_clear()

    samples = evaluator.Evaluator(trained, data, EvalConfig(classes=("chair",)), DistributedContext()).run()

    assert worker_counts == [4]
    for sample in samples:
        assert meshed_grids.count(evaluator.decompress_grid(sample.target).tobytes()) == 1


@pytest.mark.parametrize(("method", "expected_iou"), [(ORACLE_METHOD, 0.481), (MEAN_SHAPE_METHOD, 0.186)])
def test_baseline_reproduces_its_reference_score_on_furniture(method, expected_iou, furniture):
    dataset = DatasetReader(furniture)
    baselines = Baselines.from_train_split(dataset)
    shapes = dataset.get_split_shapes("test")
    predictions = np.stack([baselines.predict(shape)[method] for shape in shapes])
    ious = compute_iou(predictions, dataset.get_grid_reader(32).read(shapes))
    assert np.mean(ious) == pytest.approx(expected_iou, abs=5e-4)


def test_each_class_mean_has_the_threshold_that_is_best_on_its_val_shapes(data):
    dataset = DatasetReader(data)
    baselines = Baselines.from_train_split(dataset)
    grids = dataset.get_grid_reader(32).read(np.arange(len(dataset.ids)))
    for label in range(len(dataset.manifest.classes)):
        is_in_class = dataset.labels == label
        occupancy = unpack_grids(grids[is_in_class & (dataset.splits == "train")]).mean(axis=0)
        val_grids = grids[is_in_class & (dataset.splits == "val")]
        ious = [compute_iou(pack_grids(occupancy > step / 20), val_grids).mean() for step in range(1, 20)]
        class_mean = baselines.predict(np.flatnonzero(is_in_class)[-1])[CLASS_MEAN_METHOD]
        assert compute_iou(class_mean, val_grids).mean() == max(ious)


def test_each_source_is_reported_and_views_of_voxels_are_marked_as_not_comparable(trained, data, tmp_path, monkeypatch):
    class TwoSourceReader(DatasetReader):
        def __init__(self, root):
            super().__init__(root)
            self.sources = [*self.sources, SourceRecord(name="grids", kind="voxels", split="")]
            self.shape_sources = np.arange(len(self.ids)) % 2

    monkeypatch.setattr(evaluator, "DatasetReader", TwoSourceReader)
    outputs = ["--json", tmp_path / "result.json", "--csv", tmp_path / "rows.csv", "--latex", tmp_path / "tables.tex"]
    run_command("evaluate", trained, "--data", data, "--views", 1, "--no-baselines", *outputs)
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["sources"].keys() == {"grids", "synthetic"}
    for name, scores in result["sources"].items():
        ious = [float(row["iou"]) for row in read_csv_rows(tmp_path / "rows.csv") if row["source"] == name]
        assert scores["iou"] == pytest.approx(np.mean(ious), abs=1e-6)
    tables = (tmp_path / "tables.tex").read_text()
    assert "source & samples" in tables
    assert "The views of grids were rendered from voxel grids, so these scores are not comparable" in tables

    tables, _ = compare_runs([trained], data, EvalConfig(views=1, baselines=False))
    assert tables[-1].rows == [[str(trained), *(f"{scores['iou']:.3f}" for scores in result["sources"].values())]]


def test_bootstrap_resamples_shapes_not_views():
    values = np.random.default_rng(0).normal(size=400)
    low, high = compute_bootstrap_interval(values[None], np.arange(400))
    assert high - low == pytest.approx(2 * 1.96 * values.std() / 20, rel=0.1)
    assert compute_bootstrap_interval(values.repeat(4)[None], np.arange(400).repeat(4)) == pytest.approx([low, high])


def test_published_results_are_shown_only_for_the_full_shapenet_test_split(real, evaluation):
    split = json.loads((real / "samples/splits/ShapeNet.json").read_text())
    ids = [shape_id for entry in split for shape_id in entry["test"]]
    dataset = SimpleNamespace(ids=ids, view_shapes=np.arange(8770), manifest=SimpleNamespace(source="r2n2"))
    published = find_published_results(dataset, np.arange(8770), 32)
    result = evaluation.result | {"published": published._asdict()}
    assert ["CPG3D (published)", "0.743", "", "", "0.524", "", "", "", ""] in build_tables(result)[-1].rows
    assert "is another baseline" in build_notes(result)[-1]
    assert find_published_results(dataset, np.arange(8769), 32) is None
    assert evaluation.result["published"] is None
    dataset.manifest.source = "voxels"
    assert find_published_results(dataset, np.arange(8770), 32) is None


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_report_renders_and_rotates_shapes_offline(evaluation, tmp_path):
    html = (evaluation.directory / "report.html").read_text()
    assert not re.search(r"""(src|href)=["'](?!data:)""", html)
    page_path = tmp_path / "page.html"
    page_path.write_text(html + REPORT_PROBE_SCRIPT)
    command = ["chromium", *CHROMIUM_FLAGS, f"--user-data-dir={tmp_path / 'profile'}"]
    if os.geteuid() == 0:
        command.append("--no-sandbox")
    dom = subprocess.run([*command, page_path.as_uri()], capture_output=True, text=True, timeout=120, check=True).stdout
    assert re.search("<title>(.*)</title>", dom)[1] == "drawn 12, images 14, rotated true"


def test_saved_predictions_are_the_scored_grids_and_never_overwrite_other_files(trained, data, tmp_path):
    options = ["--classes", "cabinet", "--no-baselines", "--save-predictions", tmp_path / "grids"]
    for _ in range(2):
        run_command("evaluate", trained, "--data", data, *options, "--csv", tmp_path / "samples.csv")
    dataset = DatasetReader(data)
    rows = read_csv_rows(tmp_path / "samples.csv")
    assert len(list(tmp_path.glob("grids/*/*.npy"))) == len(rows)
    for row in rows:
        path = tmp_path / "grids" / row["id"] / f"{row['view']}.npy"
        iou = compute_iou(pack_grids(np.load(path)), read_target(dataset, row["id"]))
        assert iou == pytest.approx(float(row["iou"]), abs=1e-6)

    np.save(path, np.ones(3))
    with pytest.raises(SystemExit, match="is not an unmodified result of cpg3d"):
        run_command("evaluate", trained, "--data", data, *options)
    assert np.load(path).shape == (3,)
