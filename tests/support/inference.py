"""A real inference server of three processes, on a tiny model, and a client that follows it."""

import json
import threading
import time
import urllib.request

import gguf
import numpy as np

from nvl.client import Client
from tests.support import servers

_WIDTH, _HIDDEN, _LAYERS, _HEADS = 64, 128, 2, 4
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
#: Rank 0 serves, and each of the two other ranks holds a part of the model. In a simulated
#: cluster all share one address, so a worker's port follows from the generation's own.
_SERVE = """
worker() { echo $((MASTER_PORT + 1000 * $1)); }
[ "$NODE_RANK" = 0 ] || exec "$WORKER" --host 127.0.0.1 --port "$(worker "$NODE_RANK")" --threads 1
for rank in 1 2; do
  listening=":$(printf %04X "$(worker $rank)") 00000000:0000 0A"
  until grep -q "$listening" /proc/net/tcp; do sleep 0.1; done
done
exec "$SERVER" --model "$MODEL" --alias "$1" --host 127.0.0.1 --port "$NVL_SERVICE_PORT" \\
  --rpc "127.0.0.1:$(worker 1),127.0.0.1:$(worker 2)" --n-gpu-layers 99 \\
  --threads 1 --ctx-size 256 --poll 0
"""


def write_model(path):
    """Its weights are random."""
    chance, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "llama")
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [f"\u2581w{number}" for number in range(61)]
    writer.add_context_length(256)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_HIDDEN)
    writer.add_block_count(_LAYERS)
    writer.add_head_count(_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * 61)
    shapes = {
        "token_embd": (len(tokens), _WIDTH),
        "output": (len(tokens), _WIDTH),
        "output_norm": (_WIDTH,),
    }
    for layer in range(_LAYERS):
        own = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (_WIDTH, _WIDTH))
        own |= dict.fromkeys(("attn_norm", "ffn_norm"), (_WIDTH,))
        own |= {
            "ffn_gate": (_HIDDEN, _WIDTH),
            "ffn_up": (_HIDDEN, _WIDTH),
            "ffn_down": (_WIDTH, _HIDDEN),
        }
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in own.items()}
    for name, shape in shapes.items():
        weights = chance.normal(0, 0.1, shape).astype(np.float32)
        if name == "output":
            # It then says only whole words, and no stray bytes that are not text.
            weights[:-61] = 0
        writer.add_tensor(f"{name}.weight", weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def flags(folder):
    """For `service submit`."""
    programs = {
        "SERVER": servers.binary("llama-server"),
        "WORKER": servers.binary("ggml-rpc-server"),
    }
    write_model(model := folder / "tiny.gguf")
    return [f"--env={name}={value}" for name, value in (programs | {"MODEL": model}).items()]


def command(alias):
    return "sh", "-c", _SERVE, "serve", alias


class Caller:
    """Asks each ready replica in turn, and never tries a request again."""

    def __init__(self, config, service):
        #: Each has when it was sent, its endpoint, and the model's alias or None if it was lost.
        self.requests = []
        self.endpoints, self._is_over = [], threading.Event()
        self._threads = [
            threading.Thread(target=self._follow, args=(config, service), daemon=True),
            threading.Thread(target=self._ask),
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._is_over.set()
        self._threads[1].join()

    def _follow(self, config, service):
        with Client(config) as client:
            for self.endpoints in client.endpoints(service):
                pass

    def _ask(self):
        body = json.dumps({"prompt": [1, 300], "n_predict": 8, "temperature": 0}).encode()
        while not self._is_over.wait(0.05):
            if endpoints := self.endpoints:
                sent_at, endpoint = time.time(), endpoints[len(self.requests) % len(endpoints)]
                try:
                    with _DIRECT.open(f"http://{endpoint}/completion", body, timeout=60) as answer:
                        said = json.load(answer)
                    alias = said["model"] if said["tokens_predicted"] == 8 else None
                except OSError:
                    alias = None
                self.requests.append((sent_at, endpoint, alias))
