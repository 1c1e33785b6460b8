"""A fake W&B server on loopback, with the parts of the protocol that the client needs."""

import collections
import contextlib
import dataclasses
import gzip
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclasses.dataclass
class StoredRun:
    group: str | None = None
    history_by_offset: dict = dataclasses.field(default_factory=dict)
    exit_code: int | None = None

    def get_history(self, key):
        return [row[key] for _, row in sorted(self.history_by_offset.items()) if key in row]


class FakeWandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = collections.defaultdict(StoredRun)
        self.uploads = {}  # the content by URL path
        self.artifacts = []  # the input of each CreateArtifact
        self.committed_artifact_count = 0
        self.is_down = False
        self.dropped_request_count = 0

    def resolve_graphql(self, operation, variables):
        project = {"name": "adactflow", "entity": {"name": "team"}}
        match operation:
            case "Viewer" | "GetViewer":
                return {"viewer": {"id": "1", "entity": "team", "username": "user", "flags": "{}"}}
            case "UpsertBucket":
                name = variables.get("name") or variables["id"]
                self.runs[name].group = variables.get("groupName") or self.runs[name].group
                bucket = {"id": name, "name": name, "displayName": name, "project": project}
                return {"upsertBucket": {"bucket": bucket, "inserted": True}}
            case "RunResumeStatus":
                return {"model": {**project, "bucket": self._get_resume_status(variables["name"])}}
            case "CreateRunFiles":
                files = [
                    {"name": n, "uploadUrl": f"{self.url}/files/{n}"} for n in variables["files"]
                ]
                return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
            case "CreateArtifact":
                self.artifacts.append(variables["input"])
                artifact = {"id": "1", "state": "PENDING", "artifactSequence": {}}
                return {"createArtifact": {"artifact": artifact}}
            case "CreateArtifactManifest":
                file = {"uploadUrl": f"{self.url}/manifest", "uploadHeaders": []}
                return {"createArtifactManifest": {"artifactManifest": {"id": "1", "file": file}}}
            case "CreateArtifactFiles":
                nodes = (
                    {"uploadUrl": f"{self.url}/artifact/{file['name']}", "artifact": {"id": "1"}}
                    for file in variables["input"]["artifactFiles"]
                )
                return {"createArtifactFiles": {"files": {"edges": [{"node": n} for n in nodes]}}}
            case "CommitArtifact":
                self.committed_artifact_count += 1
                return {"commitArtifact": {"artifact": {"id": "1"}}}
            case "ArtifactType":
                return {"project": {"artifact": None}}
        return {}

    def _get_resume_status(self, name):
        if name not in self.runs:
            return None
        history = self.runs[name].history_by_offset
        return {
            "id": name,
            "name": name,
            "config": "{}",
            "summaryMetrics": "{}",
            "historyLineCount": len(history),
            "eventsLineCount": 0,
            "logLineCount": 0,
            "historyTail": json.dumps([json.dumps(history[max(history)])] if history else []),
            "eventsTail": "[]",
            "wandbConfig": '{"t": 1}',
        }

    def write_file_stream(self, name, message):
        """Write history rows at the client's offset, replacing any existing rows."""
        run = self.runs[name]
        if chunk := message.get("files", {}).get("wandb-history.jsonl"):
            run.history_by_offset.update(
                enumerate(map(json.loads, chunk["content"]), chunk["offset"])
            )
        if message.get("complete"):
            run.exit_code = message["exitcode"]


class RequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if server.is_down:
            server.dropped_request_count += 1
            return  # with no response, which drops the connection
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        reply = {}
        if self.command == "PUT":
            server.uploads[self.path] = body
        elif self.path.endswith("/file_stream"):
            server.write_file_stream(self.path.split("/")[-2], json.loads(body))
        elif self.path == "/graphql":
            request = json.loads(body)
            operation = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])[1]
            reply = {"data": server.resolve_graphql(operation, request.get("variables"))}
        content = json.dumps(reply).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_PUT = do_POST

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def start_server():
    with FakeWandbServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
