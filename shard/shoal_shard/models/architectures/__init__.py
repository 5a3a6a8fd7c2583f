"""The native architectures, by the model_type of their config."""

from typing import Any

from shoal_shard.models.architectures.gemma2 import Gemma2
from shoal_shard.models.architectures.gemma3 import Gemma3
from shoal_shard.models.architectures.gpt2 import GPT2
from shoal_shard.models.architectures.gpt_neox import GPTNeoX
from shoal_shard.models.architectures.llama import Llama
from shoal_shard.models.architectures.mistral import Mistral
from shoal_shard.models.architectures.mixtral import Mixtral
from shoal_shard.models.architectures.phi3 import Phi3
from shoal_shard.models.architectures.qwen2 import Qwen2
from shoal_shard.models.architectures.qwen3 import Qwen3
from shoal_shard.models.architectures.qwen3_moe import Qwen3Moe
from shoal_shard.models.base import Model
from shoal_shard.models.layers import ACTIVATIONS

ARCHITECTURES: dict[str, type[Model]] = {
    "gemma2": Gemma2,
    "gemma3": Gemma3,  # the text model of a checkpoint that also reads images
    "gemma3_text": Gemma3,
    "gpt2": GPT2,
    "gpt_neox": GPTNeoX,
    "llama": Llama,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
}
_ACTIVATION_KEYS = ("hidden_activation", "hidden_act", "activation_function")


def find_architecture(config: Any) -> type[Model] | None:
    """None also for a known architecture with an activation that the back ends lack."""
    activations = (getattr(config.get_text_config(), key, None) for key in _ACTIVATION_KEYS)
    if any(name and str(name) not in ACTIVATIONS for name in activations):
        return None
    return ARCHITECTURES.get(config.model_type)
