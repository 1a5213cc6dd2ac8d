"""Stalled uploads, disconnected clients and a full queue, on a real server with a stub model."""

import http.client
import select
import threading
from types import SimpleNamespace

import httpx
import pytest
import uvicorn
from support import wait_until

from cpg3d.errors import UserError
from cpg3d.serving import limits
from cpg3d.serving.app import create_app
from cpg3d.serving.limits import MAX_CONCURRENT_REQUESTS
from cpg3d.serving.server import open_listener

PART_HEADER = b'--x\r\nContent-Disposition: form-data; name="photos"; filename="a.png"\r\n\r\n'
BODY = PART_HEADER + b"photo\r\n--x--\r\n"


class StubModel:
    """Counts the requests that run, and rejects each with status 400 once `may_finish` is set."""

    def __init__(self):
        self.preprocessor = self
        self.predictor = SimpleNamespace(
            config=SimpleNamespace(resolution=32), record=SimpleNamespace(classes=[]), bank_items=[], can_match=False
        )
        self.request_count = 0
        self.may_finish = threading.Event()

    def reconstruct_objects(self, objects, **options):
        return []

    def reconstruct(self, photo, **options):
        raise UserError("no warm-up")

    def preprocess_image(self, file, box):
        self.request_count += 1
        self.may_finish.wait()
        raise UserError("processed")


@pytest.fixture
def model():
    return StubModel()


@pytest.fixture
def port(model):
    server = uvicorn.Server(uvicorn.Config(create_app(model), log_config=None, timeout_graceful_shutdown=1))
    with open_listener("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield listener.getsockname()[1]
        model.may_finish.set()
        server.should_exit = True
        thread.join()


@pytest.fixture
def send_request(port):
    connections = []

    def open_connection(body=BODY, content_length=None):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
        connections.append(connection)
        headers = {"Content-Type": "multipart/form-data; boundary=x", "Content-Length": content_length or len(body)}
        connection.request("POST", "/v1/reconstruct", body, headers)
        return connection

    yield open_connection
    for connection in connections:
        connection.close()


def is_overloaded(port):
    return httpx.post(f"http://127.0.0.1:{port}/v1/reconstruct", trust_env=False).status_code == 429


def test_stalled_uploads_do_not_block_other_requests(model, send_request):
    model.may_finish.set()
    for _ in range(2 * MAX_CONCURRENT_REQUESTS):
        send_request(PART_HEADER, content_length=1000)
    assert send_request().getresponse().status == 400
    assert model.request_count == 1


@pytest.mark.parametrize("received_bytes", [0, 500_000])
def test_a_stalled_upload_times_out(received_bytes, send_request, monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_TIMEOUT_SECONDS", 0.5)
    response = send_request(PART_HEADER + bytes(received_bytes), content_length=10**6).getresponse()
    assert response.status == 408
    assert response.will_close


def test_an_upload_below_the_minimum_rate_times_out(send_request, monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_TIMEOUT_SECONDS", 0.5)
    connection = send_request(PART_HEADER, content_length=len(PART_HEADER) + 200)
    while not select.select([connection.sock], [], [], 0.1)[0]:
        connection.send(b"0")
    assert connection.getresponse().status == 408


def test_incomplete_uploads_count_towards_the_buffer_limit(port, send_request, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BUFFERED_BYTES", 1000)
    connections = [send_request(PART_HEADER + bytes(600), content_length=10**6) for _ in range(2)]
    readable_sockets, _, _ = select.select([connection.sock for connection in connections], [], [], 30)
    (rejected,) = [connection for connection in connections if connection.sock in readable_sockets]
    assert rejected.getresponse().status == 429
    assert not is_overloaded(port)


def test_a_full_queue_rejects_requests_until_its_clients_disconnect(model, port, send_request):
    running_request = send_request()
    wait_until(lambda: model.request_count == 1)
    queued_requests = [send_request() for _ in range(MAX_CONCURRENT_REQUESTS - 1)]
    wait_until(lambda: is_overloaded(port))
    assert httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).status_code == 200

    for connection in queued_requests:
        connection.close()
    wait_until(lambda: not is_overloaded(port))
    model.may_finish.set()
    assert running_request.getresponse().status == 400
    assert send_request().getresponse().status == 400
    assert model.request_count == 2
