import base64
import http.client
import io
import json
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import numpy as np
import psutil
import pytest
import trimesh
from PIL import ExifTags, Image
from playwright.sync_api import expect, sync_playwright
from support import BIN_DIRECTORY, ROOT, find_free_port, start_process, wait_for_process

import cpg3d
from cpg3d.serving.limits import MAX_UPLOAD_BYTES

CHAIR_PATH = ROOT / "docs/chair.png"
CHAIR_UPLOAD = ("photos", ("chair.png", CHAIR_PATH.read_bytes()))
MULTIPART_HEADERS = {"Content-Type": "multipart/form-data; boundary=x"}


@contextmanager
def start_server(run, temporary_directory):
    """Yield the process of `cpg3d serve`, and a client for it."""
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    command = [BIN_DIRECTORY / "cpg3d", "serve", run, "--port", port]
    server = start_process(command, PYTHONUNBUFFERED=1, TMPDIR=temporary_directory)
    try:
        assert any(url in line for line in server.stdout)
        with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
            yield server, client
    finally:
        server.terminate()
        wait_for_process(server, expect_success=None)


@pytest.fixture(scope="module")
def client(trained, tmp_path_factory):
    with start_server(trained, tmp_path_factory.mktemp("server")) as (_, client):
        yield client


def encode_image(image, file_format):
    buffer = io.BytesIO()
    image.save(buffer, file_format)
    return buffer.getvalue()


def send_headers_only(client, content_length):
    """Return a connection whose request body has not been sent."""
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=60)
    connection.request("POST", "/v1/reconstruct", headers=MULTIPART_HEADERS | {"Content-Length": content_length})
    return connection


def test_eight_concurrent_clients_get_the_results_of_the_python_api(client, trained):
    model = cpg3d.load(trained)
    images = [Image.open(CHAIR_PATH).rotate(10 * index) for index in range(8)]

    def request_record_and_grid(image):
        files = [("photos", ("a.png", encode_image(image, "PNG"))), CHAIR_UPLOAD]
        record = client.post("/v1/reconstruct?nearest=2", files=files).json()
        grid = np.load(io.BytesIO(client.post("/v1/reconstruct?format=npy", files=files).content))
        return record, grid

    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(request_record_and_grid, images))
    for image, (record, grid) in zip(images, responses, strict=True):
        expected = model.reconstruct([image, CHAIR_PATH], together=True, nearest=2)
        assert record == {"photos": ["a.png", "chair.png"], "files": []} | expected.record()
        assert np.array_equal(grid, expected.grid)


def test_the_openapi_document_has_the_routes_and_the_record_keys(client):
    document = client.get("/openapi.json").json()
    record = client.post("/v1/reconstruct", files=[CHAIR_UPLOAD]).json()
    assert document["paths"].keys() == {"/health", "/v1/reconstruct"}
    assert document["components"]["schemas"]["Record"]["properties"].keys() == record.keys()


def test_a_mesh_response_has_its_media_type_and_the_requested_size(client):
    response = client.post("/v1/reconstruct?format=glb&size=850", files=[CHAIR_UPLOAD])
    assert response.headers["content-type"] == "model/gltf-binary"
    assert trimesh.load_mesh(io.BytesIO(response.content), "glb").extents.max() == pytest.approx(0.85)


