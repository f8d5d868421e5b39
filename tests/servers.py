"""Servers on loopback: S3, a Hub that serves dataset folders, and plain HTTP."""

import hashlib
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import flask
from werkzeug.serving import make_server


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def s3_server(**environment):
    """Moto's, in a process of its own. Yields its address."""
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | environment, **quiet) as server:
        try:
            for _ in range(600):
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@contextmanager
def serving(app):
    """Yields the address, and a list that collects the path of every GET."""
    fetched = []

    @app.before_request
    def note():
        if flask.request.method == "GET":
            fetched.append(flask.request.path)

    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}", fetched
    finally:
        server.shutdown()
        server.server_close()


def hub(root):
    """Each folder `root/OWNER/NAME` is a dataset, whose commit changes with its files."""
    app = flask.Flask("hub")

    def missing(code):
        flask.abort(flask.Response("{}", 404, {"X-Error-Code": code}))

    def folder(owner, name):
        return root / owner / name if (root / owner / name).is_dir() else missing("RepoNotFound")

    def files(base):
        return sorted(path for path in base.rglob("*") if path.is_file())

    def commit(base):
        return hashlib.sha1(b"".join(path.read_bytes() for path in files(base))).hexdigest()

    def entry(base, path):
        kind, size = ("file", path.stat().st_size) if path.is_file() else ("directory", 0)
        return {"type": kind, "path": str(path.relative_to(base)), "size": size, "oid": "0" * 40}

    @app.get("/api/datasets/<owner>/<name>")
    @app.get("/api/datasets/<owner>/<name>/revision/<revision>")
    def info(owner, name, revision=None):
        base = folder(owner, name)
        siblings = [{"rfilename": str(path.relative_to(base))} for path in files(base)]
        return {"id": f"{owner}/{name}", "sha": commit(base), "siblings": siblings}

    @app.get("/api/datasets/<owner>/<name>/tree/<revision>")
    @app.get("/api/datasets/<owner>/<name>/tree/<revision>/<path:inner>")
    def tree(owner, name, revision, inner=""):
        base = folder(owner, name)
        if not (base / inner).is_dir():
            missing("EntryNotFound")
        pattern = "**/*" if flask.request.args.get("recursive", "").lower() == "true" else "*"
        return [entry(base, path) for path in sorted((base / inner).glob(pattern))]

    @app.post("/api/datasets/<owner>/<name>/paths-info/<revision>")
    def paths_info(owner, name, revision):
        base, names = folder(owner, name), flask.request.form.getlist("paths")
        return [entry(base, base / each) for each in names if (base / each).exists()]

    @app.get("/datasets/<owner>/<name>/resolve/<revision>/<path:inner>")
    def resolve(owner, name, revision, inner):
        base = folder(owner, name)
        if not (base / inner).is_file():
            missing("EntryNotFound")
        etag = hashlib.sha1((base / inner).read_bytes()).hexdigest()
        response = flask.send_file(base / inner, "application/octet-stream", etag=etag)
        response.headers["X-Repo-Commit"] = commit(base)
        return response

    return app
