"""A package index on loopback, whose wheels hold only a version and its dependencies."""

import contextlib
import functools
import hashlib
import http.server
import threading
import zipfile


class Index:
    def __init__(self, folder, url):
        self.folder, self.url = folder, url

    def publish(self, name, version, *requires, platform="any"):
        """Return the wheel's hash."""
        module = name.replace("-", "_")
        wheel = self.folder / name / f"{module}-{version}-py3-none-{platform}.whl"
        wheel.parent.mkdir(exist_ok=True)
        fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        info = f"{module}-{version}.dist-info"
        with zipfile.ZipFile(wheel, "w") as archive:
            archive.writestr(f"{module}.py", f"__version__ = {version!r}")
            archive.writestr(
                f"{info}/METADATA", "\n".join(fields + [f"Requires-Dist: {r}" for r in requires])
            )
            archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            archive.writestr(f"{info}/RECORD", "")
        hashes = {
            file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in wheel.parent.glob("*.whl")
        }
        links = (f'<a href="{file}#sha256={digest}">{file}</a>' for file, digest in hashes.items())
        (wheel.parent / "index.html").write_text("<!DOCTYPE html>" + "".join(links))
        return hashes[wheel.name]


class _Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def end_headers(self):
        self.send_header("Cache-Control", "no-store")
        super().end_headers()


@contextlib.contextmanager
def package_index(folder):
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(_Quiet, directory=folder)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield Index(folder, f"http://127.0.0.1:{server.server_port}/")
        finally:
            server.shutdown()
