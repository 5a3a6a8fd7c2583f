"""Tiny random checkpoints and adapters, made by transformers and peft, with their logits."""

import copy
import json
import warnings

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.shard.models.running import ADAPTERS, PROMPTS, VOCABULARY

# No size is a multiple of a vector's width, and windows are shorter than the prompts.
BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 60,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 75}
MIXED = {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = {**GROUPED, **MIXED, "head_dim": 18, "query_pre_attn_scalar": 7}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 5000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 3}
QWEN3_MOE = {**GROUPED, **EXPERTS, "head_dim": 14, "moe_intermediate_size": 21}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


def factors(count):
    return {
        "short_factor": [1 + index / 10 for index in range(count)],
        "long_factor": [2.0 + index for index in range(count)],
    }


SHORT = {"original_max_position_embeddings": 16}
NATIVE = {
    "llama": ("llama", {**GROUPED, "attention_bias": True, "mlp_bias": True}),
    "llama-9-heads-tied": (
        "llama",
        {
            **GROUPED,
            "hidden_size": 72,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
            "tie_word_embeddings": True,
            **rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT),
        },
    ),
    "llama-linear": ("llama", {**GROUPED, **rope("linear", factor=3.0)}),
    "llama-dynamic": ("llama", {**GROUPED, **rope("dynamic", factor=3.0)}),
    "llama-yarn": ("llama", {**GROUPED, **rope("yarn", factor=8.0, **SHORT)}),
    "llama-proportional": ("llama", {**GROUPED, **rope("proportional", partial_rotary_factor=0.6)}),
    "mistral": ("mistral", {**GROUPED, "head_dim": 22, "sliding_window": 11}),
    "qwen2": ("qwen2", {**GROUPED, **MIXED, "use_sliding_window": True}),
    "qwen3": ("qwen3", {**GROUPED, **MIXED, "use_sliding_window": True, "head_dim": 14}),
    "gemma2": ("gemma2", {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3_text": ("gemma3_text", {**GEMMA, "rope_parameters": GEMMA3_ROPE}),
    "phi3": ("phi3", {**GROUPED, "sliding_window": 11}),
    "phi3-longrope": (
        "phi3",
        {**GROUPED, **SHORT, **rope("longrope", partial_rotary_factor=0.8, **factors(4))},
    ),
    "gpt_neox": ("gpt_neox", {"intermediate_size": 75, "rotary_pct": 0.4}),
    "gpt_neox-serial": ("gpt_neox", {"intermediate_size": 75, "use_parallel_residual": False}),
    "gpt2": ("gpt2", {"num_attention_heads": 12, "scale_attn_by_inverse_layer_idx": True}),
    "mixtral": ("mixtral", {**GROUPED, **EXPERTS, "sliding_window": 11}),
    "qwen3_moe": ("qwen3_moe", {**QWEN3_MOE, "norm_topk_prob": True, "mlp_only_layers": [0]}),
    "qwen3_moe-windowed": (
        "qwen3_moe",
        {**QWEN3_MOE, "use_sliding_window": True, "sliding_window": 11},
    ),
}
_ATTENTION = r".*\.(self_attn|attn|attention|self_attention)\.\w*(proj|attn|dense|value)"


def make_config(kind, **options):
    return AutoConfig.for_model(kind, **copy.deepcopy(BASE | options))


def make_model(config, seed=0):
    """Every block, norm and bias has an effect of about 1 on the logits."""
    torch.manual_seed(seed)
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_config(config, **plain).eval()
    for name, parameter in model.named_parameters():
        parameter.data.normal_(std=0.15 if parameter.ndim > 1 else 0.3)
        parameter.data += parameter.ndim == 1 and name.endswith("weight")
    return model


@torch.no_grad()
def logits_of(model, ids=PROMPTS[0][0]):
    """For each token but the last, as `running.observe` gives them."""
    return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, :-1].float()


def save_adapter(model, folder, seed=0, **options):
    """Returns the adapted model; `model` stays as it is."""
    torch.manual_seed(seed)
    conv = model.config.model_type == "gpt2"
    with warnings.catch_warnings(action="ignore"):  # of patterns meant for other architectures
        adapted = get_peft_model(copy.deepcopy(model), LoraConfig(fan_in_fan_out=conv, **options))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.1)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.eval()


def save_case(model, folder):
    """Saves the model and its adapters, and returns the right logits for each prompt."""
    model.save_pretrained(folder)
    sparse = hasattr(model.config, "num_experts_per_tok")
    options = {
        "broad": {"target_modules": _ATTENTION if sparse else "all-linear", "r": 5},
        "narrow": {
            "target_modules": r".*\.1\..*(v_proj|c_attn|query_key_value|o_proj|x_proj)",
            "use_rslora": True,
            "rank_pattern": {"o_proj": 3},
            "alpha_pattern": {"self_attn.v_proj": 3, "c_attn": 5},
        },
    }
    models = {"": model} | {
        name: save_adapter(model, folder / name, seed, **options[name])
        for seed, name in enumerate(ADAPTERS)
    }
    return [logits_of(models[adapter], ids) for ids, adapter in PROMPTS]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, changes):
    """A change of None removes the tensor."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()} | changes
    save_file({k: v for k, v in tensors.items() if v is not None}, path, {"format": "pt"})
