"""A stand-in for the Hugging Face hub on loopback, with the statuses and headers that its client reads."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http, httpx

TOKEN, READER = "token-that-writes", "token-that-reads"
_REPO = r"([^/]+/[^/]+)"


@dataclass
class Repository:
    private: bool = False
    gated: bool = False  # only TOKEN has been given access
    commits: dict = field(default_factory=dict)
    refs: dict = field(default_factory=dict)

    @property
    def files(self):
        return self.commits.get(self.refs.get("main"), {})

    def commit(self, files, *refs):
        commit = hashlib.sha1(repr([len(self.commits), sorted(files.items())]).encode()).hexdigest()
        self.commits[commit] = files
        self.refs |= dict.fromkeys(refs or ["main"], commit)
        return commit


class Refusal(Exception):
    def __init__(self, status, code=None, **headers):
        self.status, self.headers = status, headers | ({"X-Error-Code": code} if code else {})


class Hub:
    def __init__(self):
        self.repositories, self.blobs, self.received = {}, {}, []
        self.failing = None  # a status, and a pattern for the paths that get it

    def add(self, name, folder, *refs, **settings):
        repository = self.repositories.setdefault(name, Repository(**settings))
        return repository.commit({path.name: path.read_bytes() for path in folder.iterdir()}, *refs)

    def answer(self, path, token, body):
        """The content and the headers."""
        self.received.append((path, body))
        if self.failing and re.search(self.failing[1], path):
            raise Refusal(self.failing[0], **{"Retry-After": "7"})
        if token not in (None, TOKEN, READER):
            raise Refusal(401, **{"X-Error-Message": "Invalid credentials in Authorization header"})
        if found := re.fullmatch(rf"(?:/datasets)?/{_REPO}/resolve/([^/]+)/(.+)", path):
            return self._file(self._repository(found[1], token), unquote(found[2]), found[3], token)
        if found := re.fullmatch(rf"/api/models/{_REPO}(?:/revision/([^/]+))?", path):
            repository = self._repository(found[1], token)
            commit = self._commit(repository, unquote(found[2] or "main"))
            siblings = [{"rfilename": name} for name in repository.commits[commit]]
            return {"id": found[1], "sha": commit, "private": repository.private, "siblings": siblings}, {}
        if found := re.fullmatch(rf"/api/models/{_REPO}/tree/([^/]+)", path):
            files = self._repository(found[1], token).commits[found[2]]
            entries = (
                {"path": name, "size": len(one), "oid": hashlib.sha1(one).hexdigest()}
                for name, one in files.items()
            )
            return [entry | {"type": "file"} for entry in entries], {}
        if path == "/api/validate-yaml":
            return {}, {}
        if path.startswith("/blobs/"):
            self.blobs[hashlib.sha256(body).hexdigest()] = body
            return {}, {}
        if not body:
            raise Refusal(404)
        if token != TOKEN:
            raise Refusal(403 if token else 401, **{"X-Error-Message": "You may not write here"})
        return self._write(path, body), {}

    def _repository(self, name, token):
        if name not in self.repositories or (self.repositories[name].private and not token):
            raise Refusal(404, "RepoNotFound") if token else Refusal(401)
        return self.repositories[name]

    def _commit(self, repository, revision):
        if (commit := repository.refs.get(revision, revision)) not in repository.commits:
            raise Refusal(404, "RevisionNotFound")
        return commit

    def _file(self, repository, revision, name, token):
        if repository.gated and token != TOKEN:
            raise Refusal(403 if token else 401, "GatedRepo")
        headers = {"X-Repo-Commit": (commit := self._commit(repository, revision))}
        if (content := repository.commits[commit].get(name)) is None:
            raise Refusal(404, "EntryNotFound", **headers)
        return content, headers | {"ETag": f'"{hashlib.sha256(content).hexdigest()}"'}

    def _write(self, path, body):
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization'] or 'me'}/{asked['name']}"
            if name in self.repositories:
                refusal = Refusal(409)
                refusal.content = {"url": f"{self.url}/{name}"}
                raise refusal
            self.repositories[name] = Repository(private=asked.get("visibility") == "private")
            self.repositories[name].commit({".gitattributes": b"*.safetensors filter=lfs"})
            return {"url": f"{self.url}/{name}"}
        if "/preupload/" in path:
            modes = {True: "lfs", False: "regular"}
            files = [
                file | {"uploadMode": modes[file["path"].endswith(".safetensors")], "shouldIgnore": False}
                for file in json.loads(body)["files"]
            ]
            return {"files": files}
        if path.endswith("/objects/batch"):
            upload = {"actions": {"upload": {"href": f"{self.url}/blobs/new"}}}
            return {"objects": [blob | upload for blob in json.loads(body)["objects"]]}
        name = re.fullmatch(rf"/api/models/{_REPO}/commit/main", path)[1]
        files = dict(self.repositories[name].files)
        for line in map(json.loads, body.splitlines()[1:]):
            kind, value = line["key"], line["value"]
            if kind == "deletedFile":
                del files[value["path"]]
            else:
                files[value["path"]] = (
                    self.blobs[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                )
        commit = self.repositories[name].commit(files)
        return {"commitOid": commit, "commitUrl": f"{self.url}/{name}/commit/{commit}"}


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ") or None
        try:
            status, (content, headers) = 200, self.server.hub.answer(urlsplit(self.path).path, token, body)
        except Refusal as refusal:
            status, content, headers = refusal.status, getattr(refusal, "content", {}), refusal.headers
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder):
    """Point the libraries at a new hub, with an empty cache and no token. Any other address is a failure."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    hub = server.hub = Hub()
    hub.url, hub.cache = f"http://127.0.0.1:{server.server_port}", folder / "hub-cache"
    thread = threading.Thread(target=server.serve_forever, args=[0.01])

    def stop():
        server.shutdown()
        server.server_close()

    def only_here(request):
        if not str(request.url).startswith(f"{hub.url}/"):
            pytest.fail(f"A request left the mock: {request.url}")

    def client():
        hooks = {"request": [only_here, _http.hf_request_event_hook]}
        return httpx.Client(event_hooks=hooks, follow_redirects=True, trust_env=False, verify=False)

    hub.stop = stop
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(hub.cache),
            "HF_TOKEN_PATH": str(folder / "no-token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            patch.setattr(constants, name, value)
        patch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        patch.setattr("transformers.utils.hub._hf_api", None)
        patch.setattr(_http, "time", SimpleNamespace(sleep=lambda _: None))  # retries do not wait
        for name in "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN":
            patch.delenv(name, raising=False)
        huggingface_hub.set_client_factory(client)
        thread.start()
        try:
            yield hub
        finally:
            huggingface_hub.set_client_factory(_http.default_client_factory)
            stop()
            thread.join()