@pytest.mark.parametrize(
    ("query", "body", "status_code", "message"),
    [
        ("", {}, 422, "photos: Field required"),
        ("", {"data": {"photos": "text"}}, 422, "photos"),
        ("", {"files": [CHAIR_UPLOAD, ("photos", ("bad.jpg", b"invalid"))]}, 400, "bad.jpg: not an image"),
        ("", {"files": [CHAIR_UPLOAD] * 33}, 422, "photos: an object takes at most 32 photos, not 33"),
        ("", {"files": [CHAIR_UPLOAD], "data": {"boxes": "[[0, 0, 1]]"}}, 400, "boxes: "),
        ("", {"files": [CHAIR_UPLOAD], "data": {"boxes": "[[900, 900, 999, 999]]"}}, 400, "chair.png: the box"),
        ("format=fbx", {"files": [CHAIR_UPLOAD]}, 422, "format: "),
        ("size=0", {"files": [CHAIR_UPLOAD]}, 422, "size must be from"),
        ("size=850&height=850", {"files": [CHAIR_UPLOAD]}, 422, "size or height, not both"),
        ("max_faces=3", {"files": [CHAIR_UPLOAD]}, 422, "max_faces must be"),
        ("candidate=0", {"files": [CHAIR_UPLOAD]}, 422, "candidate must be"),
        ("candidates=added", {"files": [CHAIR_UPLOAD]}, 422, "no added shape"),
        ("match_threshold=nan", {"files": [CHAIR_UPLOAD]}, 422, "match_threshold must be"),
        ("meshes=catalogue", {"files": [CHAIR_UPLOAD]}, 422, "meshes: "),
        ("size=nan", {"files": [CHAIR_UPLOAD]}, 422, "size: "),
        ("format=stl&size=1e40", {"files": [CHAIR_UPLOAD]}, 422, "size must be from"),
        ("format=glb&size=0.85", {"files": [CHAIR_UPLOAD]}, 422, "pass 850"),
        ("fromat=glb", {"files": [CHAIR_UPLOAD]}, 422, "fromat: "),
    ],
)
def test_the_response_to_invalid_input_names_the_cause(query, body, status_code, message, client):
    response = client.post(f"/v1/reconstruct?{query}", **body)
    assert response.status_code == status_code, response.text
    assert message in response.json()["detail"]


def test_an_upload_over_the_limit_is_rejected_with_or_without_a_content_length(client):
    assert send_headers_only(client, MAX_UPLOAD_BYTES + 1).getresponse().status == 413
    part_header = b'--x\r\nContent-Disposition: form-data; name="photos"; filename="a.png"\r\n\r\n'
    chunks = iter([part_header, *[bytes(10**6)] * 101])
    assert client.post("/v1/reconstruct", content=chunks, headers=MULTIPART_HEADERS).status_code == 413


@pytest.mark.slow
def test_the_server_listens_on_loopback_and_leaves_no_upload_after_sigterm(trained, tmp_path):
    # An upload of this size is spooled to a temporary file.
    large_upload = ("photos", ("a.tiff", encode_image(Image.open(CHAIR_PATH).resize((900, 900)), "TIFF")))
    with start_server(trained, tmp_path) as (server, client):
        connections = psutil.Process(server.pid).net_connections()
        assert [connection.laddr.ip for connection in connections if connection.status == "LISTEN"] == ["127.0.0.1"]
        assert client.post("/v1/reconstruct", files=[large_upload]).status_code == 200
        server.send_signal(signal.SIGTERM)
        assert "Traceback" not in wait_for_process(server, expect_success=None)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("requires chromium")
    with sync_playwright() as playwright:
        expect.set_options(timeout=60_000)
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--enable-unsafe-swiftshader"])


@pytest.fixture
def viewport_width():
    return 390


@pytest.fixture
def page(browser, client, viewport_width):
    """The page in Chromium. A script error or a request to another origin fails the test."""
    url = str(client.base_url)
    failures = []

    def reject_request(route):
        failures.append(route.request.url)
        route.abort()

    with browser.new_page(viewport={"width": viewport_width, "height": 700}) as page:
        page.on("pageerror", lambda error: failures.append(error.message))
        page.route(lambda target: target.startswith("http") and not target.startswith(url), reject_request)
        page.goto(url)
        page.wait_for_selector("body[data-ready]")
        yield page
    assert failures == []


def read_canvas_mask(page):
    """Return (H, W) booleans: the pixels that the mesh covers."""
    data_url = page.evaluate("document.querySelector('canvas').toDataURL()")
    image = Image.open(io.BytesIO(base64.b64decode(data_url.split(",")[1])))
    return np.asarray(image.getchannel("A")) > 0


def capture_record(page, action):
    """Call `action`, wait until the page shows the result, and return the server's record."""
    with page.expect_response("**/v1/reconstruct*") as response:
        action()
    expect(page.get_by_role("status")).to_contain_text("Drag to turn")
    return response.value.json()


