"""Tiny random vision models with their processors, pictures for them, and a plain pass as the oracle."""

import json
from copy import deepcopy
from functools import cache

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from tests.trainers.architectures import MULTIMODAL, PACKABLE
from trainers.models import tiny
from trainers.models.files import ModelFiles

_TEXT = PACKABLE["llama"]
_VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
_SCALED = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
_QWEN_TOWER = MULTIMODAL["qwen3_5"][1]
_TILES = {
    "image_token": "<image>",
    "fake_image_token": "<fake_token_around_image>",
    "global_image_token": "<global-img>",
}
_TILES |= {f"row{row}{column}_token": f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)}
_QWEN = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
_QWEN |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
_GEMMA = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}


def _idefics(name):
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    config = {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _VIT | {"patch_size": 4}}
    return config | {"scale_factor": 2}, _TILES, "<image>", (name, {"image_seq_len": 4}), (name, sizes)


def _qwen(name, text, tower):
    sizes = {"size": {"shortest_edge": 64, "longest_edge": 200}, "patch_size": 2}
    written = "<|vision_start|><|image_pad|><|vision_end|>"
    return {"text_config": text, "vision_config": tower}, _QWEN, written, (name, {}), ("Qwen2VL", sizes)


def _gemma4(**text):
    text |= PACKABLE["gemma3_text"] | {"global_head_dim": 8, "vocab_size_per_layer_input": 300, "sliding_window": 80}
    tower = _VIT | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "pooling_kernel_size": 2}
    config = {"text_config": text, "vision_config": tower | {"position_embedding_size": 64}, "audio_config": None}
    sizes = {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70}
    sound = {"audio_token": "<audio>", "boa_token": "<start_of_audio>", "eoa_token": "<end_of_audio>"}
    return config, _GEMMA | sound, "<image_soft_token>", ("Gemma4", {}), ("Gemma4", sizes)


# Each one's config, special tokens, what its template writes for an image, its processor and its image processor.
FAMILIES = {
    "idefics3": _idefics("Idefics3"),
    "smolvlm": _idefics("SmolVLM"),
    "llava": (
        {
            "text_config": _TEXT | {"model_type": "llama"},
            "vision_config": _VIT | {"model_type": "clip_vision_model", "patch_size": 8},
        },
        {"image_token": "<image>"},
        "<image>\n",
        ("Llava", {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}),
        ("CLIP", {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}),
    ),
    "mistral3": (
        dict(zip(("text_config", "vision_config"), MULTIMODAL["mistral3"], strict=True)),
        {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
        "[IMG]",
        ("Pixtral", {"patch_size": 2, "spatial_merge_size": 2}),
        ("Pixtral", {"size": {"longest_edge": 16}, "patch_size": 2}),
    ),
    "qwen2_vl": _qwen(
        "Qwen2VL", _TEXT | _AXES, {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
    ),
    "qwen2_5_vl": _qwen("Qwen2_5_VL", _TEXT | _AXES, _QWEN_TOWER | {"window_size": 8, "fullatt_block_indexes": []}),
    "qwen3_vl": _qwen("Qwen3VL", _TEXT | _AXES, _QWEN_TOWER | {"depth": 2, "deepstack_visual_indexes": [0]}),
    "qwen3_5": _qwen("Qwen3VL", *MULTIMODAL["qwen3_5"]),
    "qwen3_5_moe": _qwen("Qwen3VL", *MULTIMODAL["qwen3_5_moe"]),
    "gemma3": (
        {"text_config": PACKABLE["gemma3_text"], "vision_config": _VIT | {"patch_size": 4}, "mm_tokens_per_image": 4},
        _GEMMA,
        "<start_of_image>",
        ("Gemma3", {"image_seq_length": 4}),
        ("Gemma3", {"size": {"height": 16, "width": 16}}),
    ),
    "gemma4": _gemma4(hidden_size_per_layer_input=4),
    "gemma4:two_way": _gemma4(hidden_size_per_layer_input=0, use_bidirectional_attention="vision"),
}
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|{{ message.role }}|>"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}{{ IMAGE }}{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def write_family(family, folder, seed=0):
    config, tokens, written, (processor, settings), (image_processor, sizes) = deepcopy(FAMILIES[family])
    plain = tiny.tiny_tokenizer()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=plain.backend_tokenizer,
        chat_template=_TEMPLATE.replace("IMAGE", repr(written)),
        extra_special_tokens=tokens,
        **plain.special_tokens_map,
    )
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items() if "row" not in name}
    config["text_config"] |= {"vocab_size": 300, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(family.partition(":")[0], **config)
    config.update(ids | {"pad_token_id": 0})
    torch.manual_seed(seed)
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.15)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    named = {"processor_class": f"{processor}Processor"}
    (folder / "processor_config.json").write_text(json.dumps(named | settings))
    own = {"image_processor_type": f"{image_processor}ImageProcessor"} | _SCALED | sizes
    (folder / "preprocessor_config.json").write_text(json.dumps(named | own))
    return folder


def picture(seed, width=24, height=16):
    return Image.fromarray(np.random.RandomState(seed).randint(256, size=(height, width, 3), dtype=np.uint8))


def write_pictures(folder, count):
    """0.png and so on. The third has another shape."""
    for seed in range(count):
        picture(seed, *((16, 40) if seed == 2 else ())).save(folder / f"{seed}.png")


def user(*parts):
    """A turn of texts and pictures."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": "user", "content": content}


def load(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager").eval()


@cache
def processor_of(folder):
    return ModelFiles(str(folder), "model.path").tokenizer().image_format.processor


def plain_inputs(folder, messages, reply=None):
    """What the model's own processor makes of a whole conversation. Without a reply, of its generation prompt."""
    processor = processor_of(folder)
    parts = [part for turn in messages if isinstance(turn["content"], list) for part in turn["content"]]
    images = [part["image"] for part in parts if part["type"] == "image"]
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    text += "" if reply is None else reply + processor.tokenizer.eos_token
    return processor(text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt")


def plain_log_probs(model, folder, messages, reply):
    """Of each token of a reply, given as text or as ids, from one forward pass."""
    start = plain_inputs(folder, messages).input_ids.shape[1]
    inputs = plain_inputs(folder, messages, reply if isinstance(reply, str) else "a" * (len(reply) - 1))
    if not isinstance(reply, str):
        inputs["input_ids"][0, start:] = torch.tensor(reply)
    log_probs = model(**inputs, use_cache=False).logits[0, start - 1 : -1].log_softmax(1)
    return log_probs.gather(1, inputs.input_ids[0, start:, None])[:, 0]
