"""The server process: it runs llama.cpp's server for as long as standard input is open.

It runs as a script and imports nothing from clickpen. It reads its settings as one line of JSON,
which keeps the key out of the process list, and writes its address as one line.
"""

import json
import os
import sys


def main() -> None:
    settings = json.loads(sys.stdin.readline())
    report = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # llama.cpp's own output goes to the log.

    import xllamacpp

    params = xllamacpp.CommonParams()
    params.model.path = settings["path"]
    params.hostnames = ["127.0.0.1"]
    params.port = 0
    params.api_keys = [settings["key"]]
    params.ui = False
    params.endpoint_slots = False
    params.cors_origins = "http://127.0.0.1"
    params.cors_credentials = False
    params.n_ctx = settings["context_size"]
    params.cache_ram_mib = 0
    params.prefill_assistant = True
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = settings["threads"]
    params.verbosity = 1  # errors only
    server = xllamacpp.Server(params)
    try:
        print(server.listening_address, file=report, flush=True)
        sys.stdin.read()  # This returns when the parent exits, even if it is killed.
    finally:
        os._exit(0)  # A clean shutdown would wait for the reply in progress.


if __name__ == "__main__":
    main()