def upload_chair(page, input_selector="#new-files"):
    return capture_record(page, lambda: page.locator(input_selector).set_input_files(CHAIR_PATH))


@pytest.mark.parametrize("viewport_width", [1280, 390])
def test_the_page_from_upload_to_download(viewport_width, page, trained, tmp_path):
    expected = cpg3d.load(trained).reconstruct(CHAIR_PATH)
    invalid_image = tmp_path / "<b>bad.jpg"
    invalid_image.write_text("invalid")
    # An error is shown as text, and the next result hides it.
    page.locator("#new-files").set_input_files(invalid_image)
    expect(page.get_by_role("alert")).to_contain_text("<b>bad.jpg: not an image")
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    upload_chair(page)
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.locator("canvas")).to_be_in_viewport(ratio=1)
    expect(page.locator("#nearest b").first).to_have_text(expected.nearest[0].id)

    # The mesh fits the canvas, and the page fits the viewport.
    initial_mask = read_canvas_mask(page)
    assert initial_mask.mean() > 0.03
    assert not initial_mask[[0, -1]].any()
    assert not initial_mask[:, [0, -1]].any()
    assert page.evaluate("document.documentElement.scrollWidth") <= viewport_width

    # The size applies to the download only.
    page.get_by_label("Longest side").fill("850")
    with page.expect_download() as download:
        page.get_by_role("button", name="STL").click()
    download.value.save_as(tmp_path / download.value.suggested_filename)
    assert trimesh.load_mesh(tmp_path / "chair.stl").volume == pytest.approx(expected.mesh(850).volume, rel=1e-3)
    assert np.array_equal(read_canvas_mask(page), initial_mask)

    # A drag on the canvas rotates the mesh, and one on the photo sets a box.
    canvas = page.locator("canvas")
    canvas.drag_to(canvas, target_position={"x": 40, "y": 150}, steps=3)
    assert (read_canvas_mask(page) ^ initial_mask).mean() > 0.01
    frame = page.locator(".frame")
    corners = {"source_position": {"x": 40, "y": 40}, "target_position": {"x": 290, "y": 220}}
    record = capture_record(page, lambda: frame.drag_to(frame, **corners, steps=3))
    assert record["nearest"] != expected.record()["nearest"]

    # A new object discards the earlier photos and the box.
    assert upload_chair(page, "#additional-files")["photos"] == ["chair.png"] * 2
    assert upload_chair(page)["nearest"] == expected.record()["nearest"]
    page.get_by_role("button", name="Remove").click()
    record = capture_record(page, page.get_by_role("button", name="Try an example").click)
    assert record["photos"] == ["example.png"]


def capture_boxes(page, action):
    """Call `action`, and return the `boxes` that the page sends."""
    page.evaluate("""() => {
        const sendRequest = fetch;
        window.fetch = (url, options) => {
            window.sentBoxes = options.body.get("boxes");
            return sendRequest(url, options);
        };
    }""")
    capture_record(page, action)
    return json.loads(page.evaluate("sentBoxes"))


def drop_chair(page, selector):
    transfer = page.evaluate_handle(
        """(bytes) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], "dropped.png"));
            return transfer;
        }""",
        list(CHAIR_PATH.read_bytes()),
    )
    return capture_record(page, lambda: page.dispatch_event(selector, "drop", {"dataTransfer": transfer}))


@pytest.mark.parametrize("file_format", ["HEIF", "TIFF", "WEBP", "JPEG"])
def test_a_preview_is_upright_and_has_the_size_that_boxes_refer_to(file_format, client):
    upright = Image.new("RGB", (1200, 2000), "white")
    upright.paste("black", (0, 0, 600, 1000))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    buffer = io.BytesIO()
    upright.transpose(Image.Transpose.ROTATE_90).save(buffer, file_format, exif=exif.tobytes())
    response = client.post("/preview", files={"photo": ("a", buffer.getvalue())}).json()
    assert response["size"] == [1200, 2000]
    preview = Image.open(io.BytesIO(base64.b64decode(response["jpeg"])))
    assert preview.size == (480, 800)
    is_dark = np.asarray(preview.convert("L").resize((2, 2), Image.Resampling.BOX)) < 128
    assert is_dark.tolist() == [[True, False], [False, False]]


