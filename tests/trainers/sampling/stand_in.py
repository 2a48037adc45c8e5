"""A small server with vLLM's routes and its traps, on loopback. test_real_vllm.py compares it with vLLM."""

import json
import socket
import threading
from contextlib import suppress
from copy import deepcopy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

DROP = "drop"  # the connection, with no answer
DEVELOPMENT = {"collective_rpc", "reset_prefix_cache", "is_sleeping", "sleep", "wake_up"}
NEWER = {"server_info", "weight_info", "update_weight_version"}


class Refusal(Exception):
    """A status and a message."""


class StandIn:
    """`before(route, body)` sees each request first. It may return a status, DROP, or a dict to answer with.

    Without `newer` it is a version that neither tells its settings nor labels its weights.
    """

    def __init__(self, path, *, processed=True, lora_rank=16, length=1024, dtype="float32", dev=True, newer=True):
        self.path, self.processed, self.lora_rank, self.length = str(path), processed, lora_rank, length
        self.dtype, self.newer, self.key = dtype, newer, None
        self.version, self.may_sleep, self.share = "0.35.0", True, None
        self.missing = (set() if dev else DEVELOPMENT | NEWER) | (set() if newer else NEWER)
        self.requests, self.before = [], lambda route, body: None
        self.lock, self.awake = threading.RLock(), threading.Event()
        self.restart()
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.stand_in, self.url = self, f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def restart(self):
        """Forget all that it was given."""
        with self.lock:
            self.model, self.label, self.adapters, self.cached = self._load(self.path), "default", {}, {}
            self.defaults, self.read_from = self.model.generation_config, self.path
            self.sleeping = set()
            self.awake.set()

    def stop(self):
        self._http.shutdown()
        self._http.server_close()
        self.awake.set()

    def bodies(self, route):
        return [body for asked, body in self.requests if asked == route]

    def answer(self, route, body):
        if route in self.missing or not hasattr(self, f"on_{route}"):
            raise Refusal(404, "Not Found")
        if route == "completions":
            self.awake.wait()
        with self.lock, torch.no_grad():
            return getattr(self, f"on_{route}")(body)

    def _load(self, path):
        is_multimodal = hasattr(AutoConfig.from_pretrained(path), "vision_config")
        auto = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
        model, found = auto.from_pretrained(path, dtype=getattr(torch, self.dtype), output_loading_info=True)
        assert not found["missing_keys"] and not found["unexpected_keys"], found
        return model

    def on_health(self, body):
        return ""

    def on_version(self, body):
        return {"version": self.version}

    def on_models(self, body):
        base = {"id": self.path, "root": self.path, "max_model_len": self.length}
        return {"data": [base, *({"id": name} for name in self.adapters)]}

    def on_server_info(self, body):
        mode = "processed_logprobs" if self.processed else "raw_logprobs"
        config = {"model_config": {"dtype": f"torch.{self.dtype}", "logprobs_mode": mode}}
        config["model_config"]["enable_sleep_mode"] = self.may_sleep
        config["cache_config"] = {"gpu_memory_utilization": self.share}
        config["lora_config"] = {"max_lora_rank": self.lora_rank} if self.lora_rank else None
        return {"vllm_config": config, "vllm_env": {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": True}}

    def on_weight_info(self, body):
        return {"weight_version": self.label}

    def on_update_weight_version(self, body):
        self.label = body["new_version"]
        return {"success": True, "new_version": self.label}

    def on_collective_rpc(self, body):
        assert body["method"] == "reload_weights" and "weights" not in self.sleeping
        self.model, self.read_from = None, body.get("kwargs", {}).get("weights_path", self.read_from)
        if not Path(self.read_from).is_dir():  # which leaves it without weights
            raise Refusal(500, "Call to collective_rpc method failed")
        self.model = self._load(self.read_from)
        return {"results": [None]}

    def on_reset_prefix_cache(self, body):
        self.cached.clear()
        return {"success": True}

    def on_load_lora_adapter(self, body):
        name, folder = body["lora_name"], Path(body["lora_path"])
        if name in self.adapters and not body.get("load_inplace"):
            raise Refusal(400, f"The lora adapter '{name}' has already been loaded.")
        if not folder.is_dir():
            raise Refusal(404, f"Loading lora {name} failed: No adapter found")
        settings = json.loads((folder / "adapter_config.json").read_text())
        if settings["r"] > self.lora_rank:
            raise Refusal(500, f"LoRA rank {settings['r']} is greater than max_lora_rank {self.lora_rank}.")
        self.adapters[name] = settings["lora_alpha"] / settings["r"], load_file(folder / "adapter_model.safetensors")
        return f"Success: LoRA adapter '{name}' added successfully."

    def on_unload_lora_adapter(self, body):
        if not self.adapters.pop(body["lora_name"], None):
            raise Refusal(404, f"The lora adapter '{body['lora_name']}' cannot be found.")
        return f"Success: LoRA adapter '{body['lora_name']}' removed successfully."

    def on_sleep(self, body):
        self.awake.clear()
        if body["level"] == "2" and "weights" not in self.sleeping:  # as on a GPU
            self.model = deepcopy(self.model)
            for weight in self.model.parameters():
                weight.zero_()
        self.sleeping = {"weights", "kv_cache"}
        return {"status": "sleeping"}

    def on_wake_up(self, body):
        tags = [body["tags"]] if "tags" in body else None
        self.sleeping -= set(tags or self.sleeping)
        if not self.sleeping:
            self.awake.set()
        return {"status": "sleeping" if self.sleeping else "awake", "tags": tags}

    def on_is_sleeping(self, body):
        return {"is_sleeping": not self.awake.is_set()}

    def on_tokenize(self, body):
        tokenizer = AutoTokenizer.from_pretrained(self.path)
        if "messages" in body and not tokenizer.chat_template:
            raise Refusal(400, "You must provide a chat template.")
        opens = body.get("add_generation_prompt", True)
        text = body.get("prompt") or tokenizer.apply_chat_template(
            body["messages"], tokenize=False, add_generation_prompt=opens
        )
        return {"tokens": tokenizer.encode(text, add_special_tokens=body["add_special_tokens"])}

    def _scored(self, prompt, count):
        """Each token comes first in its place, whether or not it is among the likeliest."""
        log_probs = self.model(torch.tensor([prompt])).logits[0].float().log_softmax(1)
        places = zip(prompt[1:], log_probs, strict=False)
        shown = [
            {n: {"logprob": row[n].item()} for n in (own, *row.topk(count).indices.tolist())} for own, row in places
        ]
        return {"choices": [{"index": 0, "prompt_logprobs": [None, *shown]}]}

    def on_completions(self, body):
        name, prompt = body["model"], body["prompt"]
        if body.get("prompt_logprobs"):
            return self._scored(prompt, body["prompt_logprobs"])
        if name != self.path and name not in self.adapters:
            raise Refusal(404, f"The model `{name}` does not exist.")
        body = body | {"max_tokens": min(body["max_tokens"], self.length - len(prompt))}  # without a word
        if body["max_tokens"] < 1:
            raise Refusal(400, "max_tokens must be at least 1.")
        if body.get("temperature", 1) > 2:
            raise Refusal(400, "temperature must be in [0, 2].")
        if self.model is None:
            raise Refusal(500, "EngineCore encountered an issue.")
        # A prompt that it has seen keeps the weights that saw it, which is a prefix cache at its worst.
        model = self.cached[name, *prompt] = self.cached.get((name, *prompt)) or self._adapted(name)
        stops = [
            *body.get("stop_token_ids", []),
            *([] if body.get("ignore_eos") else np.ravel(self.defaults.eos_token_id)),
        ]
        choices = []
        for index, (ids, log_probs) in enumerate(zip(*self._draw(model, body), strict=True)):
            end = next((at + 1 for at, token in enumerate(ids) if token in stops), len(ids))
            choice = {"index": index, "token_ids": ids[:end] if body.get("return_token_ids") else None}
            choice["finish_reason"] = "stop" if ids[end - 1] in stops else "length"
            choice["logprobs"] = None if body.get("logprobs") is None else {"token_logprobs": log_probs[:end]}
            if self.newer and body.get("return_weight_versions"):
                choice["weight_versions"] = [{"version": self.label, "start": 0, "end": end}]
            choices.append(choice)
        return {"choices": choices}

    def _adapted(self, name):
        if name == self.path:
            return self.model
        model, (scale, tensors) = deepcopy(self.model), self.adapters[name]
        for key in (key for key in tensors if key.endswith(".lora_A.weight")):
            layer = model.get_submodule(key.removeprefix("base_model.model.").removesuffix(".lora_A.weight"))
            layer.weight += scale * tensors[key.replace("lora_A", "lora_B")] @ tensors[key]
        return model

    def _draw(self, model, body):
        def setting(name, neutral):
            return next(v for v in (body.get(name), getattr(self.defaults, name), neutral) if v is not None)

        temperature, count = setting("temperature", 1.0), body.get("n", 1)
        cuts = [TopKLogitsWarper(setting("top_k", 0) or 10**9), TopPLogitsWarper(setting("top_p", 1.0))]
        randoms = [np.random.default_rng(body.get("seed", 0) + index) for index in range(count)]
        ids, log_probs = torch.tensor([body["prompt"]] * count), []
        for _ in range(body["max_tokens"]):
            raw = model(ids, use_cache=False).logits[:, -1].float()
            logits = RepetitionPenaltyLogitsProcessor(float(setting("repetition_penalty", 1.0)))(ids, raw)
            for cut in cuts if temperature else ():
                logits = cut(ids, logits / temperature if cut is cuts[0] else logits)
            noise = torch.from_numpy(np.stack([random.gumbel(size=raw.shape[1]) for random in randoms]))
            tokens = (logits + noise * (temperature > 0)).argmax(1, keepdim=True)
            log_probs.append((logits if self.processed else raw).log_softmax(1).gather(1, tokens))
            ids = torch.cat([ids, tokens], 1)
        return ids[:, len(body["prompt"]) :].tolist(), torch.cat(log_probs, 1).tolist()


class _Server(ThreadingHTTPServer):
    request_queue_size = socket.SOMAXCONN


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, route = self.server.stand_in, self.path.partition("?")[0].removeprefix("/v1").strip("/")
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        body |= parse_qsl(self.path.partition("?")[2])
        server.requests.append((route, body))
        try:
            if server.key and self.path.startswith("/v1") and self.headers["Authorization"] != f"Bearer {server.key}":
                raise Refusal(401, "Unauthorized")
            forced = server.before(route, body)
            if forced == DROP:
                return
            if isinstance(forced, int):
                raise Refusal(forced, "As the test asked.")
            status, answer = 200, server.answer(route, body) if forced is None else forced
        except Refusal as refusal:
            status, answer = refusal.args[0], {"error": {"message": refusal.args[1], "code": refusal.args[0]}}
        text = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        with suppress(ConnectionError):  # the client may have left
            self.send_response(status)
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text)

    def do_GET(self):
        self.do_POST()

    def log_message(self, *arguments):
        pass
