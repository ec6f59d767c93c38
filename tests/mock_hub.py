"""A hub that answers the hub client's requests from folders, without a socket."""

import contextlib
import hashlib
import re
import sys
import types

import huggingface_hub
from huggingface_hub import constants, utils


class MockHub:
    def __init__(self, http):
        self._http = http
        self._commits, self._names = {}, {}
        self.failures = {}
        """A file's name, or "*", and the status with which it is answered; None for no answer."""
        self.is_mirror = False
        """Whether a missing file gets a plain 404, of which the client's cache keeps no note."""

    def push(self, name, folder, tag=None):
        """Makes the folder's files the main branch, and returns the commit."""
        commit = hashlib.sha1(f"{name} {len(self._commits)}".encode()).hexdigest()
        self._commits[commit] = {
            x.relative_to(folder).as_posix(): x.read_bytes() for x in folder.rglob("*.*")
        }
        self._names.setdefault(name, {}).update(dict.fromkeys(["main", tag, commit], commit))
        return commit

    def answer(self, request):
        asked = re.fullmatch(r"/(.+)/resolve/([^/]+)/(.+)", request.url.path)
        name, revision, filename = asked.groups() if asked else (None, None, None)
        status = self.failures.get(filename, self.failures.get("*", 200))
        if status is None:
            raise self._http.ConnectError("no route to the hub", request=request)
        if status != 200 or not asked:
            return self._http.Response(404 if status == 200 else status)
        if name not in self._names:
            return self._http.Response(401, headers={"X-Error-Code": "RepoNotFound"})
        if not (commit := self._names[name].get(revision)):
            return self._http.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        headers = {"X-Repo-Commit": commit}
        if (content := self._commits[commit].get(filename)) is None:
            headers = {} if self.is_mirror else headers | {"X-Error-Code": "EntryNotFound"}
            return self._http.Response(404, headers=headers)
        headers |= {"ETag": hashlib.sha1(content).hexdigest(), "Content-Length": str(len(content))}
        body = content if request.method == "GET" else b""
        return self._http.Response(200, headers=headers, content=body)


@contextlib.contextmanager
def mock_hub(monkeypatch, cache):
    client = type(huggingface_hub.get_session())
    http = sys.modules[client.__module__.partition(".")[0]]
    hub = MockHub(http)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    no_waiting = types.SimpleNamespace(**vars(utils._http.time) | {"sleep": lambda seconds: None})
    monkeypatch.setattr(utils._http, "time", no_waiting)
    hooks = huggingface_hub.get_session().event_hooks
    transport = http.MockTransport(hub.answer)
    huggingface_hub.set_client_factory(lambda: client(transport=transport, event_hooks=hooks))
    try:
        yield hub
    finally:
        huggingface_hub.set_client_factory(utils._http.default_client_factory)
