"""Checkpoints, variants and LoRAs in a folder, on a stand-in Hub, or in its cache."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pkgutil import resolve_name
from threading import Thread
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from peft import LoraConfig, get_peft_model_state_dict

import tiny_pipelines
from bench_backends import ConfigError
from bench_backends.core.config.validation import options_in
from bench_backends.core.planning.configured import configure
from bench_backends.core.registry import Registry
from bench_backends.toolkit.pipelines.model_files import find_lora, read_model_index
from bench_backends.workloads.hub import check
from bench_backends.workloads.options import HubOptions

COMMIT = "1" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `folder` as owner/name on localhost, or answers everything with `status`."""
    state = SimpleNamespace(folder=tmp_path / "repository", status=None)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, status, body = self.path.partition("?")[0], 200, b""
            files = {
                str(file.relative_to(state.folder)): file.read_bytes()
                for file in state.folder.rglob("*")
                if file.is_file()
            }
            if state.status:
                status = state.status
            elif "/tree/" in path:
                entries = [
                    {"type": "file", "path": k, "size": len(v), "oid": hashlib.sha1(v).hexdigest()}
                    for k, v in files.items()
                ]
                body = json.dumps(entries).encode()
            elif path.startswith("/api/"):
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps(
                    {"id": "owner/name", "sha": COMMIT, "siblings": siblings}
                ).encode()
            elif (name := path.split("/", 5)[-1]) in files:
                body = files[name]
            else:
                status = 404
            self.send_response(status)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            if status == 404:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
    monkeypatch.setattr("time.sleep", lambda _: None)  # between the library's retries
    state.go_offline = lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    read_model_index.cache_clear()
    yield state
    read_model_index.cache_clear()
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("name", ["mix.safetensors", "models/mix.ckpt", "./models/mix.gguf"])
def test_single_file_checkpoint_is_named_as_one(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    (tmp_path / name).touch()
    message = r"single-file checkpoint.*from_single_file"
    for source in (name, str((tmp_path / name).parent)):
        with pytest.raises(ConfigError, match=message):
            check(HubOptions(**Registry().workload(source).fixed))
    with pytest.raises(ConfigError, match=message):
        configure(Registry().workload("sdxl"), options_in({"weights": name}, ()), ())


def test_only_variant_of_a_folder_is_loaded(build, tmp_path):
    pipeline = tiny_pipelines.img2img()
    pipeline.save_pretrained(tmp_path, variant="fp16")
    workload = build(str(tmp_path))
    assert "variant fp16" in workload.describe()["summary"]
    assert torch.equal(workload.pipeline.unet.conv_in.weight, pipeline.unet.conv_in.weight)
    pipeline.save_pretrained(tmp_path, variant="ema")
    with pytest.raises(ConfigError, match=r"set workload.variant. It has: ema, fp16"):
        check(HubOptions(source=str(tmp_path)))
    with pytest.raises(ConfigError, match="no complete variant 'bf16'"):
        check(HubOptions(source=str(tmp_path), variant="bf16"))
    pipeline.save_pretrained(tmp_path)
    assert "variant" not in build(str(tmp_path)).describe()["summary"]


def test_only_variant_is_loaded_for_a_named_model_and_a_transformers_model(build, tmp_path):
    original = build("sdxl-tiny", text_encoders=False, seed=5)
    original.pipeline.save_pretrained(tmp_path / "sdxl", variant="fp16", max_shard_size="100KB")
    loaded = build("sdxl-tiny", text_encoders=False, weights=str(tmp_path / "sdxl"))
    assert loaded.describe()["fingerprint"] == original.describe()["fingerprint"]
    encoder = tiny_pipelines.clip()
    encoder.save_pretrained(tmp_path / "clip", variant="fp16")
    model = build(str(tmp_path / "clip")).pipeline.model
    assert all(map(torch.equal, model.parameters(), encoder.parameters()))


def test_weights_of_another_model_are_refused(tmp_path):
    tiny_pipelines.wan().save_pretrained(tmp_path)
    spec = Registry().workload("wan-tiny")
    with pytest.raises(ConfigError, match="has no transformer_2, which wan-tiny needs"):
        resolve_name(spec.check)(spec.options(**spec.defaults, weights=str(tmp_path)))


def test_one_of_several_loras_must_be_named(build, hub):
    pipeline = build("flux-tiny").pipeline
    pipeline.transformer.add_adapter(LoraConfig(r=2, target_modules=["to_q"]))
    for name, value in (("ink", 1.0), ("oil", 2.0)):
        layers = get_peft_model_state_dict(pipeline.transformer)
        layers = {key: torch.full_like(weight, value) for key, weight in layers.items()}
        pipeline.save_lora_weights(hub.folder, layers, weight_name=f"{name}.safetensors")

    def loaded(lora):
        layer = build("flux-tiny", lora=lora).pipeline.transformer.transformer_blocks[0].attn.to_q
        return next(layer.lora_A.parameters()).mean().item()

    for place in (str(hub.folder), "owner/name"):
        with pytest.raises(ConfigError, match=r"several LoRAs: ink.safetensors, oil.safetensors"):
            find_lora(place)
        assert loaded(f"{place}/oil.safetensors") == 2
    hub.go_offline()
    assert loaded("owner/name/oil.safetensors") == loaded("owner/name") == 2
    with pytest.raises(ConfigError, match="HF_HUB_OFFLINE"):
        find_lora("owner/name/ink.safetensors")
    (hub.folder / "oil.safetensors").unlink()
    assert loaded(str(hub.folder)) == 1


def test_offline_mode_runs_what_is_downloaded_and_names_what_is_not(build, hub):
    tiny_pipelines.img2img().save_pretrained(hub.folder, variant="fp16")
    online = build("owner/name", weights="random").describe()
    hub.go_offline()
    assert check(HubOptions(source="owner/name", weights="random"))
    assert build("owner/name", weights="random").describe() == online
    for source in ("owner/name", "owner/other"):
        with pytest.raises(ConfigError, match=r"offline mode is on \(HF_HUB_OFFLINE\)"):
            check(HubOptions(source=source))


def test_rate_limit_is_named_unless_the_model_is_downloaded(build, hub):
    tiny_pipelines.img2img().save_pretrained(hub.folder, variant="fp16")
    hub.status = 429
    with pytest.raises(ConfigError, match=r"HTTP 429.*rate limit.*hf auth login"):
        check(HubOptions(source="owner/name"))
    hub.status = None
    online = build("owner/name").describe()
    hub.status = 429
    read_model_index.cache_clear()
    assert build("owner/name").describe() == online
    hub.go_offline()
    assert build("owner/name").describe() == online


def test_modular_pipeline_from_the_hub(build, hub):
    tiny_pipelines.modular_sdxl().save_pretrained(str(hub.folder))
    expected = build(str(hub.folder)).describe()
    index = hub.folder / "modular_model_index.json"
    index.write_text(index.read_text().replace(str(hub.folder), "owner/name"))
    assert "unet" in check(HubOptions(source="owner/name"))
    assert build("owner/name").describe() == expected
