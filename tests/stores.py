"""Object stores on loopback: a real MinIO behind a proxy, and mocks of GCS and the Hub. All can inject faults."""

import hashlib
import http.client
import itertools
import json
import re
import ssl
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from email.message import Message
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import s3fs
from support import find_free_port, start_process, wait_for_process, wait_until

ACCESS_KEY = "testing"
SECRET_KEY = "a-secret-of-this-test"
STALL_SECONDS = 30


@dataclass
class Request:
    method: str
    target: str
    headers: Message
    body: bytes = b""
    response_size: int = 0

    @property
    def path(self):
        return urlsplit(self.target).path

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query, keep_blank_values=True))


class Handler(BaseHTTPRequestHandler):
    """Applies the fault that the server selects for a request.

    - "silent": neither read the request's body nor respond.
    - "failed": respond with 503.
    - "lost": process the request, and close the connection without a response.
    - "cut": send half of the response's body. "cut late": send 90% of it.
    - "slow cut": send half of the response's body, over 1.2 s.
    - "slow read": read the request's body at 25 MiB/s.
    - "wrong": send the response's body reversed.
    - A (status, headers, body) tuple: send that response.
    """

    protocol_version = "HTTP/1.1"

    def handle_one_request(self):
        with suppress(OSError, http.client.HTTPException):
            if isinstance(self.connection, ssl.SSLSocket) and self.connection.selected_alpn_protocol() == "h2":
                self.server.grpc_connection_count += 1
            else:
                super().handle_one_request()
        self.close_connection = True

    def handle_request(self):
        request = Request(self.command, self.path, self.headers)
        self.server.requests.append(request)
        fault = self.server.select_fault(request)
        if fault == "silent":
            self.server.is_closing.wait(STALL_SECONDS)
            return
        request.body = self.read_body(delay=0.04 if fault == "slow read" else 0)
        if fault == "failed":
            fault = build_s3_error(503, "SlowDown")
        status, headers, body = fault if isinstance(fault, tuple) else self.server.build_response(request)
        if fault == "lost":
            return
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body), "Date": formatdate(usegmt=True)} | headers).items():
            self.send_header(name, value)
        self.send_header("Connection", "close")
        self.end_headers()
        if fault == "wrong":
            body = body[::-1]
        elif fault in ("cut", "slow cut"):
            body = body[: len(body) // 2]
        elif fault == "cut late":
            body = body[: len(body) * 9 // 10]
        request.response_size = len(body)
        if fault == "slow cut":
            for byte in body:
                time.sleep(1.2 / len(body))
                self.wfile.write(bytes([byte]))
        elif self.command != "HEAD":
            self.wfile.write(body)

    def read_body(self, delay):
        """Sleep for `delay` seconds after each MiB."""
        size = int(self.headers.get("Content-Length", 0))
        chunks = []
        for offset in range(0, size, 2**20):
            chunks.append(self.rfile.read(min(2**20, size - offset)))
            time.sleep(delay)
        return b"".join(chunks)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.is_closing = threading.Event()
        self.tls_context = None
        self.reset_requests()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def enable_tls(self, directory):
        """Serve HTTPS with a self-signed certificate, and return its path. gRPC clients are counted and dropped."""
        certificate = directory / "certificate.pem"
        key = directory / "key.pem"
        command = ["openssl", "req", "-x509", "-nodes", "-newkey", "rsa:2048", "-keyout", key, "-out", certificate]
        wait_for_process(start_process([*command, "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        context.set_alpn_protocols(["http/1.1", "h2"])
        self.tls_context = context
        self.endpoint = f"https://127.0.0.1:{self.server_port}"
        return certificate

    def get_request(self):
        connection, address = super().get_request()
        if self.tls_context:
            connection = self.tls_context.wrap_socket(connection, server_side=True)
        return connection, address

    def reset_requests(self):
        self.requests = []
        self.grpc_connection_count = 0
        self.set_faults([])

    def set_faults(self, faults, condition=lambda request: True):
        """Apply `faults` in order to the next requests that meet `condition`. None leaves a request intact."""
        self.faults = list(faults)
        self.fault_condition = condition

    def select_fault(self, request):
        if self.fault_condition(request):
            with suppress(IndexError):
                return self.faults.pop(0)
        return None

    def close(self):
        self.is_closing.set()
        self.shutdown()
        self.server_close()


def build_s3_error(status, code):
    return status, {}, f"<Error><Code>{code}</Code><Message>{code} message</Message></Error>".encode()


def build_json_response(status, content):
    return status, {"Content-Type": "application/json"}, json.dumps(content).encode()


def build_download_response(request, content, headers):
    match = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))
    if not match:
        return 200, headers, content
    start_offset = int(match[1])
    end_offset = min(int(match[2] or len(content)) + 1, len(content))
    content_range = f"bytes {start_offset}-{end_offset - 1}/{len(content)}"
    return 206, headers | {"Content-Range": content_range}, content[start_offset:end_offset]


def is_tar_download(request):
    return request.method == "GET" and request.path.endswith(".tar")


class MinioProxy(Server):
    """A proxy to MinIO. The bucket `box` can also be read without credentials, at `public_url`."""

    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        self.port = find_free_port()
        self.public_url = f"{self.endpoint}/box"

    @property
    def tar_downloads(self):
        """The path and size of each tar that was downloaded."""
        return [(request.path, request.response_size) for request in self.requests if is_tar_download(request)]

    def build_response(self, request):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            headers = {name: value for name, value in request.headers.items() if name != "Expect"}
            connection.request(request.method, request.target, request.body, headers)
            response = connection.getresponse()
            headers = {name: value for name, value in response.getheaders() if name != "Transfer-Encoding"}
            return response.status, headers, response.read()

    def read_object(self, key):
        return self.file_system.cat_file(f"box/{key}")

    def write_object(self, key, content):
        self.file_system.pipe_file(f"box/{key}", content)

    def make_bucket(self):
        self.file_system = s3fs.S3FileSystem(
            key=ACCESS_KEY, secret=SECRET_KEY, endpoint_url=f"http://127.0.0.1:{self.port}", use_listings_cache=False
        )
        self.file_system.mkdir("box")
        rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": "arn:aws:s3:::box/*"}
        policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
        self.file_system.call_s3("put_bucket_policy", Bucket="box", Policy=policy)

    def start_minio(self):
        command = ["minio", "server", self.directory, "--address", f"127.0.0.1:{self.port}", "--quiet"]
        variables = {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "HOME": self.directory}
        self.process = start_process(command, MINIO_ROOT_USER=ACCESS_KEY, MINIO_ROOT_PASSWORD=SECRET_KEY, **variables)
        wait_until(self.is_ready, timeout=60, interval=0.1)

    def is_ready(self):
        with suppress(OSError):
            server = http.client.HTTPConnection("127.0.0.1", self.port)
            server.request("GET", "/minio/health/cluster")
            return server.getresponse().status == 200
        return False

    def stop_minio(self):
        self.process.kill()
        wait_for_process(self.process, expect_success=None)


@dataclass
class GcsObject:
    content: bytes
    generation: int
    write_time: float


class GcsMock(Server):
    """The bucket `box`, through the part of the JSON API that cpg3d uses."""

    PAGE_SIZE = 2

    def __init__(self):
        super().__init__()
        self.objects = {}
        self.uploads = {}
        self.generations = itertools.count(1)
        self.lock = threading.Lock()

    def read_object(self, key):
        return self.objects[key].content

    def write_object(self, key, content):
        self.objects[key] = GcsObject(content, next(self.generations), time.time())

    def describe_object(self, key):
        return {"bucket": "box", "name": key, "size": str(len(self.read_object(key)))}

    def build_response(self, request):
        with self.lock:
            if request.path.startswith("/session/"):
                return self.append_part(request)
            if request.path == "/upload/storage/v1/b/box/o":
                return self.start_upload(request)
            if request.path == "/storage/v1/b/box/o":
                return self.list_page(request)
            key = unquote(request.path.partition("/b/box/o/")[2])
            if key not in self.objects:
                return build_json_response(404, {"error": {"message": "No such object"}})
            if request.method == "DELETE":
                del self.objects[key]
                return 204, {}, b""
            if not request.path.startswith("/download/"):
                return build_json_response(200, self.describe_object(key))
            stored = self.objects[key]
            headers = {
                "X-Goog-Generation": stored.generation,
                "Last-Modified": formatdate(stored.write_time, usegmt=True),
            }
            return build_download_response(request, stored.content, headers)

    def list_page(self, request):
        keys = sorted(key for key in self.objects if key.startswith(request.query.get("prefix", "")))
        start_index = int(request.query.get("pageToken", 0))
        end_index = start_index + self.PAGE_SIZE
        page = {"kind": "storage#objects", "items": [self.describe_object(key) for key in keys[start_index:end_index]]}
        if end_index < len(keys):
            page["nextPageToken"] = str(end_index)
        return build_json_response(200, page)

    def start_upload(self, request):
        key = request.query["name"]
        generation = self.objects[key].generation if key in self.objects else 0
        if int(request.query.get("ifGenerationMatch", generation)) != generation:
            return build_json_response(412, {"error": {"message": "Precondition Failed"}})
        if request.query["uploadType"] == "resumable":
            path = f"/session/{len(self.uploads)}"
            self.uploads[path] = (key, bytearray())
            return 200, {"Location": self.endpoint + path}, b""
        self.write_object(key, request.body)
        return build_json_response(200, self.describe_object(key))

    def append_part(self, request):
        if request.method == "DELETE":
            del self.uploads[request.path]
            return 499, {}, b""
        key, content = self.uploads[request.path]
        offset, size = map(int, re.fullmatch(r"bytes (\d+)-\d+/(\d+)", request.headers["Content-Range"]).groups())
        if offset > len(content):
            return build_json_response(400, {"error": {"message": "The offset exceeds the persisted size"}})
        content += request.body[len(content) - offset :]
        if len(content) < size:
            return 308, {"Range": f"bytes=0-{len(content) - 1}"}, b""
        self.write_object(key, bytes(content))
        return build_json_response(200, self.describe_object(key))


class HubMock(Server):
    """The repository `team/shapes`. It redirects downloads to a second server, as the Hub does to its CDN."""

    def __init__(self):
        super().__init__()
        self.commits = {}
        self.branches = {}
        self.cdn = Server()
        self.cdn.build_response = self.build_cdn_response

    def add_commit(self, files, branch="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = files
        self.branches[branch] = commit

    def build_response(self, request):
        api_match = re.fullmatch(r"/api/datasets/team/shapes(?:/revision/([^/]+))?", request.path)
        file_match = re.fullmatch(r"(?:/datasets)?/team/shapes/resolve/([^/]+)/(.+)", request.path)
        if not api_match and not file_match:
            return 401, {"X-Error-Message": "Invalid username or password."}, b""
        revision = unquote((api_match or file_match)[1] or "main")
        commit = self.branches.get(revision, revision)
        if commit not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if api_match:
            return build_json_response(200, {"id": "team/shapes", "sha": commit})
        content = self.commits[commit].get(unquote(file_match[2]))
        headers = {"X-Repo-Commit": commit}
        if content is None:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        headers["Location"] = f"{self.cdn.endpoint}/{commit}/{file_match[2]}"
        headers["X-Linked-Etag"] = hashlib.sha256(content).hexdigest()
        headers["X-Linked-Size"] = len(content)
        return 302, headers, b""

    def build_cdn_response(self, request):
        commit, _, name = request.path.removeprefix("/").partition("/")
        return build_download_response(request, self.commits[commit][unquote(name)], {"ETag": f'"{commit}"'})

    def close(self):
        self.cdn.close()
        super().close()
