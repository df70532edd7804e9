"""Download and conversion, by the real hub client in real processes, from a hub on loopback."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path

import pytest

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "hidden_size": 32,
    "intermediate_size": 32,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
    "vocab_size": 3,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
TOKENIZER = {
    "pre_tokenizer": {"pretokenizers": [{"type": "Digits"}, {"type": "ByteLevel"}]},
    "added_tokens": [{"id": 0, "content": "<end>", "special": True}],
    "model": {"vocab": {"a": 1, "aa": 2}, "merges": [["a", "a"]]},
}


def tiny_model(**config):
    """Its one matrix has the number of each row all along that row."""
    import numpy as np

    rows = np.arange(32, dtype="<f2").repeat(32).tobytes()
    entry = {"dtype": "F16", "shape": [32, 32], "data_offsets": [0, len(rows)]}
    header = json.dumps({"model.layers.0.self_attn.q_proj.weight": entry}).encode()
    return {
        "config.json": json.dumps(CONFIG | config).encode(),
        "tokenizer.json": json.dumps(TOKENIZER).encode(),
        "chat_template.jinja": b"{{ messages }}",
        "model.safetensors": len(header).to_bytes(8, "little") + header + rows,
    }


class Hub(BaseHTTPRequestHandler):
    """Serves `server.files` as me/tiny. Weights stop halfway while `server.flowing` is clear."""

    def do_GET(self):
        hub = self.server
        hub.log.append((self.command, self.path))
        name = self.path.split("/", 5)[-1]
        if self.path == "/api/models/me/tiny":
            files = [{"rfilename": name} for name in hub.files]
            body = json.dumps({"id": "me/tiny", "sha": "a" * 40, "siblings": files}).encode()
        elif self.path.startswith("/me/tiny/resolve/") and name in hub.files:
            body = hub.files[name]
        else:
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()
            return
        self.send_response(200)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body[:10])
                if name == "model.safetensors":
                    hub.halfway.set()
                    hub.flowing.wait()
                self.wfile.write(body[10:])

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    if not all(map(find_spec, ["huggingface_hub", "gguf"])):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs the 'local' extra")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.log, server.home = tiny_model(), [], tmp_path
        server.halfway, server.flowing = threading.Event(), threading.Event()
        server.flowing.set()
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        yield server
        server.flowing.set()
        server.shutdown()


def start(hub, source="me/tiny"):
    program = """
import sys
from clickpen.llm.local.files import locate
from clickpen.llm.errors import ModelError
try:
    print(locate(sys.argv[1]))
except ModelError as error:
    print("error:", error)
"""
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_HOME": str(hub.home), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", program, source], env=env, **pipes)


def finish(process):
    out, err = process.communicate()
    (line,) = out.splitlines()
    return line, err


def weight_downloads(hub):
    return sum(method == "GET" and path.endswith(".safetensors") for method, path in hub.log)


def test_a_model_is_converted_once_and_then_needs_no_hub(hub):
    import gguf

    path, said = finish(start(hub))
    assert [line.split()[0] for line in said.splitlines()] == ["Downloading", "Converting"]
    (tensor,) = gguf.GGUFReader(path).tensors
    rows = gguf.dequantize(tensor.data, tensor.tensor_type)[:, 0].round().tolist()
    assert (tensor.name, rows[:8]) == ("blk.0.attn_q.weight", [0, 2, 1, 3, 4, 6, 5, 7])
    hub.log.clear()
    assert finish(start(hub)) == (path, "")
    assert hub.log == []


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("ending", ["SIGINT", "SIGKILL"])
def test_the_size_comes_first_and_an_interrupted_download_leaves_nothing_broken(hub, ending):
    hub.files["model.safetensors"] += bytes(3_000_000)
    hub.flowing.clear()
    process = start(hub)
    assert process.stderr.readline().startswith("Downloading me/tiny (3 MB)")
    assert hub.halfway.wait(60)
    process.send_signal(getattr(signal, ending))
    assert process.communicate()[0] == ""
    assert list(hub.home.rglob("*.gguf")) == []
    hub.flowing.set()
    assert Path(finish(start(hub))[0]).is_file()


def test_a_failed_conversion_leaves_no_file(hub):
    hub.files["model.safetensors"] = hub.files["model.safetensors"][:-100]
    assert "is cut short" in finish(start(hub))[0]
    assert [*hub.home.rglob("*.gguf"), *hub.home.rglob("*.partial")] == []


def test_a_second_process_waits_for_the_first(hub):
    hub.flowing.clear()
    first = start(hub)
    assert hub.halfway.wait(60)
    second = start(hub)
    assert second.stderr.readline().startswith("Waiting for another process")
    hub.flowing.set()
    assert finish(second) == (finish(first)[0], "")
    assert weight_downloads(hub) == 1


def test_a_model_that_cannot_be_converted_is_refused_before_its_weights_are_fetched(hub):
    hub.files = tiny_model(model_type="gpt2")
    assert finish(start(hub))[0].startswith("error: cannot convert me/tiny: it is a gpt2 model")
    assert weight_downloads(hub) == 0


@pytest.mark.parametrize(
    "names", [["q4.gguf"], ["big/q4-00001-of-00002.gguf", "big/q4-00002-of-00002.gguf"]]
)
def test_a_gguf_file_in_a_repository_is_downloaded_once_with_all_its_parts(hub, names):
    hub.files = {name: b"GGUF" + name.encode() for name in names}
    path, said = finish(start(hub, f"me/tiny/{names[0]}"))
    assert said.startswith("Downloading")
    assert sorted(p.read_bytes() for p in Path(path).parent.iterdir()) == [*hub.files.values()]
    hub.log.clear()
    assert finish(start(hub, f"me/tiny/{names[0]}")) == (path, "")
    assert hub.log == []


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("me/tiny", "as in local:me/tiny/q4.gguf"),
        ("me/tiny/q4.gguf", "is not a GGUF file"),
        ("me/tiny/q5.gguf", "(it has q4.gguf)"),
        ("me/other", "check the name"),
    ],
)
def test_a_wrong_name_or_file_on_the_hub_is_explained(hub, source, said):
    hub.files = {"q4.gguf": b"<html>"}
    line, _ = finish(start(hub, source))
    assert line.startswith("error: ")
    assert said in line


@pytest.mark.parametrize("source", ["me/tiny", "me/tiny/q4.gguf"])
def test_an_unreachable_hub_is_one_line(hub, source):
    hub.shutdown()
    hub.server_close()
    line, said = finish(start(hub, source))
    assert line.startswith(f"error: cannot download {source} (")
    assert said == ""