def test_the_keyboard_turns_the_shape_and_sets_a_box_on_a_tiff(page, tmp_path):
    Image.open(CHAIR_PATH).resize((1600, 1200)).save(tmp_path / "chair.tiff")
    capture_record(page, lambda: page.locator("#new-files").set_input_files(tmp_path / "chair.tiff"))
    expect(page.get_by_alt_text("chair.tiff", exact=True)).to_have_js_property("naturalWidth", 800)

    initial_mask = read_canvas_mask(page)
    page.get_by_role("button", name="Point at the object").press("Tab")
    page.keyboard.press("ArrowLeft")
    assert (read_canvas_mask(page) ^ initial_mask).mean() > 0.005

    page.get_by_label("Longest side").fill("850")
    page.get_by_role("button", name="Point at the object").press("Enter")
    page.keyboard.press("ArrowRight")
    page.keyboard.press("Shift+ArrowDown")
    assert capture_boxes(page, lambda: page.keyboard.press("Enter")) == [[360, 240, 1320, 990]]
    # The box may select another object.
    expect(page.get_by_label("Longest side")).to_have_value("")


def test_a_dropped_photo_is_added_unless_it_is_dropped_on_new_object(page):
    upload_chair(page)
    page.get_by_label("Longest side").fill("850")
    assert drop_chair(page, "#input")["photos"] == ["chair.png", "dropped.png"]
    expect(page.get_by_label("Longest side")).to_have_value("850")
    assert drop_chair(page, "#choose")["photos"] == ["dropped.png"]
    expect(page.get_by_label("Longest side")).to_have_value("")


def test_the_page_explains_invalid_input_and_a_network_failure(page):
    alert = page.get_by_role("alert")
    page.locator("#new-files").set_input_files([CHAIR_PATH] * 33)
    expect(alert).to_contain_text("at most 32 photos")
    expect(alert).to_be_in_viewport(ratio=1)

    page.context.set_offline(True)
    page.locator("#new-files").set_input_files(CHAIR_PATH)
    expect(alert).to_have_text(re.compile("^The server did not respond[^0-9]*$"))
    page.context.set_offline(False)
    capture_record(page, page.get_by_role("button", name="Try again").click)

    for text in ("1e", "0"):
        page.get_by_label("Longest side").clear()
        page.get_by_label("Longest side").press_sequentially(text)
        page.get_by_role("button", name="GLB").click()
        expect(alert).to_contain_text("must be a number from 5 to 1,000,000")
        expect(alert).to_be_in_viewport()


def test_the_page_switches_the_shape_and_downloads_a_chosen_candidate(page, tmp_path):
    upload_chair(page)
    record = capture_record(page, page.get_by_label("Fitted catalogue shape").check)
    expect(page.locator("#summary")).to_contain_text(f"{record['fitted']['id']} from the catalogue")
    assert capture_record(page, page.get_by_label("The model's own shape").check)["shape"] == "network"

    card = page.locator("#nearest button").nth(1)
    record = capture_record(page, lambda: card.press("Enter"))
    assert record["match"] == record["nearest"][1]["id"]
    expect(card).to_have_attribute("aria-pressed", "true")
    expect(card).to_be_focused()
    expect(page.locator("canvas")).to_be_in_viewport(ratio=1)

    page.get_by_label("Longest side").fill("2000")
    page.get_by_label("or height").fill("700")
    page.get_by_label("Maximum faces").fill("400")
    with page.expect_request("**/v1/reconstruct?candidate=2&*"), page.expect_download() as download:
        page.get_by_role("button", name="OBJ", exact=True).click()
    download.value.save_as(tmp_path / "chair.obj")
    mesh = trimesh.load_mesh(tmp_path / "chair.obj")
    assert mesh.extents[1] == pytest.approx(700)
    assert len(mesh.faces) <= 400
