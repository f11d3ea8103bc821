"""A real image registry and a private package index, both on loopback."""

import base64
import contextlib
import http.server
import io
import socket
import ssl
import subprocess
import threading
import zipfile

from pipeline.support.sandbox import wait_until


@contextlib.contextmanager
def registry(folder):
    """Yields its address."""
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    config = folder / "registry.yml"
    storage = f"storage: {{filesystem: {{rootdirectory: {folder / 'blobs'}}}}}"
    config.write_text(f"version: 0.1\nlog: {{level: error}}\n{storage}\nhttp: {{addr: '127.0.0.1:{port}'}}\n")
    with subprocess.Popen(["docker-registry", "serve", config], stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: _listens(port))
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


def _listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def private_index(folder, password):
    """Serves the package `private` over HTTPS, to a login. Yields its URL and its certificate."""
    key, certificate = folder / "index.key", folder / "index.pem"
    subject = ["-subj", "/CN=index", "-addext", "subjectAltName=IP:127.0.0.1"]
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Index) as server:
        server.login = f"Basic {base64.b64encode(f'me:{password}'.encode()).decode()}"
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"https://me:{password}@127.0.0.1:{server.server_port}/simple", certificate
        finally:
            server.shutdown()


class _Index(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        is_wheel = self.path.endswith(".whl")
        body = _wheel() if is_wheel else b'<!DOCTYPE html><a href="private-1-py3-none-any.whl">1</a>'
        self.send_response(200 if self.headers["Authorization"] == self.server.login else 401)
        self.send_header("Content-Type", "application/zip" if is_wheel else "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def _wheel():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as wheel:
        wheel.writestr("private.py", "")
        wheel.writestr("private-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: private\nVersion: 1\n")
        wheel.writestr("private-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("private-1.dist-info/RECORD", "")
    return content.getvalue()
