"""moto's S3 server on loopback, which can tell a test of each download."""

import logging
import threading
from collections import Counter, namedtuple
from contextlib import contextmanager

from moto.s3.models import s3_backends
from moto.server import create_backend_app
from werkzeug.serving import make_server

Request = namedtuple("Request", "method signature")


class S3:
    def __init__(self):
        self.downloads = Counter()
        self.requests = []
        self.before_download = {}  # by key; each is called once
        self._app = create_backend_app("s3")
        self._backend = s3_backends["123456789012"]["aws"]
        self._backend.reset()  # It is one for the whole process.
        self._backend.create_bucket("bucket", "us-east-1")

    def upload(self, folder, prefix):
        for file in folder.rglob("*"):
            if file.is_file():
                key = f"{prefix}/{file.relative_to(folder).as_posix()}"
                self.put(key, file.read_bytes())
        return f"s3://bucket/{prefix}"

    def put(self, key, data):
        self._backend.put_object("bucket", key, data)

    def __call__(self, environ, respond):
        signature = environ.get("HTTP_AUTHORIZATION", "")
        self.requests.append(Request(environ["REQUEST_METHOD"], signature))
        key = environ["PATH_INFO"].removeprefix("/bucket").lstrip("/")
        if key and environ["REQUEST_METHOD"] == "GET":
            self.downloads[key] += 1
            self.before_download.pop(key, lambda: None)()
        return self._app(environ, respond)


@contextmanager
def s3_server():
    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    s3 = S3()
    server = make_server("127.0.0.1", 0, s3, threaded=True)
    s3.endpoint = f"http://127.0.0.1:{server.port}"
    thread = threading.Thread(target=server.serve_forever)
    thread.start()
    try:
        yield s3
    finally:
        server.shutdown()
        thread.join()
        server.server_close()
